"""A loopback proxy that writes the calls passing through it to a workload file."""

import asyncio
import logging
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from autotune.errors import InputError
from autotune.workload.recorder.journal import Journal
from autotune.workload.recorder.proxy import Proxy, upstream_session

_HOST = "127.0.0.1"
_GRACE_S = 2.5
"""aiohttp waits this long twice for answers under way before it cuts them off."""
_MAX_BODY = 2**30


def record_until_stopped(
    upstream: str,
    out: Path,
    *,
    port: int,
    lengths_only: bool,
    verbatim: bool,
    on_ready: Callable[[str, str], None],
    on_warning: Callable[[str], None],
) -> int:
    """Serves until SIGINT, SIGTERM or SIGHUP, and returns the number of calls recorded.

    `on_ready` gets the base URL for clients and the one that it stands for.
    """
    root = server_root(upstream, port)
    # Each call in flight takes two sockets, and the usual soft limit is 1,024.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def serve(listener: socket.socket, journal: Journal) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with upstream_session() as session:
            runner = _runner(Proxy(session, root, journal, verbatim=verbatim, on_warning=on_warning))
            await runner.setup()
            try:
                await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
                on_ready(f"http://{_HOST}:{listener.getsockname()[1]}/v1", f"{root}/v1")
                await stop.wait()
            finally:
                await runner.cleanup()

    with _listen(port) as listener, closing(Journal(out, lengths_only, on_warning)) as journal:
        asyncio.run(serve(listener, journal))
        return journal.written


def server_root(upstream: str, own_port: int) -> str:
    """The server's URL without /v1. No message repeats the URL, which might hold a secret."""
    try:
        url = urlsplit(upstream.strip() if "://" in upstream else f"http://{upstream.strip()}")
        port = url.port
    except ValueError:
        url = None
    if not url or url.scheme not in ("http", "https") or not url.hostname or " " in url.netloc:
        raise InputError("--upstream is not an HTTP address.", "Write it like http://127.0.0.1:8000/v1.")
    if "@" in url.netloc or url.query:
        raise InputError(
            "--upstream holds a user name, a password or a query.",
            "Leave them out and let your client send its key; its headers are passed on and never stored.",
        )
    if url.hostname in (_HOST, "localhost", "0.0.0.0") and port == own_port:
        raise InputError(
            f"--upstream is the recorder's own port, {port}.",
            "Name the real server, or choose another --port.",
        )
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on {_HOST}:{port}: {os.strerror(error.errno or 0)}.",
            "Choose another --port; 0 picks a free one.",
        ) from None


def _runner(proxy: Proxy) -> web.AppRunner:
    app = web.Application(client_max_size=_MAX_BODY)
    app.router.add_route("*", "/{path:.*}", proxy.handle)
    # aiohttp's complaints about malformed requests quote their headers.
    silent = logging.getLogger(__name__)
    silent.disabled = True
    # Cancelling passes a client's hang-up on, so that the server stops generating for it.
    return web.AppRunner(app, access_log=None, logger=silent, handler_cancellation=True, shutdown_timeout=_GRACE_S)
