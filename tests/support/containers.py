"""The machine's real Docker daemon, with images of the tests' own. Whatever is removed here was made here."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

from harness import ROOT

from autotune.engine.container import cache_volume

SOCKET = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock").removeprefix("unix://")


def docker(*words, check=True, **keywords):
    return subprocess.run(["docker", *map(str, words)], capture_output=True, text=True, check=check, **keywords).stdout


@cache
def why_no_daemon():
    if not shutil.which("docker"):
        return "there is no `docker` on PATH"
    return "no Docker daemon answers" if subprocess.run(["docker", "ps"], capture_output=True).returncode else None


@cache
def compose_program(generation):
    """The first Compose is a Python program that some distributions still have. None if the machine has no such one."""
    installed = subprocess.run([ROOT / "scripts/setup-tool", "docker-compose"], capture_output=True, text=True).stdout
    for path in filter(None, (installed.strip(), shutil.which("docker-compose"))):
        if subprocess.check_output([path, "version", "--short"]).startswith(b"1.") == (generation == "first"):
            return path
    return None


class Images:
    def __init__(self):
        self._tags, self._stem = [], f"autotune-test-{secrets.token_hex(4)}"

    def built(self, engine=None):
        """With the fake engine, unless another `vllm` is named."""
        subprocess.run([ROOT / "scripts/build-image", tag := self._new_tag(), *filter(None, [engine])], check=True)
        return tag

    def derived(self, base, *lines):
        docker("build", "--quiet", "--tag", tag := self._new_tag(), "-", input="\n".join([f"FROM {base}", *lines]))
        return tag

    def with_autotune(self, base):
        index = subprocess.run(["pip", "config", "get", "global.index-url"], capture_output=True, text=True).stdout
        mirror = [
            f"--build-arg=PIP_INDEX_URL={url}" for url in [os.environ.get("PIP_INDEX_URL") or index.strip()] if url
        ]
        docker(
            "build",
            "--force-rm",
            "--network=host",
            f"--build-arg=BASE={base}",
            *mirror,
            "--tag",
            tag := self._new_tag(),
            ROOT,
        )
        return tag

    def containers(self, running=False):
        """The names of those that were made from these images."""
        filters = [f"--filter=ancestor={tag}" for tag in self._tags]
        return docker("ps", *["--all"] * (not running), "--format={{.Names}}", *filters).split()

    def tidy(self):
        for name in self.containers():
            docker("rm", "--force", "--volumes", name, check=False)

    def remove(self):
        self.tidy()
        for tag in reversed(self._tags):
            image = docker("image", "inspect", "--format={{.Id}}", tag, check=False).strip()
            for volume in (cache_volume(image, user) for user in ("", "vllm", "2000") if image):
                docker("volume", "rm", volume, check=False)
            docker("rmi", tag, check=False)

    def _new_tag(self):
        self._tags.append(f"{self._stem}:{len(self._tags)}")
        return self._tags[-1]


class Relay:
    """A socket of the test's own in front of the daemon's, which can stop passing anything on."""

    def __init__(self, listener):
        self._listener, self.is_open = listener, threading.Event()
        self.is_open.set()
        self.env = {"DOCKER_HOST": f"unix://{listener.getsockname()}"}
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, daemon = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
                daemon.connect(SOCKET)
                for ends in ((client, daemon), (daemon, client)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and self.is_open.wait():
                target.sendall(data)
            self.is_open.wait()
            target.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def relay():
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(Path(folder, "docker.sock")))
        listener.listen()
        made = Relay(listener)
        try:
            yield made
        finally:
            made.is_open.set()
