"""Lets several benches work on one study. They take turns, so the study is only ever changed by one."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence


class _CalledOff(BaseException):
    """Another bench has met an error, or the user has interrupted."""


class Crew:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._threaded = False
        self._errors: list[BaseException] = []

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Returns when all jobs have ended. The first error ends the others, and is raised."""
        if len(jobs) == 1:
            jobs[0]()
            return
        self._threaded, ended = True, [threading.Event() for _ in jobs]
        try:
            for job, event in zip(jobs, ended, strict=True):
                threading.Thread(target=self._work, args=(job, event), daemon=True).start()
            # Short waits, because a signal that lands on another thread does not wake this one.
            while not all(event.wait(0.1) for event in ended):
                pass
        except KeyboardInterrupt as interruption:
            self._errors.insert(0, interruption)
            for event in ended:
                event.wait(120)
        self._threaded = False
        if self._errors:
            raise self._errors[0]

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Gives the others their turn, around anything that waits for an engine. Change nothing shared in it."""
        if not self._threaded:
            yield
            return
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()

    def check(self) -> None:
        if self._errors:
            raise _CalledOff

    def _work(self, job: Callable[[], None], ended: threading.Event) -> None:
        try:
            with self._turn:
                job()
        except BaseException as error:
            self._errors.append(error)
        finally:
            ended.set()
