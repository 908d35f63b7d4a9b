"""Runs the commands that have a daemon end and remove what it started."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from subprocess import DEVNULL, Popen

# A daemon is slow on a host that is short of memory. One that has the request goes on with it after this.
_PATIENCE = 15.0


def run(commands: list[list[bytes]], env: dict[bytes, bytes], meanwhile: Callable[[], object]) -> None:
    for argv in commands:
        with (
            suppress(OSError),
            Popen(argv, env=env, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True) as process,
        ):
            deadline = time.monotonic() + _PATIENCE
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
                meanwhile()
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
