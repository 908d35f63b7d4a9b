"""How a study's process lives and ends: signals, and running detached."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from autotune.cli.console import reopen, say

INTERRUPTED = 130
_AGAIN_S = 0.05
# Broken off in their own code, these can leave a transaction open, whose lock the closing write would wait for.
_DELICATE, _DELAY_S = ("sqlalchemy", "contextlib"), 1.0
# Tidying up gets this long after a further signal, which may be a slip of the finger, or the first one passed on.
_GRACE_S = 5.0


class _Interruption:
    """Raises KeyboardInterrupt until one gets through.

    A signal's handler runs in the midst of any code. In a destructor or a weak reference's callback, which every
    database connection has, Python drops the exception. So a timer looks whether it is still on its way.
    """

    def __init__(self) -> None:
        self.asked_at: float | None = None
        self._patient_until: float | None = None

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.asked_at is None:
            self.asked_at = time.monotonic()
            sys.unraisablehook = lambda dropped: None
            signal.signal(signal.SIGALRM, self._insist)
            signal.setitimer(signal.ITIMER_REAL, _AGAIN_S, _AGAIN_S)
        elif self._patient_until is None and number != signal.SIGHUP:  # The kernel and the shell each send that.
            self._patient_until = time.monotonic() + _GRACE_S
        self._insist(number, frame)

    def _insist(self, _: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if self._patient_until is not None and now > self._patient_until:
            self._patient_until = None
            raise KeyboardInterrupt
        can_wait = self.asked_at is not None and now < self.asked_at + _DELAY_S
        if not _is_interruption(sys.exception()) and not (can_wait and _is_delicate(frame)):
            raise KeyboardInterrupt


def _is_delicate(frame: FrameType | None) -> bool:
    return any(each.f_globals.get("__name__", "").startswith(_DELICATE) for each, _ in traceback.walk_stack(frame))


def _is_interruption(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_interruption(error.__context__))


_interruption = _Interruption()


def interrupt_on_signals() -> None:
    """SIGTERM and a dropped connection act like Ctrl-C. A further one breaks off a step of tidying up that hangs."""
    for number in _signals():
        signal.signal(number, _interruption.on_signal)


def raise_if_interrupted() -> None:
    if _interruption.asked_at is not None:
        raise KeyboardInterrupt


def end_interruption() -> bool:
    """For when the command is over: whether it was interrupted. Nothing is then left to tidy up."""
    global _interruption
    if _interruption.asked_at is None:
        return False
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number in _signals():
        signal.signal(number, lambda *_: os._exit(INTERRUPTED))
    _interruption = _Interruption()
    return True


@contextlib.contextmanager
def ended_by_signal() -> Iterator[None]:
    """For a step whose normal end is an interruption. What follows it still runs."""
    try:
        yield
    except KeyboardInterrupt:
        end_interruption()


def _signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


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
        say(f"It runs in the background as process {os.getpid()}, and logs to {log}.")
        say("Follow it with `autotune show`, and end it with `autotune stop`.")
        sys.stdout.flush()
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        reopen()
        os.write(self._leaving, b".")
