"""Runs a study's launches on one seat, and writes down each step before it is taken."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Concatenate

from autotune.engine.command import ServeCommand, describe_settings
from autotune.engine.devices import visible_devices
from autotune.engine.live import limits_for
from autotune.engine.secrets import Secrets
from autotune.errors import AutotuneError, InputError
from autotune.guard.budget import Accountant
from autotune.guard.settle import Footprint, look, settle
from autotune.replay.calls import Call
from autotune.replay.load import Load
from autotune.runner.launch import GiveUp, Launch, Order
from autotune.runner.outcome import Aborted, Outcome
from autotune.runner.seat import P, Seat, T
from autotune.store.records import Check, LaunchRecord, Trial
from autotune.study.clock import Clock
from autotune.study.crew import Crew
from autotune.study.listener import Listener
from autotune.study.neighbours import Neighbours
from autotune.study.placement import Placement
from autotune.study.record import Record
from autotune.study.work import Work, warm_up

Attempt = Trial | Check
_MOST_SEATS_LOST = 5


class OutOfTime(Exception):
    pass


@dataclass
class Shop:
    """What all benches of a run share."""

    record: Record
    listener: Listener
    placement: Placement
    accountant: Accountant
    secrets: Secrets = field(repr=False)
    work: Work | None = None
    deadline: float | None = None
    crew: Crew = field(default_factory=Crew)
    hosts: dict[str, Neighbours] = field(default_factory=lambda: defaultdict(Neighbours))
    activities: dict[str, str] = field(default_factory=dict)


class Bench:
    """Holds at most one running engine, which serves attempts for as long as they share its command."""

    def __init__(self, shop: Shop, seat: Seat) -> None:
        self.shop, self.record, self.seat = shop, shop.record, seat
        self.order: Order | None = None
        """That of the running engine."""
        self.number: int | None = None
        self.steps: list[tuple[float, int]] = [(0, 0)]
        """The running engine's loads so far, each with the lowest available memory."""
        self.neighbours = shop.hosts[shop.placement.seats[seat].boot_id]
        self._footprint: Footprint | None = None
        self._watchdogs_lost = self._seats_lost = 0
        self._retired = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """An error ends the engine. Its entry stays open, so that `reconcile` records what was cut short."""
        try:
            yield
        except BaseException:
            if self.order:
                with self.shop.crew.waiting():
                    self.seat.stop(hurry=True)
                with contextlib.suppress(AutotuneError):
                    self.record.store.save(launch=self._progress())
                self.order = None
            raise

    def has_seat(self) -> bool:
        """Takes another seat if its own was lost. False if there is none."""
        if not self.seat.alive and not self._retired:
            self.doing("")
            if seat := self.shop.placement.substitute(self.seat):
                self.seat, self._footprint = seat, None
                self.neighbours = self.shop.hosts[self.shop.placement.seats[seat].boot_id]
            self._retired = seat is None
        return self.seat.alive

    def serves(self, command: ServeCommand) -> bool:
        """Whether the running engine is this command's, or can act as it."""
        if self.order is None or self.number is None:
            return False
        host, limits = self.order.command, self.record.launches[self.number].limits
        return command.key == host.key or bool(limits_for(command, host, limits))

    def start(self, attempt: Attempt, live: bool, alone: bool = False) -> None:
        """Replaces the running engine with a ready one for the attempt. Raises `Aborted`."""
        try:
            self._start(attempt, live, alone)
        except Aborted as abort:
            if abort.kind != "transient":
                raise
            self.shop.listener.note(f"{abort.outcome.reason} The settings are not at fault, so it is tried again.")
            self.close(abort.outcome.reason)
            self._start(attempt, live, alone)

    def call(self, job: Callable[Concatenate[Launch, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self.shop.crew.waiting():
            return self.seat.call(job, *args, **kwargs)

    def measure(
        self,
        attempt: Attempt,
        calls: Sequence[Call],
        load: Load,
        limit_s: float | None = None,
        give_up: GiveUp | None = None,
    ) -> Outcome:
        self.doing(f"{_title(attempt, numbered=not self.seat.name)}: {load}", attempt)
        self.call(Launch.act_as, attempt.command)
        outcome = self.call(Launch.measure, calls, load, limit_s, give_up)
        if load.level > self.steps[-1][0]:
            self.steps.append((load.level, outcome.lowest_memory or 0))
        return outcome

    def finish(self, *results: Attempt) -> None:
        """Stores results together with the running launch, which then owes nothing."""
        self.record.add(*results, launch=replace(self._progress(), attempt=None) if self.order else None)
        for result in results:
            self.shop.listener.result(self.record, self.record.trials[-1] if isinstance(result, Trial) else result)

    def lose(self, attempt: Attempt, abort: Aborted) -> None:
        """Stores the attempt that the engine did not survive. Raises if the study cannot go on."""
        outcome, reason = abort.outcome, str(abort.outcome.reason)
        if self.number is None:
            self._seats_lost += 1
            if self._seats_lost > _MOST_SEATS_LOST:
                raise AutotuneError(f"Workers keep dying before their launch. {reason}", "Find what kills them.")
            self.shop.listener.warn(reason)
            self.close()
            return
        if abort.kind == "input" and isinstance(attempt, Trial) and attempt.baseline:
            log = self.record.store.log_path(self.number)
            self.close(reason)
            raise InputError(reason, f"Correct the command. The engine's log is {log}.") from None
        self._watchdogs_lost += abort.kind == "lost"
        if self._watchdogs_lost > 2:
            raise AutotuneError("The watchdog keeps dying, and no trial runs without it.", "Find what kills it.")
        if abort.kind == "host memory" and self.neighbours.had_company(self.seat.name):
            reason = "The host ran short of memory while other launches ran, so this is tried again alone."
            outcome = Outcome("interrupted", reason, lowest_memory=outcome.lowest_memory, suspect="neighbour")
        elif outcome.suspect == "node" and self.record.suspects(attempt.command, "node"):
            outcome = Outcome("unsafe", f"{reason[:-1]}, the second such loss under these settings.", at_start=True)
        elif outcome.suspect == "node":
            outcome = replace(outcome, reason=f"{reason[:-1]}, so this is tried once more.")
        self.finish(replace(attempt, outcome=outcome, launch=self.number))
        self.close(reason)

    def close(self, reason: str | None = None) -> None:
        if self.order:
            self.doing("Stopping the engine")
            with self.shop.crew.waiting():
                self.seat.stop(hurry=bool(reason))
            entry = replace(self._progress(), attempt=None, ended=True, reason=reason)
            if self._footprint:
                lowest = min((level for _, level in entry.memory), default=self._footprint.available)
                if (machine := self.shop.accountant.machine).launches > 1:
                    # What the neighbours took need not come back before the next launch.
                    lowest = max(lowest, self._footprint.available - int(0.8 * machine.room(entry.floor)))
                self._footprint = replace(self._footprint, lowest=lowest)
            self.order = self.number = None
            self.record.add(launch=entry)
        self.neighbours.leave(self.seat.name)

    def doing(self, activity: str, attempt: Attempt | None = None) -> None:
        """An empty activity says that the bench has nothing more to do."""
        if attempt:
            self.record.add(launch=replace(self._progress(), attempt=attempt))
        activities = self.shop.activities
        if activity != activities.get(self.seat.name):
            activities[self.seat.name] = activity
            texts = (f"{seat}: {text}" if seat else text for seat, text in activities.items() if text)
            self.record.store.save_activity("; ".join(texts))
        self.shop.listener.activity(activity, seat=self.seat.name)

    def _start(self, attempt: Attempt, live: bool, alone: bool) -> None:
        self.close()
        record, seat, command, spec = self.record, self.seat, attempt.command, self.record.spec
        while reason := self.neighbours.admit(seat.name, alone, self._gap_s()):
            self._wait(reason)
        devices = seat.devices or visible_devices(command)
        available, gpus = settle(self._footprint, spec.floor, lambda: seat.run(look, devices), self._wait)
        self._footprint = Footprint(available, available, gpus)
        order = Order(command, spec.floor, spec.stall_timeout, self.shop.secrets, live=live, devices=seat.devices)
        found = self.shop.placement.seats[seat]
        entry = LaunchRecord(
            number=len(record.launches),
            command=command,
            purpose="search" if isinstance(attempt, Trial) else "confirmation",
            boot_id=found.boot_id,
            identity=order.identity,
            floor=spec.floor,
            started=time.time(),
            attempt=replace(attempt, outcome=replace(attempt.outcome, at_start=True)),
            seat=seat.name,
            node=found.host if self.shop.placement.remote else "",
        )
        record.add(launch=entry)
        self.doing(f"Launching {describe_settings(command.changes_from(spec.baseline)) or 'the baseline'}")
        try:
            with self.shop.crew.waiting():
                seat.open(order, record.store.log_path(entry.number), self._tick)
        except Exception:
            record.add(launch=replace(entry, attempt=None, ended=True))
            raise
        self.order, self.number = order, entry.number
        self.call(Launch.wait_until_ready)
        self.neighbours.ready(seat.name)
        record.add(launch=self._progress())
        if self.shop.work:
            self.doing("Warming up")
            self.call(warm_up, self.shop.work.warm_ups(record.load_of(attempt.load)))
        self.steps = [(0, seat.status.available)]

    def _gap_s(self) -> float:
        """In host RAM vLLM sizes its cache by what is free, which a neighbour's start would change."""
        machine = self.shop.accountant.machine
        return math.inf if machine.unified else Clock(self.record).launch_s() / (2 * machine.launches)

    def _progress(self) -> LaunchRecord:
        assert self.number is not None
        entry, now = self.record.launches[self.number], self.seat.status
        limits = now.limits or entry.limits
        return replace(
            entry, seconds=now.seconds, start_s=now.start_s, facts=now.facts, limits=limits, memory=now.memory
        )

    def _wait(self, reason: str) -> None:
        if not self.shop.activities.get(self.seat.name, "").startswith("Waiting"):
            self.doing(f"Waiting, because {reason}")
        self._tick(0, 0)
        with self.shop.crew.waiting():
            time.sleep(0.1)

    def _tick(self, done: int, total: int) -> None:
        self.shop.listener.activity(self.shop.activities[self.seat.name], done, total, self.seat.name)
        self.shop.crew.check()
        if self.shop.deadline is not None and time.monotonic() > self.shop.deadline:
            raise OutOfTime


def _title(attempt: Attempt, numbered: bool) -> str:
    """Trials that run side by side get their numbers as they end."""
    if isinstance(attempt, Trial):
        return f"Trial {attempt.number}" if numbered else "Trial"
    return "Burst" if attempt.kind == "burst" else f"Confirmation round {attempt.round + 1}"
