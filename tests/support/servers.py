"""Real servers for the tests, on loopback: PostgreSQL and the nodes of a Ray cluster."""

import contextlib
import itertools
import os
import secrets
import signal
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import psycopg
from harness import ROOT, free_port, wait_for

PASSWORD = "pw-7f3a9c1e5b"
# The first keeps Ray from replacing 127.0.0.1 with the host's outer address.
RAY_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
RAY_ENV |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}


class Postgres:
    def __init__(self, folder):
        programs = Path(subprocess.check_output([ROOT / "scripts/setup-postgres"], text=True).strip())
        self._as_user = {"user": "nobody", "cwd": "/"} if os.getuid() == 0 else {}
        self._programs, self._data, self._numbers = programs, folder / "data", itertools.count()
        self.port = free_port()
        folder.chmod(0o777)
        (folder / "password").write_text(PASSWORD)
        options = ("-U", "tuner", "-A", "scram-sha-256", "--pwfile", folder / "password", "-E", "UTF8", "--no-sync")
        subprocess.run(
            [programs / "initdb", "-D", self._data, *options], check=True, capture_output=True, **self._as_user
        )

    def start(self):
        options = ("-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F")
        self._process = subprocess.Popen(
            [self._programs / "postgres", "-D", self._data, *options], stderr=subprocess.DEVNULL, **self._as_user
        )
        wait_for(self._answers)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def url(self, name):
        return f"postgresql://tuner:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = f"studies{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _answers(self):
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url("postgres")):
            return True


@contextlib.contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()


class Cluster:
    """A head that runs no launches, and the nodes that are added to it. Their GPUs are only numbers."""

    def __init__(self):
        from ray.cluster_utils import Cluster

        self._ray, self.nodes = Cluster(), []
        # Even with no dashboard and no usage statistics, Ray's API server asks the clouds' metadata addresses.
        with mock.patch("ray._private.node.Node.start_api_server"):
            self._add(num_cpus=0, num_gpus=0, include_dashboard=False)
        self.address = self._ray.address

    def add(self, gpus=0, one_core=False, **env):
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cores)] if one_core else cores)
        try:
            with mock.patch.dict(os.environ, env):
                return self._add(num_cpus=1, num_gpus=gpus)
        finally:
            os.sched_setaffinity(0, cores)

    def _add(self, **options):
        self.nodes.append(self._ray.add_node(node_ip_address="127.0.0.1", object_store_memory=80_000_000, **options))
        return self.nodes[-1]

    def processes(self, node):
        started = [each.process for group in node.all_processes.values() for each in group]
        tops = [psutil.Process(process.pid) for process in started if process.poll() is None]
        return [process for top in tops for process in (top, *top.children(recursive=True))]

    def kill(self, node):
        """Ends the node with all that runs on it, as a power cut would."""
        for process in self.processes(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.kill_all_processes(check_alive=False, wait=True)


@contextlib.contextmanager
def cluster(**env):
    # Ray's sockets need a short path.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, RAY_ENV | env, RAY_TMPDIR=folder),
    ):
        made = Cluster()
        try:
            yield made
        finally:
            for node in reversed(made.nodes):
                made.kill(node)
