"""Optuna's dashboard on loopback, with each trial's engine log."""

import contextlib
import io
from collections.abc import Callable, Iterable
from importlib.resources import files
from socketserver import ThreadingMixIn
from typing import BinaryIO
from urllib.parse import urlsplit
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import optuna_dashboard
from optuna.artifacts import FileSystemArtifactStore
from optuna.artifacts.exceptions import ArtifactNotFound

from autotune.errors import InputError
from autotune.report.dashboard.mirror import Mirror, log_artifact_id
from autotune.store.store import Store, stores_in

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_OURS = "/static/autotune/"
_TYPES = {"page.js": "text/javascript", "page.css": "text/css"}
_TAGS = f'<script src="{_OURS}page.js"></script><link rel="stylesheet" href="{_OURS}page.css">'


class _Artifacts(FileSystemArtifactStore):
    """Serves the engine's logs where they lie, beside whatever the user uploads."""

    def __init__(self, store: Store) -> None:
        super().__init__(store.database.files)
        self._database = store.database

    def open_reader(self, artifact_id: str) -> BinaryIO:
        for store in stores_in(self._database):
            for log in store.logs():
                if log_artifact_id(log) == artifact_id:
                    return io.BytesIO(store.read_log(log).encode())
        return super().open_reader(artifact_id)

    def remove(self, artifact_id: str) -> None:
        """Removes an upload. A log belongs to the study, and stays."""
        with contextlib.suppress(ArtifactNotFound):
            super().remove(artifact_id)


class _Dashboard:
    """optuna-dashboard, with page.js and page.css in its page."""

    def __init__(self, make_app: Callable[[], WSGIApplication]) -> None:
        self._make_app, self._app = make_app, make_app()

    def __call__(self, environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if (name := environ["PATH_INFO"].removeprefix(_OURS)) in _TYPES:
            start("200 OK", [("Content-Type", f"{_TYPES[name]}; charset=utf-8"), ("Cache-Control", "no-cache")])
            return [files(__package__).joinpath(name).read_bytes()]
        if not environ["PATH_INFO"].startswith("/dashboard"):
            return self._app(environ, start)
        # An app keeps the trials for some seconds, and a page keeps those that it first gets for good.
        self._app = self._make_app()

        def start_without_length(status: str, headers: list[tuple[str, str]], *_: object) -> Callable[[bytes], object]:
            return start(status, [header for header in headers if header[0].lower() != "content-length"])

        # A browser may have the page as it is without the script.
        whole = {key: value for key, value in environ.items() if not key.startswith(("HTTP_IF_", "HTTP_RANGE"))}
        body = self._app(whole, start_without_length)
        page = b"".join(body)
        getattr(body, "close", lambda: None)()
        return [page.replace(b"<head>", f"<head>{_TAGS}".encode(), 1)]


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


def dashboard_server(store: Store, port: int) -> tuple[WSGIServer, str]:
    """A bound server, and the address of the study's page."""
    database = store.database
    with database.explained():
        database.files.mkdir(mode=0o700, parents=True, exist_ok=True)
    for other in reversed(stores_in(database)):
        # A study that is running keeps its own copy up to date.
        with contextlib.suppress(InputError), other.running():
            Mirror(other).update(other.load())
    storage = database.optuna_storage()
    app = _Dashboard(lambda: optuna_dashboard.wsgi(storage, artifact_store=_Artifacts(store)))

    def local_only(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        # The dashboard can delete studies, so pages from other sites must not reach it through the browser.
        names = (f"//{environ.get('HTTP_HOST', 'localhost')}", environ.get("HTTP_ORIGIN", "//localhost"))
        try:
            hosts = [urlsplit(name).hostname for name in names]
        except ValueError:
            start("400 Bad Request", [("Content-Type", "text/plain")])
            return [b"The Host or Origin header is no address.\n"]
        if all(host in _LOOPBACK for host in hosts):
            return app(environ, start)
        start("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"The dashboard answers only at localhost.\n"]

    try:
        server = make_server("127.0.0.1", port, local_only, _Server, _Quiet)
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}.", "Choose another with --port.") from None
    address = f"http://127.0.0.1:{server.server_port}/dashboard"
    with contextlib.suppress(KeyError):
        address += f"/studies/{storage.get_study_id_from_name(store.name)}"
    return server, address
