"""Starts and ends engines on one worker, and stores each step before it is taken."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.core.outcome import Failure
from autotune.core.spec import Spec
from autotune.core.study import Entry
from autotune.core.work import Work
from autotune.engine.command import describe_settings
from autotune.engine.devices import visible_devices
from autotune.engine.live import NotLive
from autotune.engine.logs import FIRST_PHASE, Facts
from autotune.engine.memory import DEFAULT_SHARE, SHARE
from autotune.engine.secrets import Secrets
from autotune.engine.shape import ModelShape
from autotune.errors import AutotuneError, InputError
from autotune.guard.machine import Machine
from autotune.guard.settle import Footprint, look, settle
from autotune.runner.launch import Launch, Order
from autotune.runner.workers.local import Worker
from autotune.workload import Workload

# A kill loses at most this much of the record of a launch's time.
_HEARTBEAT_S = 60
_MOST_WORKERS_LOST, _MOST_WATCHDOGS_LOST = 5, 2


@dataclass(frozen=True, kw_only=True)
class Context:
    """What all launchers of a run share."""

    workload: Workload
    machine: Machine
    secrets: Secrets = field(repr=False)
    log_path: Callable[[int], Path]
    widened: Callable[[Spec, Work, Facts], Work]
    """Adds the presets and the parameters."""
    now: Callable[[], float]
    launch_numbers: Iterator[int]
    harmony: bool = False
    """Whether the model answers in gpt-oss's format, which cannot be forced to a length."""
    shape: ModelShape | None = None
    quality_check: tuple[str, ...] = field(default=(), repr=False)
    numbering: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Line:
    """A launcher's way to the store and the user. Each call raises once the run is called off."""

    store: Callable[[list[Entry]], None]
    """Returns when the entries are stored."""
    show: Callable[[str, int, int], None]
    """The activity, with the requests done and their total."""
    turn_to_start: Callable[[float, Callable[[str], None]], contextlib.AbstractContextManager[None]]


class OutOfTime(Exception):
    pass


class Launcher:
    """Holds at most one running engine, and keeps its record."""

    def __init__(self, worker: Worker, context: Context, line: Line) -> None:
        self.worker, self._context, self._line = worker, context, line
        self.launch: LaunchRecord | None = None
        self._footprint: Footprint | None = None
        self._activity, self._deadline, self._subclass = "", float("inf"), False
        self._workers_lost = self._watchdogs_lost = 0

    def move_to(self, worker: Worker) -> None:
        self.worker, self._footprint = worker, None

    def launch_for(self, spec: Spec, host: Attempt, subclass: bool = False, stagger_s: float = 0) -> None:
        self.stop()
        context, worker = self._context, self.worker
        with self._line.turn_to_start(stagger_s, self._wait):
            devices = worker.devices or visible_devices(host.command)
            share = host.command.number(SHARE) or DEFAULT_SHARE
            available, gpus = settle(self._footprint, spec.floor, lambda: worker.run(look, devices), self._wait, share)
            self._footprint = Footprint(available, available, gpus)
            order = Order(
                host.command,
                spec.floor,
                spec.stall_timeout,
                context.secrets,
                start_timeout=spec.start_timeout,
                live=subclass,
                devices=worker.devices,
                launches=context.machine.launches,
            )
            with context.numbering:
                record = LaunchRecord(
                    number=next(context.launch_numbers),
                    command=host.command,
                    purpose="search" if host.purpose == "trial" else "confirmation",
                    worker=worker.name,
                    host=worker.host,
                    boot_id=worker.boot_id,
                    identity=order.identity,
                    floor=spec.floor,
                    started=context.now(),
                    attempt=host,
                )
                self._line.store([record])
            changes = "" if host.baseline else describe_settings(host.command.changes_from(spec.baseline))
            self.doing("Waiting for the server" if spec.url else f"Launching {changes or 'the baseline'}")
            try:
                worker.open(order, context.log_path(record.number), self.tick)
            except Exception as error:
                refusal = str(error) if isinstance(error, NotLive) else None
                self._line.store([replace(record, attempt=None, ended=True, not_live=refusal)])
                raise
            self.launch, self._subclass = record, subclass
            phase: str | None = FIRST_PHASE
            while phase := worker.call(Launch.wait_until_ready, phase):
                self.doing(f"Launching {changes or 'the baseline'}: {phase}")
        self.update()

    def stop(self, reason: str | None = None) -> None:
        if not self.launch:
            return
        self.doing("Stopping the engine")
        self.worker.stop(hurry=bool(reason))
        ended, self.launch = replace(self.progress(), attempt=None, ended=True, reason=reason), None
        if self._footprint:
            lowest = min((level for _, level in ended.memory), default=self._footprint.available)
            if (machine := self._context.machine).launches > 1:
                # What the neighbours took need not come back before the next launch.
                lowest = max(lowest, self._footprint.available - int(0.8 * machine.room(ended.floor)))
            self._footprint = replace(self._footprint, lowest=lowest)
        self._line.store([ended])

    def abandon(self) -> None:
        """Ends the engine at once. Its record stays open, and says what was cut short."""
        if self.launch:
            self.worker.stop(hurry=True)
            self.launch = self.progress()

    def require_cure(self, failure: Failure, spec: Spec) -> None:
        """Raises at what only the user can cure, unless a change to the command may have caused it.

        No failure is stored, so the same command goes on from here once the cause is gone.
        """
        if not (failure.remedy and (launch := self.launch)):
            return
        has_worked_before = launch.purpose == "confirmation" and not spec.recheck
        if launch.command.key == spec.baseline.key or has_worked_before:
            self.stop(failure.reason)
            error = InputError if failure.cause == "command" else AutotuneError
            raise error(
                failure.reason, f"{failure.remedy} The engine's log is {self._context.log_path(launch.number)}."
            )

    def lose(self, failure: Failure) -> None:
        """Whatever was being attempted takes the blame. Raises if the study cannot go on."""
        if not (launch := self.launch):
            self._workers_lost += 1
            if self._workers_lost > _MOST_WORKERS_LOST:
                raise AutotuneError(
                    f"Workers keep dying before their launch. {failure.reason}", "Find what kills them."
                )
            return
        attempt = launch.attempt
        self._watchdogs_lost += failure.cause == "watchdog lost"
        if self._watchdogs_lost > _MOST_WATCHDOGS_LOST:
            raise AutotuneError("The watchdog keeps dying, and no trial runs without it.", "Find what kills it.")
        if attempt:
            self.update(attempt.ended(failure, launch.number), attempt=None)
        self.stop(failure.reason)

    def update(self, *entries: Entry, **changes: object) -> None:
        """Stores the running launch as it is now, together with these entries."""
        if self.launch:
            self.launch = replace(self.progress(), **changes)  # type: ignore[arg-type]
            self._line.store([self.launch, *entries])

    def progress(self) -> LaunchRecord:
        assert self.launch
        now, seconds = self.worker.status, self._context.now() - self.launch.started
        limits = now.limits or self.launch.limits
        return replace(
            self.launch, seconds=seconds, start_s=now.start_s, facts=now.facts, limits=limits, memory=now.memory
        )

    def doing(self, activity: str) -> None:
        self._activity = activity
        self._line.show(activity, 0, 0)

    def _wait(self, reason: str) -> None:
        self.doing(self._activity if self._activity.startswith("Waiting") else f"Waiting, because {reason}")

    def tick(self, done: int, total: int) -> None:
        self._line.show(self._activity, done, total)
        if self._context.now() > self._deadline:
            raise OutOfTime
        self.beat()

    def beat(self) -> None:
        if self.launch and self._context.now() > self.launch.until + _HEARTBEAT_S:
            self.update()
