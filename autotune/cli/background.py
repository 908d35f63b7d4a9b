"""How a study's process lives and ends: signals, and running detached."""

import os
import signal
import sys
from pathlib import Path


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


def fork_into_background(log: Path) -> int:
    """Returns the child's id in the parent, once the child has left the terminal, and 0 in the child."""
    sys.stdout.flush()
    sys.stderr.flush()
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    left, leaving = os.pipe()
    if child := os.fork():
        os.close(leaving)
        os.read(left, 1)
        return child
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(leaving)
    return 0
