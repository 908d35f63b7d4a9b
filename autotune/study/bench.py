"""Runs a study's launches, and writes down each step before it is taken."""

import contextlib
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from autotune.engine.command import ServeCommand, describe_settings
from autotune.engine.live import LiveControl
from autotune.errors import AutotuneError, InputError
from autotune.guard.guarded import boot_id, end_leftovers, new_identity
from autotune.guard.settle import Footprint, settle
from autotune.replay.calls import Call
from autotune.replay.load import Load
from autotune.runner.launch import GiveUp, Launch, Site
from autotune.runner.outcome import Aborted, Outcome
from autotune.store.records import Check, LaunchRecord, Trial
from autotune.study.listener import Listener
from autotune.study.record import Record
from autotune.study.work import Work

Attempt = Trial | Check
_MEMORY_POINTS = 600


class OutOfTime(Exception):
    pass


class Bench:
    """Holds at most one running engine, which serves attempts for as long as they share its command."""

    def __init__(self, record: Record, site: Site, listener: Listener) -> None:
        self.record, self._site, self._listener = record, site, listener
        self.work: Work | None = None
        self.deadline: float | None = None
        self.launch: Launch | None = None
        self.steps: list[tuple[float, int]] = [(0, 0)]
        """The running engine's loads so far, each with the lowest available memory."""
        self._stack = contextlib.ExitStack()
        self._footprint: Footprint | None = None
        self._activity = ""
        self._watchdogs_lost = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.close()
            return
        # The entry stays open, so that `reconcile` records what was cut short.
        with contextlib.suppress(AutotuneError), self._stack:
            if self.launch:
                self.launch.guarded.stop(1)
                self.record.store.save(launch=self._progress())

    def serves(self, command: ServeCommand) -> bool:
        """Whether the running engine is this command's, or can act as it."""
        return self.launch is not None and self.launch.serves(command)

    def start(self, attempt: Attempt, live: bool) -> None:
        """Replaces the running engine with a ready one for the attempt. Raises `Aborted`."""
        try:
            self._start(attempt, live)
        except Aborted as abort:
            if abort.kind != "transient":
                raise
            self._listener.note(f"{abort.outcome.reason} The settings are not at fault, so it is tried again.")
            self.close(abort.outcome.reason)
            self._start(attempt, live)

    def measure(
        self,
        attempt: Attempt,
        calls: Sequence[Call],
        load: Load,
        limit_s: float | None = None,
        give_up: GiveUp | None = None,
    ) -> Outcome:
        launch = self.launch
        assert launch
        self.doing(f"{_title(attempt)}: {load}", attempt)
        launch.act_as(attempt.command)
        outcome = launch.measure(calls, load, limit_s, give_up)
        if load.level > self.steps[-1][0]:
            self.steps.append((load.level, outcome.lowest_memory or 0))
        return outcome

    def finish(self, *results: Attempt) -> None:
        """Stores results together with the running launch, which then owes nothing."""
        self.record.add(*results, launch=replace(self._progress(), attempt=None) if self.launch else None)
        for result in results:
            self._listener.result(self.record, self.record.trials[-1] if isinstance(result, Trial) else result)

    def lose(self, attempt: Attempt, abort: Aborted) -> None:
        """Stores the attempt that the engine did not survive. Raises if the study cannot go on."""
        number, reason = self.number, str(abort.outcome.reason)
        log = self.record.store.log_path(len(self.record.launches) - 1)
        if abort.kind == "input" and isinstance(attempt, Trial) and attempt.baseline:
            self.close(reason)
            raise InputError(reason, f"Correct the command. The engine's log is {log}.") from None
        self._watchdogs_lost += abort.kind == "lost"
        if self._watchdogs_lost > 2:
            raise AutotuneError("The watchdog keeps dying, and no trial runs without it.", "Find what kills it.")
        self.finish(replace(attempt, outcome=abort.outcome, launch=number))
        self.close(reason)

    def close(self, reason: str | None = None) -> None:
        if launch := self.launch:
            self.doing("Stopping the engine")
            if reason:
                launch.guarded.stop(1)
            self._stack.close()
            entry = replace(self._progress(), attempt=None, ended=True, reason=reason)
            if self._footprint:
                self._footprint = replace(self._footprint, lowest=launch.guarded.lowest(launch.began))
            self.launch = None
            self.record.add(launch=entry)

    @property
    def number(self) -> int | None:
        return len(self.record.launches) - 1 if self.launch else None

    def doing(self, activity: str, attempt: Attempt | None = None) -> None:
        if attempt:
            self.record.add(launch=replace(self._progress(), attempt=attempt))
        if activity != self._activity:
            self._activity = activity
            self.record.store.save_activity(activity)
        self._listener.activity(activity)

    def _start(self, attempt: Attempt, live: bool) -> None:
        self.close()
        record, command = self.record, attempt.command
        available, gpus = settle(self._footprint, self._site.floor, command.env.get("CUDA_VISIBLE_DEVICES"), self._wait)
        self._footprint = Footprint(available, available, gpus)
        entry = LaunchRecord(
            number=len(record.launches),
            command=command,
            purpose="search" if isinstance(attempt, Trial) else "confirmation",
            boot_id=boot_id(),
            identity=new_identity(),
            floor=self._site.floor,
            started=time.time(),
            attempt=replace(attempt, outcome=replace(attempt.outcome, at_start=True)),
        )
        record.add(launch=entry)
        what = describe_settings(command.changes_from(record.spec.baseline)) or "the baseline"
        self.doing(f"Launching {what}")
        log = record.store.log_path(entry.number)
        control = LiveControl(log.with_suffix(".live"), command) if live else None
        launch = Launch(command, self._site, log, entry.identity, self._tick, control)
        self.launch = self._stack.enter_context(launch)
        launch.wait_until_ready()
        if self.work:
            self.doing("Warming up")
            self.work.warm_up(launch, record.load_of(attempt.load))
        self.steps = [(0, launch.guarded.lowest(time.monotonic()))]

    def _progress(self) -> LaunchRecord:
        entry, launch = self.record.launches[-1], self.launch
        if launch is None:
            return entry
        points = launch.guarded.memory()
        stride = len(points) // _MEMORY_POINTS + 1
        groups = (points[at : at + stride] for at in range(0, len(points), stride))
        return replace(
            entry,
            seconds=time.monotonic() - launch.began,
            start_s=launch.start_s or None,
            facts=launch.facts,
            limits=(launch.live and launch.live.launched) or entry.limits,
            memory=tuple((round(group[-1][0], 2), min(level for _, level in group)) for group in groups),
        )

    def _wait(self, reason: str) -> None:
        if not self._activity.startswith("Waiting"):
            self.doing(f"Waiting, because {reason}")
        self._tick(0, 0)

    def _tick(self, done: int, total: int) -> None:
        self._listener.activity(self._activity, done, total)
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise OutOfTime


def _title(attempt: Attempt) -> str:
    if isinstance(attempt, Trial):
        return f"Trial {attempt.number}"
    return "Burst" if attempt.kind == "burst" else f"Confirmation round {attempt.round + 1}"


def reconcile(record: Record, reason: str) -> list[Attempt]:
    """Closes the launches that a run left open, and returns what they were attempting."""
    closed: list[Attempt] = []
    for entry in [launch for launch in record.launches if not launch.ended]:
        shutil.rmtree(record.store.log_path(entry.number).with_suffix(".live"), ignore_errors=True)
        attempt, outcome = entry.attempt, Outcome("interrupted", reason)
        if entry.boot_id == boot_id():
            end_leftovers(entry.identity)
        else:
            stored: list[Attempt] = [*record.trials, *record.checks]
            served = [each for each in stored if each.launch == entry.number]
            attempt = attempt or (served[-1] if served else None)
            rebooted = "The machine rebooted during this launch, which may have frozen it; --retry tries it again."
            outcome = Outcome("unsafe", rebooted, at_start=bool(attempt and attempt.outcome.at_start))
        # An interrupted check says nothing, and is simply made again.
        worth_keeping = attempt and (isinstance(attempt, Trial) or outcome.state == "unsafe")
        results = [replace(attempt, outcome=outcome, launch=entry.number)] if attempt and worth_keeping else []
        record.add(*results, launch=replace(entry, attempt=None, ended=True, reason=outcome.reason))
        closed += [record.trials[-1] if isinstance(each, Trial) else each for each in results]
    return closed
