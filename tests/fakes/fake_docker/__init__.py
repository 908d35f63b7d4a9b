"""A stand-in for Docker. As with the real one, a container is the daemon's child, and outlives its client.

Nothing is isolated. A container gets only the variables that it is given, and a mount is a replaced path.
"""

import argparse
import contextlib
import csv
import json
import os
import select
import shlex
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
from pathlib import Path

CLIENT = Path(__file__).resolve().with_name("docker")


def _run_parser():
    parser = argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False)
    for names in ("-d --detach", "-i", "-t", "--rm"):
        parser.add_argument(*names.split(), action="store_true")
    for names in ("--name", "--entrypoint", "--gpus", "--ipc", "--network", "--restart", "--oom-score-adj", "--pull"):
        parser.add_argument(*names.split())
    parser.add_argument("--shm-size")
    for names in ("--mount", "--ulimit", "-e --env", "-v --volume", "-p --publish"):
        parser.add_argument(*names.split(), action="append", default=[])
    parser.add_argument("image")
    parser.add_argument("words", nargs=argparse.REMAINDER)
    return parser


class Daemon:
    """Has two images: `serves`, whose entry point is `vllm serve`, and `plain`, which has none."""

    def __init__(self, engine, image_env):
        self.images = {"serves": ["vllm", "serve"], "plain": []}
        self.image_id = "sha256:1"
        self.runs, self.calls, self.running = [], [], {}
        self._engine, self._image_env = str(engine), {"PATH": os.environ["PATH"], **image_env}

    def pull_again(self, image):
        """The tag moves on, and the old image stays under its id."""
        self.images[self.image_id] = self.images[image]
        self.image_id += "1"

    def handle(self, connection, *_):
        data, (output,), _, _ = socket.recv_fds(connection, 1 << 20, 1)
        while not data.endswith(b"\n"):
            data += connection.recv(1 << 20)
        argv, env = json.loads(data)
        self.calls.append(argv)
        with os.fdopen(output, "w") as out:
            status = self._run(argv[1:], env, out, connection) if argv[0] == "run" else self._other(argv, out)
        with contextlib.suppress(OSError):
            connection.send(bytes([status]))

    def _other(self, argv, out):
        name, container = argv[-1], self.running.get(argv[-1])
        if argv[:2] == ["image", "inspect"] and name in self.images:
            image_id = name if name.startswith("sha256:") else self.image_id
            json.dump(
                [{"Id": image_id, "Config": {"Env": ["PYTHONPATH=/opt/own"], "Entrypoint": self.images[name]}}], out
            )
        elif argv[0] == "inspect" and container:
            print(container.pid, file=out)
        elif argv[0] in ("kill", "rm") and container:
            self.kill(container)
            container.wait()
        else:
            print(f"[]\nError: No such object: {name}", file=out)
            return 1
        return 0

    def _run(self, argv, client_env, out, connection):
        try:
            run, unknown = _run_parser().parse_known_args(argv)
        except argparse.ArgumentError as error:
            run, unknown = None, [str(error)]
        if unknown or run.name in self.running:
            print(f"docker: {f'unknown flag: {unknown[0]}' if unknown else 'The name is in use'}.", file=out)
            return 125
        self.runs.append(run)
        mounts = [volume.split(":")[:2] for volume in run.volume if volume.startswith("/")]
        bound = [dict(field.split("=", 1) for field in fields) for fields in csv.reader(run.mount)]

        def outside(word):
            for each in bound:
                word = word.replace(each["target"], shlex.quote(each["source"]))
            for source, target in mounts:
                parts = (
                    source + part[len(target) :] if f"{part}/".startswith(f"{target}/") else part
                    for part in word.split(":")
                )
                word = ":".join(parts)
            return {"vllm": self._engine, "0.0.0.0": "127.0.0.1"}.get(word, word)

        given = (entry.partition("=") for entry in run.env)
        env = {name: outside(value) if assigns else client_env[name] for name, assigns, value in given}
        entry = self.images[run.image] if run.entrypoint is None else [run.entrypoint] * bool(run.entrypoint)
        try:
            container = subprocess.Popen(
                list(map(outside, [*entry, *run.words])),
                env=self._image_env | env,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
        except OSError:
            print("docker: executable file not found in $PATH.", file=out)
            return 127
        name = run.name or f"unnamed-{container.pid}"
        self.running[name] = container
        watched = [connection]
        while container.poll() is None:
            if select.select(watched, [], [], 0.02)[0]:
                if connection.recv(1):
                    container.terminate()
                else:
                    watched = []
        self.kill(container)
        del self.running[name]
        return container.returncode if container.returncode >= 0 else 128 - container.returncode

    @staticmethod
    def kill(container):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(container.pid, signal.SIGKILL)


@contextlib.contextmanager
def daemon(engine, image_env):
    """Yields the daemon, whose `env` makes `docker` reach it."""
    made = Daemon(engine, image_env)
    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/socket", made.handle) as server,
    ):
        made.env = {"FAKE_DOCKER": f"{folder}/socket", "PATH": f"{CLIENT.parent}{os.pathsep}{os.environ['PATH']}"}
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield made
        finally:
            for container in list(made.running.values()):
                made.kill(container)
            server.shutdown()
