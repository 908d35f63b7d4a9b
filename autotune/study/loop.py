"""The loop that every study runs through: pilot, search, rounds and burst alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from autotune.core.job import Job
from autotune.core.launch import LaunchRecord
from autotune.core.study import Entry, Study
from autotune.planner.planner import Planner
from autotune.runner.launcher import Context
from autotune.runner.pool import Pool
from autotune.runner.workers.local import Worker
from autotune.study.listener import Listener

Append = Callable[[Study, Sequence[Entry]], Study]


@dataclass(frozen=True)
class Setting:
    """What a run gives its loop."""

    study: Study
    planner: Planner
    context: Context
    workers: Sequence[Worker]
    substitute: Callable[[Worker], Worker | None]
    listener: Listener
    append: Append


class Loop(Protocol):
    def run(self) -> Study:
        """However it ends, no engine is left."""

    def unfinished(self) -> list[LaunchRecord]:
        """The last state of the launches that were cut short."""


class Tuning:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._pool = Pool(setting.workers, setting.context, setting.substitute, setting.listener.activity)

    def run(self) -> Study:
        return tune(self._setting.study, self._setting.planner, self._pool, self._setting.append)

    def unfinished(self) -> list[LaunchRecord]:
        return self._pool.unfinished()


def tune(study: Study, planner: Planner, pool: Pool, append: Append) -> Study:
    """Only this thread touches the study. A worker waits until its event is stored, in case the host freezes."""
    with pool:
        while True:
            for worker in pool.idle():
                # Some steps need no engine, such as ruling out a trial or deciding a confirmation.
                while not isinstance(step := planner.next(study, worker, pool.running()), Job | None):
                    study = append(study, [step])
                pool.submit(worker, step)
            if not pool.busy:
                return append(study, [replace(study.spec, ending=planner.ending(study))])
            study = append(study, planner.review(study, pool.next_event()))
