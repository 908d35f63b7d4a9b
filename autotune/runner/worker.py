"""The far end of a remote seat: a process of its own on this machine, or an actor on a Ray node."""

import contextlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from autotune.runner.launch import Order, Status
from autotune.runner.seat import Seat

_POLL_S = 0.25


@dataclass(frozen=True)
class Report:
    done: int
    total: int
    log: bytes
    """What the engine has printed since the last report."""
    over: bool = False
    result: Any = None
    error: BaseException | None = None
    status: Status | None = None


class _Cancelled(Exception):
    pass


class Worker:
    """Runs one job at a time on a thread, so that every request is answered at once."""

    def __init__(self) -> None:
        self._seat = Seat()
        self._job: Future[Any] = Future()
        self._job.set_result(None)
        self._progress = (0, 0)
        self._cancelled = False
        self._log: Path | None = None
        self._sent = 0

    def begin(self, method: str, *args: Any) -> Report:
        """Starts a method of the seat, after ending the job before it."""
        self._cancelled = True
        wait([self._job], 5)
        self._cancelled, self._progress, self._job = False, (0, 0), Future()
        job: Callable[..., Any] = self._open if method == "open" else getattr(self._seat, method)
        threading.Thread(target=_fulfil, args=(self._job, job, args), daemon=True).start()
        return self.poll()

    def poll(self) -> Report:
        over, log = bool(wait([self._job], _POLL_S).done), b""
        if self._log:
            with contextlib.suppress(OSError), self._log.open("rb") as file:
                file.seek(self._sent)
                self._sent += len(log := file.read())
        if not over:
            return Report(*self._progress, log)
        error, status = self._job.exception(), self._seat.status if self._log else None
        if self._log and status and status.stopped:
            shutil.rmtree(self._log.parent, ignore_errors=True)
            self._log = None
        return Report(*self._progress, log, True, None if error else self._job.result(), error, status)

    def _open(self, order: Order) -> None:
        folder = Path(tempfile.mkdtemp(prefix="autotune-"))
        try:
            self._seat.open(order, folder / "engine.log", self._tick)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._log, self._sent = folder / "engine.log", 0

    def _tick(self, done: int, total: int) -> None:
        self._progress = done, total
        if self._cancelled:
            raise _Cancelled


def _fulfil(future: Future[Any], job: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        future.set_result(job(*args))
    except BaseException as error:
        future.set_exception(error)


def serve() -> None:
    """Answers on the socket that the first argument names, until its owner goes."""
    worker = Worker()
    with contextlib.suppress(EOFError, OSError), Connection(int(sys.argv[1])) as connection:
        while True:
            method, args = connection.recv()
            connection.send(getattr(worker, method)(*args))
    worker.begin("release")
    while not worker.poll().over:
        pass
    os._exit(0)
