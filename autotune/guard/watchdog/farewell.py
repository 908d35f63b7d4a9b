"""Runs the commands that end what a daemon started, which no signal of ours can reach."""

import time
from collections.abc import Callable
from contextlib import suppress
from subprocess import DEVNULL, Popen

# A daemon is slow on a host that is short of memory.
_PATIENCE = 60.0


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
            process.kill()
