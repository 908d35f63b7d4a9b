"""Runs jobs side by side, and hands what happens to the study's thread, one event at a time."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Self

from autotune.core.job import Job
from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Measurement
from autotune.core.study import Activity, Entry
from autotune.errors import AutotuneError
from autotune.runner.driver import Driver
from autotune.runner.launcher import Context, Line
from autotune.runner.workers.local import Worker

Show = Callable[[str, int, int, str], None]
"""Takes an activity, the requests done, their total and the worker's name. It is called from any thread."""

# Short waits, because a signal that lands on another thread does not wake this one.
_POLL_S = 0.1
_ENDING_S = 120


class _CalledOff(BaseException):
    """The study has met an error, or the user has interrupted."""


class Pool:
    """Each job has a thread, which waits while its events are stored. Leaving the pool ends every engine."""

    def __init__(
        self, workers: Sequence[Worker], context: Context, substitute: Callable[[Worker], Worker | None], show: Show
    ) -> None:
        self._substitute, self._show = substitute, show
        self._drivers: list[Driver] = []
        for worker in workers:
            at = len(self._drivers)
            line = Line(partial(self._report, at), partial(self._activity, at), partial(self._turn_to_start, at))
            self._drivers.append(Driver(worker, context, line))
        self._present = set(range(len(workers)))
        self._busy: dict[int, Job | None] = {}
        self._activities: dict[int, str] = {}
        self._starting: dict[int, float] = {}
        """Until when each launch that is starting keeps its neighbours waiting."""
        self._lock, self._called_off = threading.Lock(), threading.Event()
        self._events: queue.Queue[tuple[int, list[Entry], threading.Event] | tuple[int, Future[None]]] = queue.Queue()
        self._stored = threading.Event()
        self._threads: dict[int, threading.Thread] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._called_off.set()
        for thread in self._threads.values():
            thread.join(_ENDING_S)
        for driver in self._drivers:
            driver.abandon()

    def unfinished(self) -> list[LaunchRecord]:
        """The last state of the launches that were cut short."""
        return [driver.launch for driver in self._drivers if driver.launch]

    def idle(self) -> Iterator[str]:
        """The names of the workers that can take a job. A lost one is replaced, if there is another."""
        for at in sorted(self._present - self._busy.keys()):
            if not (driver := self._drivers[at]).worker.alive:
                if other := self._substitute(driver.worker):
                    driver.move_to(other)
                else:
                    self._present.remove(at)
        if not self._present:
            raise AutotuneError(
                "No node is left that is like the study's.", "Bring one back, and run the same command to resume."
            )
        for at in sorted(self._present - self._busy.keys()):
            # The job of one may have given another back.
            if at in self._present:
                yield self._drivers[at].worker.name

    def running(self) -> list[Job]:
        return [job for job in self._busy.values() if job]

    @property
    def busy(self) -> bool:
        return bool(self._busy)

    def submit(self, worker: str, job: Job | None) -> None:
        """With no job, the worker stops its engine."""
        at = next(at for at in self._present if self._drivers[at].worker.name == worker)
        driver = self._drivers[at]
        # The confirmation is the first worker's, whose GPUs the export names. The others' are given back.
        if job and job.attempt.purpose != "trial" and at != min(self._present):
            job = None
        elif job and job.attempt.purpose != "trial":
            for other in self._present - {at} - self._busy.keys():
                self._drivers[other].worker.release()
                self._present.remove(other)
        if job or driver.launch:
            self._busy[at] = job
            self._begin(at, partial(driver.run, job) if job else driver.stop)

    def next_event(self) -> list[Entry]:
        """Waits for entries to store. Asking again tells their worker that they are stored."""
        self._stored.set()
        while True:
            with contextlib.suppress(queue.Empty):
                event = self._events.get(timeout=_POLL_S)
                break
        if len(event) == 2:
            at, ending = event
            del self._busy[at]
            ending.result()
            return []
        at, entries, self._stored = event
        if any(isinstance(entry, Measurement) for entry in entries):
            self._busy[at] = None
        return entries

    def _begin(self, at: int, task: Callable[[], None]) -> None:
        self._threads[at] = threading.Thread(target=self._carry_out, args=(at, task), daemon=True)
        self._threads[at].start()

    def _carry_out(self, at: int, task: Callable[[], None]) -> None:
        ending: Future[None] = Future()
        try:
            task()
            self._activity(at, "", 0, 0)
            ending.set_result(None)
        except BaseException as error:
            ending.set_exception(error)
            self._drivers[at].abandon()
        finally:
            self._events.put((at, ending))

    def _report(self, at: int, entries: list[Entry]) -> None:
        stored = threading.Event()
        self._events.put((at, entries, stored))
        while not stored.wait(_POLL_S):
            self._check()

    def _activity(self, at: int, text: str, done: int, total: int) -> None:
        self._check()
        self._show(text, done, total, self._drivers[at].worker.name)
        if text != self._activities.get(at):
            self._activities[at] = text
            named = ((self._drivers[each].worker.name, text) for each, text in self._activities.copy().items() if text)
            self._report(at, [Activity("; ".join(f"{name}: {text}" if name else text for name, text in named))])

    @contextlib.contextmanager
    def _turn_to_start(self, at: int, stagger_s: float, waiting: Callable[[str], None]) -> Iterator[None]:
        host = self._drivers[at].worker.boot_id
        while True:
            with self._lock:
                now = time.monotonic()
                if not any(now < end and self._drivers[n].worker.boot_id == host for n, end in self._starting.items()):
                    self._starting[at] = now + stagger_s
                    break
            waiting("another launch is starting")
            time.sleep(_POLL_S)
        try:
            yield
        finally:
            with self._lock:
                del self._starting[at]

    def _check(self) -> None:
        if self._called_off.is_set():
            raise _CalledOff
