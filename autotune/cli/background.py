"""How a study's process lives and ends: signals, and running detached."""

import os
import signal
import sys
from pathlib import Path

from autotune.cli.console import reopen, say


def interrupt_on_signals() -> None:
    """SIGTERM and a dropped connection act like Ctrl-C. Only the first counts, so that tidying up finishes."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
        numbers.append(signal.SIGHUP)

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)


class Detached:
    """Forks at once, before there is any thread or connection that a fork would break.

    The child goes on, in the terminal until `leave`. The parent waits for that, or for the child's end, and exits.
    """

    def __init__(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        left, self._leaving = os.pipe()
        if not (child := os.fork()):
            os.close(left)
            return
        os.close(self._leaving)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: os.kill(child, received))
        os._exit(0 if os.read(left, 1) else abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))

    def leave(self, log: Path) -> None:
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        say(f"The study runs in the background as process {os.getpid()}, and logs to {log}.")
        say("Follow it with `autotune show`, and end it with `autotune stop`.")
        sys.stdout.flush()
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        reopen()
        os.write(self._leaving, b".")
