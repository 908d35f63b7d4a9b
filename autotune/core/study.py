"""A study as it stands. It grows by entries, and holds no store."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from autotune.core.confirmation import Confirmation
from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Measurement
from autotune.core.objective import Axis, Objective
from autotune.core.outcome import Result
from autotune.core.spec import Spec
from autotune.core.traffic import Traffic
from autotune.core.work import Work
from autotune.engine.command import UNSET, ServeCommand, Settings
from autotune.engine.live import LIVE_FLAGS
from autotune.engine.rules import DATA, TENSOR, suspect_changes
from autotune.replay.drift import Drift
from autotune.replay.load import Load


@dataclass(frozen=True)
class Activity:
    """What the workers are doing, for those who watch from elsewhere."""

    text: str | None


Entry = Spec | Work | LaunchRecord | Measurement | Confirmation | Activity
"""A measurement is added. Any other entry takes the place of its earlier state, if there is one."""


@dataclass(frozen=True)
class Study:
    name: str
    spec: Spec
    work: Work | None = None
    launches: tuple[LaunchRecord, ...] = ()
    trials: tuple[Measurement, ...] = ()
    checks: tuple[Measurement, ...] = ()
    confirmations: tuple[Confirmation, ...] = ()
    activity: str | None = None
    database: str | None = field(default=None, compare=False)
    """Where it is stored, without any password."""
    stored_objective: Objective | None = field(default=None, compare=False)
    """Set while it is judged by another."""
    rechecks: tuple["Study", ...] = field(default=(), compare=False)
    """What `autotune check` has stored of it, the latest last."""

    def with_entries(self, entries: Iterable[Entry]) -> Self:
        study = self
        for entry in entries:
            study = study._with(entry)
        return study

    def _with(self, entry: Entry) -> Self:
        match entry:
            case Spec():
                return replace(self, spec=entry)
            case Work():
                return replace(self, work=entry)
            case Activity():
                return replace(self, activity=entry.text)
            case LaunchRecord(number=at):
                return replace(self, launches=(*self.launches[:at], entry, *self.launches[at + 1 :]))
            case Confirmation(number=at):
                return replace(self, confirmations=(*self.confirmations[:at], entry, *self.confirmations[at + 1 :]))
            case Measurement(purpose="trial"):
                return replace(self, trials=(*self.trials, replace(entry, number=len(self.trials))))
            case _:
                return replace(self, checks=(*self.checks, replace(entry, number=len(self.checks))))

    def judged_by(self, objective: Objective) -> Self:
        stored = self.stored_objective or self.spec.objective
        return replace(self, spec=replace(self.spec, objective=objective), stored_objective=stored)

    def as_stored(self) -> Self:
        return self.judged_by(self.stored_objective) if self.stored_objective else self

    def counts(self, measurement: Measurement) -> bool:
        """Whether it stands as evidence today. What does not count is measured again, if it is still wanted."""
        spec, failure, is_trial = self.spec, measurement.failure, measurement.purpose == "trial"
        if measurement.live and spec.live_set_aside and measurement.state != "unsafe":
            return False
        if not failure:
            # A trial below a floor that has been raised is known to be infeasible. A check must hold under that floor.
            return is_trial or self.is_above_floor(measurement)
        if failure.state == "interrupted" or self.is_forgiven(measurement):
            return False
        return failure.objective is None or failure.objective.asks_the_same(spec.objective)

    def is_forgiven(self, measurement: Measurement) -> bool:
        """Whether it came before the last --retry."""
        retried = self.spec.retried
        return measurement.number < (retried.trials if measurement.purpose == "trial" else retried.checks)

    def is_a_trial_too(self, check: Measurement) -> bool:
        """Whether it is a round that took no time of its own, since the trial of a former winner stands for it."""
        twins = (trial for trial in self.trials if check.purpose == "round" and trial.launch == check.launch)
        return any(
            each.observed and check.observed and each.observed.metrics == check.observed.metrics for each in twins
        )

    def is_above_floor(self, measurement: Measurement) -> bool:
        lowest, floor = measurement.outcome.lowest_memory, self.spec.floor
        guarded = measurement.launch is not None and self.launches[measurement.launch].floor >= floor
        return guarded or lowest is None or lowest >= floor

    @cached_property
    def counted(self) -> Sequence[Measurement]:
        return [trial for trial in self.trials if self.counts(trial)]

    @cached_property
    def by_command(self) -> Mapping[str, Sequence[Measurement]]:
        """The trials that count, by their command's key."""
        grouped = defaultdict(list)
        for trial in self.counted:
            grouped[trial.command.key].append(trial)
        return dict(grouped)

    @cached_property
    def measured(self) -> Sequence[Measurement]:
        """The trials whose figures can be compared."""
        return [trial for trial in self.counted if not trial.failure and self.is_above_floor(trial)]

    @cached_property
    def feasible(self) -> Sequence[Measurement]:
        """A server that falls behind has no capacity for that load, whatever its latencies were so far."""
        within = (trial for trial in self.measured if trial.result.excess(self.spec.objective) <= 0)
        within = (trial for trial in within if not self.drift_against(trial.command))
        return [trial for trial in within if not (self.seeks_capacity and trial.result.metrics.kept_up is False)]

    def is_feasible(self, trial: Measurement) -> bool:
        return trial.number in self._feasible_numbers

    @cached_property
    def _feasible_numbers(self) -> set[int]:
        return {trial.number for trial in self.feasible}

    @cached_property
    def failures(self) -> Sequence[Measurement]:
        """Those of an engine that a check only compares with say nothing of this one."""
        other = self.spec.recheck and self.spec.recheck.old and self.spec.recheck.old.command
        every = (each for each in (*self.trials, *self.checks) if each.command != other)
        return [each for each in every if each.state in ("unsafe", "failed") and self.counts(each)]

    def gated_changes(self, command: ServeCommand) -> Settings:
        """What the quality gate must pass before the command is recommended. A user who asks for it gets more."""
        spec = self.spec
        if (suspects := suspect_changes(command, spec.baseline)) or not (spec.allow_lossy or spec.quality_check):
            return suspects
        return {name: value for name, value in sorted(self.changes(command).items()) if name not in LIVE_FLAGS}

    @cached_property
    def examined(self) -> Sequence[tuple[Measurement, Drift]]:
        """What the quality gate has seen."""
        every = (*self.trials, *self.checks)
        return [(each, drift) for each in every if each.observed and (drift := each.observed.drift)]

    @cached_property
    def drifting(self) -> Sequence[tuple[Settings, Drift]]:
        """The changes that have failed it."""
        failed = ((each, drift) for each, drift in self.examined if drift.net > self.spec.objective.max_drift)
        return [(self.gated_changes(each.command), drift) for each, drift in failed]

    def drift_against(self, command: ServeCommand) -> Drift | None:
        """Changes that corrupt answers at one load are trusted at none, whatever is added to them."""
        own = self.changes(command).items() if self.drifting else {}.items()
        return next((drift for changes, drift in self.drifting if changes and changes.items() <= own), None)

    @cached_property
    def probed(self) -> Sequence[LaunchRecord]:
        """The launches whose steps were timed, with any that are borrowed from an earlier study."""
        borrowed = self.spec.warm_start.probed if self.work and self.work.borrows_probes else ()
        return [launch for launch in (*borrowed, *self.launches) if launch.probes]

    def engine_of(self, worker: str) -> LaunchRecord | None:
        return next((launch for launch in self.launches if not launch.ended and launch.worker == worker), None)

    @property
    def trials_used(self) -> int:
        """What counts against --trials: those that took engine time and came to an end."""
        return sum(trial.launch is not None for trial in self.counted)

    @property
    def engine_s(self) -> float:
        return sum(launch.seconds for launch in self.launches)

    @cached_property
    def spent_s(self) -> float:
        """What counts against --budget: the time during which any engine ran."""
        spent = until = 0.0
        for launch in sorted(self.launches, key=lambda each: each.started):
            spent, until = spent + max(0, launch.until - max(launch.started, until)), max(until, launch.until)
        return spent

    @property
    def seeks_capacity(self) -> bool:
        return self.spec.objective.goal == "capacity"

    @property
    def is_batch_job(self) -> bool:
        """Whether the client chooses its own load, and wants its requests done rather than the most of them served."""
        return not self.traffic.has_arrivals and not self.seeks_capacity

    @property
    def searches_concurrency(self) -> bool:
        return bool(self.work and self.work.ladder) and self.is_batch_job

    @cached_property
    def traffic(self) -> Traffic:
        return self.spec.traffic

    @cached_property
    def loads(self) -> tuple[int | float, ...]:
        if self.work and self.seeks_capacity:
            return tuple(sorted({self.work.first_load or self.work.loads[0], *(trial.load for trial in self.counted)}))
        return self.work.loads if self.work else self.spec.loads

    @cached_property
    def fixed_load(self) -> float | None:
        """The one load at which settings are compared, where the user cannot choose how fast traffic arrives.

        For capacity it is the highest that any have sustained.
        """
        if self.seeks_capacity:
            return max((trial.load for trial in self.feasible), default=min(self.loads, default=None))
        return self.traffic.compared_at(self.loads)

    @property
    def own_load(self) -> float | None:
        """What the user keeps in flight today. No more than the workload has can be."""
        return self.spec.own_load and min(self.spec.own_load, max(self.loads, default=self.spec.own_load))

    def load_of(self, level: float) -> Load:
        return self.traffic.load(level)

    def projects(self, axis: Axis) -> bool:
        """Whether any trial's figure on this axis is a projection."""
        return any(trial.result.projects(axis) for trial in self.measured)

    def latency(self, result: Result) -> float:
        return result.latency(self.spec.objective.latency)

    def changes(self, command: ServeCommand) -> Settings:
        return command.changes_from(self.spec.baseline)

    def command_for(self, settings: Settings) -> ServeCommand:
        baseline = self.spec.baseline
        command = baseline.with_settings(settings)
        if self.work and self.work.split_gpus:
            replicas = self.work.split_gpus // int(command.number(TENSOR) or 1)
            return command.with_settings({DATA: replicas if replicas > 1 or baseline.get(DATA) == 1 else UNSET})
        return command

    def exported(self, trial: Measurement) -> ServeCommand:
        """The engine may have moved since the trial ran."""
        return replace(trial.command, executable=self.spec.baseline.executable)
