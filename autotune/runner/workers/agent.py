"""The far end of a remote worker: a process of its own on this machine, or an actor on a Ray node."""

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
from autotune.runner.log import Follower
from autotune.runner.workers.local import Worker

_POLL_S = 0.25


@dataclass(frozen=True)
class Report:
    done: int
    total: int
    log: bytes
    """What the engine has printed since the last report."""
    log_is_whole: bool
    """Whether that takes the place of all before it, as when a flood has been cut."""
    over: bool = False
    result: Any = None
    error: BaseException | None = None
    status: Status | None = None


class _Cancelled(Exception):
    pass


class Agent:
    """Runs one task at a time on a thread, so that every request is answered at once."""

    def __init__(self) -> None:
        self._worker = Worker()
        self._task: Future[Any] = Future()
        self._task.set_result(None)
        self._progress = (0, 0)
        self._cancelled = False
        self._log: Follower | None = None

    def begin(self, method: str, *args: Any) -> Report:
        """Starts a method of the worker, after ending the task before it."""
        self._cancelled = True
        wait([self._task], 5)
        self._cancelled, self._progress, self._task = False, (0, 0), Future()
        task: Callable[..., Any] = self._open if method == "open" else getattr(self._worker, method)
        threading.Thread(target=_fulfil, args=(self._task, task, args), daemon=True).start()
        return self.poll()

    def poll(self) -> Report:
        over = bool(wait([self._task], _POLL_S).done)
        log = self._log.read() if self._log else (b"", False)
        if not over:
            return Report(*self._progress, *log)
        error, status = self._task.exception(), self._worker.status if self._log else None
        if self._log and status and status.stopped:
            self._log.close()
            shutil.rmtree(self._log.path.parent, ignore_errors=True)
            self._log = None
        return Report(*self._progress, *log, True, None if error else self._task.result(), error, status)

    def _open(self, order: Order) -> None:
        folder = Path(tempfile.mkdtemp(prefix="autotune-"))
        try:
            self._worker.open(order, folder / "engine.log", self._tick)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._log = Follower(folder / "engine.log")

    def _tick(self, done: int, total: int) -> None:
        self._progress = done, total
        if self._cancelled:
            raise _Cancelled


def _fulfil(future: Future[Any], task: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        future.set_result(task(*args))
    except BaseException as error:
        future.set_exception(error)


def serve() -> None:
    """Answers on the socket that the first argument names, until its owner goes."""
    agent = Agent()
    with contextlib.suppress(EOFError, OSError), Connection(int(sys.argv[1])) as connection:
        while True:
            method, args = connection.recv()
            connection.send(getattr(agent, method)(*args))
    agent.begin("release")
    while not agent.poll().over:
        pass
    os._exit(0)
