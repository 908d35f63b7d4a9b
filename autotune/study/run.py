"""The life of a study: open it, search, confirm."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.engine.command import describe_settings
from autotune.engine.secrets import complete_secrets
from autotune.errors import AutotuneError
from autotune.replay.load import Load
from autotune.runner.launch import Site
from autotune.runner.outcome import Aborted, Outcome
from autotune.store.records import Check, Trial
from autotune.store.store import study_specs
from autotune.study import plan
from autotune.study.baseline import make_safe
from autotune.study.bench import Bench, OutOfTime, reconcile
from autotune.study.clock import Clock
from autotune.study.intake import Intake, take_in
from autotune.study.lessons import headroom_runs_out, hopeless
from autotune.study.listener import Listener
from autotune.study.mirror import Mirror
from autotune.study.options import Options
from autotune.study.pilot import Pilot
from autotune.study.record import Record
from autotune.study.search import Search
from autotune.study.space import SEQS
from autotune.study.work import Work
from autotune.units import count, format_size

_PILOT_IN_FLIGHT = 16
_RETREATS = 2
_FINALISTS = 4


@contextlib.contextmanager
def open_run(options: Options, listener: Listener) -> Iterator["Run"]:
    """Checks the input, takes the study's lock and shows the plan. Nothing is launched until `Run.go`."""
    intake = take_in(options, listener)
    with intake.store.running():
        yield Run(intake, _open_record(intake, listener), listener)


def _open_record(intake: Intake, listener: Listener) -> Record:
    store, spec = intake.store, intake.spec
    if store.name not in study_specs(store.database):
        baseline, changes = make_safe(spec.baseline, intake.accountant(), intake.installation.flags)
        record = Record(store, spec)
        record.save_spec(replace(spec, baseline=baseline, changes=tuple(changes)))
        return record
    record = Record.load(store)
    listener.note(f"Resuming the study {store.name} after {count(record.measured, 'trial')}.")
    for closed in reconcile(record, "autotune was killed during this trial."):
        listener.result(record, closed)
    stored = record.spec
    if record.setup is None and not record.trials:
        baseline, changes = make_safe(spec.baseline, intake.accountant(), intake.installation.flags)
        stored = replace(stored, baseline=baseline, changes=tuple(changes))
    record.save_spec(
        replace(
            spec,
            baseline=replace(stored.baseline, executable=spec.baseline.executable),
            changes=stored.changes,
            forgiven=(len(record.trials), len(record.checks)) if intake.options.retry else stored.forgiven,
        )
    )
    return record


class Run:
    def __init__(self, intake: Intake, record: Record, listener: Listener) -> None:
        self.record, self._intake, self._listener = record, intake, listener
        spec = record.spec
        self._accountant = intake.accountant()
        self._search = Search(record, self._accountant, float(intake.workload.sizes.mean()))
        self._clock = Clock(record, intake.shape)
        site = Site(spec.floor, spec.stall_timeout, complete_secrets(spec.baseline, intake.secrets))
        self._bench = Bench(record, site, listener)
        self._confirming = spec.rounds > 0
        listener.plan(f"Study {record.store.name}", plan.outline(record, self._accountant))
        for change in spec.changes:
            listener.warn(change)
        if record.setup:
            self._adopt_setup()

    def go(self) -> Record:
        """Returns the study as stored. Whatever ends it, no engine is left and no finished trial is lost."""
        spec, store = self.record.spec, self.record.store
        self._mirror = Mirror(store)
        if spec.budget_s and not self._intake.options.confirm_only:
            self._bench.deadline = time.monotonic() + spec.budget_s - self.record.spent_s
        reason = "The run was interrupted."
        try:
            with self._bench:
                if not self._intake.options.confirm_only:
                    self._explore()
                if self._confirming and self.record.setup:
                    self._confirm()
        except OutOfTime:
            reason = "The time budget ran out."
            self._listener.note(f"{reason} Run the same command with a larger --budget to go on.")
        finally:
            with contextlib.suppress(AutotuneError):
                # An interruption may have come between a write and its echo in memory.
                self.record = Record.load(store)
                reconcile(self.record, reason)
                store.save_activity(None)
                self._mirror.update(self.record)
        return self.record

    def _explore(self) -> None:
        record, bench = self.record, self._bench
        while record.measured < (record.spec.trials or math.inf):
            self._retreat_if_needed()
            if not (trial := self._search.next()):
                break
            if objection := self._search.objection(trial) or self._short_of_memory(trial):
                bench.finish(replace(trial, outcome=objection))
            elif not self._has_time_for(trial):
                self._listener.note("The search ends here, to stay within the budget.")
                break
            elif record.setup is None:
                self._pilot(trial)
            else:
                self._try(trial)
            self._mirror.update(record)
            if reason := hopeless(record.binding_trials):
                raise AutotuneError(f"Every launch fails alike. {reason}", "Correct that, then add --retry.")
        bench.close()

    def _try(self, trial: Trial) -> None:
        bench = self._bench
        assert bench.work
        try:
            outcome = bench.measure(trial, bench.work.search, self.record.load_of(trial.load))
        except Aborted as abort:
            bench.lose(trial, abort)
        else:
            bench.finish(replace(trial, outcome=outcome, launch=bench.number))

    def _pilot(self, trial: Trial) -> None:
        record, bench, in_flight = self.record, self._bench, _PILOT_IN_FLIGHT // 2
        try:
            launch = bench.engine(trial)
            if record.spec.load_kind == "concurrency":
                # The pilot runs at one of the loads, so that a failure in it says something about that load.
                loads = [replace(trial, load=load) for load in self._search.open_loads(trial.settings)]
                usable = [each for each in loads if each.load <= _PILOT_IN_FLIGHT and not self._search.objection(each)]
                trial = usable[-1] if usable else trial
                in_flight = int(trial.load)
            setup = Pilot(launch, self._intake.workload, record.spec, lambda text: bench.doing(text, trial)).run(
                in_flight
            )
        except Aborted as abort:
            bench.lose(replace(trial, load=self._search.loads[0]) if abort.outcome.at_start else trial, abort)
            return
        record.save_setup(setup)
        bench.finish()
        self._adopt_setup()
        assert bench.work
        try:
            bench.work.warm_up(launch, record.load_of(setup.loads[0]), longest=False)
        except Aborted as abort:
            bench.lose(replace(trial, load=setup.loads[0]), abort)

    def _adopt_setup(self) -> None:
        record, setup = self.record, self.record.setup
        assert setup
        self._bench.work = Work(self._intake.workload, setup)
        self._confirming &= bool(self._intake.options.confirm_only) or self._clock.confirmation_fits()
        self._listener.plan("Every trial does this work", plan.detail(record, setup, self._confirming))
        for warning in (*setup.warnings, *record.spec.rule.thin(len(setup.slots))):
            self._listener.warn(warning)

    def _retreat_if_needed(self) -> None:
        """If the baseline cannot even start safely, no batch limit will help, but a lower memory cap may."""
        record, spec = self.record, self.record.spec
        trips = [each for each in record.binding_trials if each.baseline and each.outcome.state == "unsafe"]
        if record.setup or not trips or len(trips) > _RETREATS or trips[-1].command.key != spec.baseline.key:
            return
        cap = self._accountant.retreat(spec.baseline) if trips[-1].outcome.at_start else {}
        lower = spec.baseline.with_settings(cap)
        if lower.key != spec.baseline.key and not cap.keys() & spec.space.keys():
            change = f"The baseline was unsafe at start-up, so it now has {describe_settings(cap)}."
            record.save_spec(replace(spec, baseline=lower, changes=(*spec.changes, change)))
            self._listener.warn(change)

    def _short_of_memory(self, trial: Trial) -> Outcome | None:
        bench, floor = self._bench, self.record.spec.floor
        left = headroom_runs_out(bench.steps, trial.load, floor) if bench.serves(trial) else None
        if left is None:
            return None
        return Outcome(
            "invalid",
            f"Headroom is running out: at this load about {format_size(max(left, 0))} would be left, "
            f"against a floor of {format_size(floor)}.",
        )

    def _has_time_for(self, trial: Trial) -> bool:
        bench, clock = self._bench, self._clock
        if bench.deadline is None or self.record.setup is None:
            return bench.deadline is None or time.monotonic() < bench.deadline
        cost = clock.pass_s(trial.load, trial.command.number(SEQS))
        if not bench.serves(trial):
            # A launch is worth starting only if it reaches its higher loads, where the gains are.
            loads = self._search.open_loads(trial.settings)
            cost = clock.launch_s() + sum(clock.pass_s(load, trial.command.number(SEQS)) for load in loads)
        reserve = clock.confirmation_s() if self._confirming and not trial.baseline else 0
        return not self.record.field.measured() or time.monotonic() + cost + reserve < bench.deadline

    def _confirm(self) -> None:
        record, bench = self.record, self._bench
        while (verdict := record.verdict()) and verdict.todo and len(verdict.rejected) < _FINALISTS:
            bursting = verdict.todo[0].kind == "burst"
            launches = len({check.command.key for check in verdict.todo if not (bursting and bench.serves(check))})
            cost = launches * self._clock.launch_s() + sum(
                self._clock.burst_s() / 2 if bursting else self._clock.pass_s(check.load, check.command.number(SEQS))
                for check in verdict.todo
            )
            if bench.deadline is not None and time.monotonic() + cost > bench.deadline:
                self._listener.note("The budget cannot hold the rest of the confirmation.")
                return
            if not bursting:
                # Each round has launches of its own, so that the rounds are independent.
                bench.close()
            self._check(verdict.todo)

    def _check(self, checks: Sequence[Check]) -> None:
        """Stores a round only when it is whole, since halves measured hours apart are no pair."""
        bench, done = self._bench, []
        assert bench.work
        for check in checks:
            try:
                if check.kind == "burst":
                    load = Load("concurrency", check.load)
                    outcome = bench.measure(check, bench.work.burst(), load, self._clock.burst_s())
                else:
                    outcome = bench.measure(check, bench.work.confirmation, self.record.load_of(check.load))
            except Aborted as abort:
                bench.lose(check, abort)
                return
            done.append(replace(check, outcome=outcome, launch=bench.number))
            if outcome.state != "complete":
                done = done[-1:]
                break
        bench.finish(*done)
