"""Real servers for the tests, on loopback: PostgreSQL, Ray, Prometheus and Kubernetes' API."""

import contextlib
import itertools
import json
import os
import secrets
import signal
import ssl
import subprocess
import tempfile
import urllib.request
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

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


@contextlib.contextmanager
def serving_until_left(command, ready_url, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:

        def is_ready():
            assert process.poll() is None, command
            with contextlib.suppress(OSError), urllib.request.urlopen(ready_url, timeout=2, **options):
                return True

        try:
            wait_for(is_ready, 120)
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def prometheus(folder, urls=(), interval="1s", history=None):
    """Yields the address of one that scrapes these servers. `history` is the past, in OpenMetrics' format."""
    program = Path(subprocess.check_output([ROOT / "scripts/setup-prometheus"], text=True).strip())
    targets = [{"targets": [urlsplit(url).netloc for url in urls], "labels": {"namespace": "chat"}}]
    config = {
        "global": {"scrape_interval": interval},
        "scrape_configs": [{"job_name": "vllm", "static_configs": targets}],
    }
    (folder / "prometheus.json").write_text(json.dumps(config))
    data, address = folder / "tsdb", f"127.0.0.1:{free_port()}"
    if history:
        (folder / "history").write_text(history)
        backfill = ("tsdb", "create-blocks-from", "--max-block-duration=18h", "openmetrics", folder / "history", data)
        subprocess.run([program.with_name("promtool"), *backfill], check=True, capture_output=True)
    options = (
        f"--config.file={folder}/prometheus.json",
        f"--storage.tsdb.path={data}",
        f"--web.listen-address={address}",
    )
    with serving_until_left([program, *options, "--storage.tsdb.retention.time=100y"], f"http://{address}/-/ready"):
        yield f"http://{address}"


def tool(program, package=None):
    """From conda-forge. None if it cannot be had."""
    found = subprocess.run([ROOT / "scripts/setup-tool", program, package or program], capture_output=True, text=True)
    return found.stdout.strip() or None


@contextlib.contextmanager
def kubernetes(folder):
    """An API server with no nodes. Yields the start of a `kubectl` command for it."""
    store, peer, port = (free_port() for _ in range(3))
    etcd, token = f"http://127.0.0.1:{store}", secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    peers = f"http://127.0.0.1:{peer}"
    storing = [
        *(tool("etcd"), f"--data-dir={folder}/etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
        *(
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ),
    ]
    serving = [
        *(tool("kube-apiserver", "kubernetes-server"), f"--etcd-servers={etcd}", f"--cert-dir={folder}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--secure-port={port}", f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
        *(f"--service-account-{name}-file={folder}/key" for name in ("key", "signing-key")),
        *("--service-account-issuer=test", "--disable-admission-plugins=ServiceAccount"),
    ]
    address = f"https://127.0.0.1:{port}"
    with (
        serving_until_left(storing, f"{etcd}/health"),
        serving_until_left(serving, f"{address}/readyz", context=ssl._create_unverified_context()),
    ):
        client = tool("kubectl", "kubernetes-client")
        yield [
            client,
            "--kubeconfig=/dev/null",
            f"--cache-dir={folder}/cache",
            f"--server={address}",
            f"--token={token}",
            "--insecure-skip-tls-verify",
        ]
