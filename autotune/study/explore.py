"""The search loop: propose, object or measure, store."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from autotune.engine.command import describe_settings
from autotune.engine.live import LIVE_FLAGS, SEQS, NotLive, obstacle
from autotune.errors import AutotuneError
from autotune.runner.outcome import Aborted, Outcome
from autotune.store.records import Trial
from autotune.study import plan
from autotune.study.bench import Bench
from autotune.study.clock import Clock
from autotune.study.hopeless import why_stop
from autotune.study.intake import Intake
from autotune.study.lessons import common_failure, headroom_runs_out
from autotune.study.listener import Listener
from autotune.study.pilot import Pilot
from autotune.study.search import Search
from autotune.study.work import Work
from autotune.units import format_size

_PILOT_IN_FLIGHT = 16
_RETREATS = 2


class Explorer:
    def __init__(self, intake: Intake, bench: Bench, listener: Listener) -> None:
        self._intake, self._bench, self._listener = intake, bench, listener
        self._record = record = bench.record
        self._accountant = intake.accountant()
        self._search = Search(record, self._accountant, float(intake.workload.sizes.mean()))
        self._clock = Clock(record, intake.shape)
        self._distrusting = False
        self.confirming = record.spec.rounds > 0
        """Whether the confirmation is wanted, and fits the budget."""
        self._live = not intake.options.relaunch and bool(self._search.space.keys() & set(LIVE_FLAGS))
        listener.plan(f"Study {record.store.name}", plan.outline(record, self._accountant))
        for change in record.spec.changes:
            listener.warn(change)
        if self._live and (reason := obstacle(record.spec.baseline, intake.installation.flags)):
            self._give_up_live(reason)
        if record.setup:
            self._adopt_setup()

    def explore(self, stored: Callable[[], None]) -> None:
        """`stored` is called after each step."""
        record, bench = self._record, self._bench
        if self._live and not record.trusts_live():
            self._give_up_live("real launches did not bear out the live trials")
        while record.measured < (record.spec.trials or math.inf) and (trial := self._next()):
            if objection := self._search.objection(trial) or self._short_of_memory(trial):
                bench.finish(replace(trial, outcome=objection))
            elif not self._has_time_for(trial):
                self._listener.note("The search ends here, to stay within the budget.")
                break
            else:
                self._try(trial)
            stored()
            if reason := common_failure(record.binding_trials):
                raise AutotuneError(f"Every launch fails alike. {reason}", "Correct that, then add --retry.")
        bench.close()

    def _next(self) -> Trial | None:
        search = self._search
        self._retreat_if_needed()
        self._bench.doing("Choosing the next trial")
        if search.converged():
            if not (trial := search.headroom_trial()):
                self._listener.note("The front has stopped improving, so the search ends here.")
            return trial
        trial = search.next(self._live, self._bench.serves)
        if search.guide and self._distrusting == search.guide.trusted:
            self._distrusting = not search.guide.trusted
            verdict = "so Optuna chooses alone" if self._distrusting else "so it ranks the settings again"
            self._listener.note(f"The engine model is off by {search.guide.error:.0%}, {verdict}.")
        return trial

    def _try(self, trial: Trial) -> None:
        """Whatever is being attempted when the engine is lost takes the blame."""
        record, bench, attempt = self._record, self._bench, trial
        try:
            if not bench.serves(trial.command):
                live = self._live and not obstacle(trial.command, self._intake.installation.flags)
                attempt = self._search.host_for(trial) if live and record.setup else trial
                bench.start(attempt, live)
            assert bench.launch
            if record.setup is None:
                attempt = self._pilot_trial(trial)
                self._pilot(attempt)
            elif bench.serves(trial.command):
                attempt = replace(trial, live=bench.launch.command.key != trial.command.key)
                self._measure(attempt)
            if self._live and bench.launch.live and not bench.launch.live.launched:
                raise NotLive("the engine did not load autotune's scheduler")
            if record.setup and not bench.serves(trial.command):
                raise NotLive("the engine resolved other limits than it was given")
        except NotLive as refusal:
            self._give_up_live(str(refusal))
            # An engine that never loaded the subclass is a plain launch, and still good for its own settings.
            launch = bench.launch
            if launch and not (launch.start_s and launch.live and not launch.live.launched and launch.is_alive):
                bench.close(f"It could not be used live: {refusal}.")
        except Aborted as abort:
            lowest = attempt.load if record.setup or not abort.outcome.at_start else self._search.loads[0]
            bench.lose(replace(attempt, load=lowest), abort)

    def _measure(self, trial: Trial) -> None:
        bench, load = self._bench, self._record.load_of(trial.load)
        assert bench.work
        field, calls = self._record.field, bench.work.search
        outcome = bench.measure(
            trial,
            calls,
            load,
            give_up=lambda done: why_stop(field, trial, done, len(calls), load.kind != "concurrency"),
        )
        bench.finish(replace(trial, outcome=outcome, launch=bench.number))

    def _pilot_trial(self, trial: Trial) -> Trial:
        """The pilot runs at one of the loads, so that a failure in it says something about that load."""
        if self._record.spec.load_kind != "concurrency":
            return trial
        loads = [replace(trial, load=load) for load in self._search.open_loads(trial.settings)]
        usable = [each for each in loads if each.load <= _PILOT_IN_FLIGHT and not self._search.objection(each)]
        return usable[-1] if usable else trial

    def _pilot(self, trial: Trial) -> None:
        record, bench, launch = self._record, self._bench, self._bench.launch
        assert launch
        in_flight = int(trial.load) if record.spec.load_kind == "concurrency" else _PILOT_IN_FLIGHT // 2
        pilot = Pilot(launch, self._intake.workload, record.spec, lambda text: bench.doing(text, trial))
        record.save_setup(setup := pilot.run(in_flight))
        work = self._adopt_setup()
        bench.doing("Warming up")
        work.warm_up(launch, record.load_of(setup.loads[0]), longest=False)
        bench.finish()

    def _adopt_setup(self) -> Work:
        record, setup = self._record, self._record.setup
        assert setup
        self._bench.work = work = Work(self._intake.workload, setup)
        self.confirming &= bool(self._intake.options.confirm_only) or self._clock.confirmation_fits()
        self._listener.plan("Every trial does this work", plan.detail(record, setup, self.confirming, self._live))
        for warning in (*setup.warnings, *record.spec.rule.thin(len(setup.slots))):
            self._listener.warn(warning)
        return work

    def _give_up_live(self, reason: str) -> None:
        self._live = False
        self._listener.note(f"Each setting gets a real launch, because {reason}.")

    def _retreat_if_needed(self) -> None:
        """If the baseline cannot even start safely, no batch limit will help, but a lower memory cap may."""
        record, spec = self._record, self._record.spec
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
        bench, floor = self._bench, self._record.spec.floor
        left = headroom_runs_out(bench.steps, trial.load, floor) if bench.serves(trial.command) else None
        if left is None:
            return None
        figures = f"about {format_size(max(left, 0))} would be left, against a floor of {format_size(floor)}"
        return Outcome("invalid", f"Headroom is running out: at this load {figures}.")

    def _has_time_for(self, trial: Trial) -> bool:
        bench, clock, guide = self._bench, self._clock, self._search.guide
        if bench.deadline is None:
            return True

        def pass_s(load: float) -> float:
            if guide and guide.trusted:
                return guide.duration_s(replace(trial, load=load))
            return clock.pass_s(load, trial.command.number(SEQS))

        cost = 0.0
        if self._record.field.measured():
            cost = pass_s(trial.load)
            if not bench.serves(trial.command):
                # A launch is worth starting only if it reaches its higher loads, where the gains are.
                cost = clock.launch_s() + sum(map(pass_s, self._search.open_loads(trial.settings)))
            cost += clock.confirmation_s() if self.confirming and not trial.baseline else 0
        return time.monotonic() + cost < bench.deadline
