"""The search loop: propose, object or measure, store."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from autotune.engine.command import describe_settings
from autotune.engine.live import LIVE_FLAGS, SEQS, NotLive, obstacle
from autotune.errors import AutotuneError
from autotune.replay.answers import Drift
from autotune.runner.outcome import Aborted, Outcome
from autotune.store.records import Trial
from autotune.study import plan
from autotune.study.bench import Bench, Shop
from autotune.study.clock import Clock
from autotune.study.gate import flavour, known_drifts, measure_drift, take_reference
from autotune.study.hopeless import rivals_of, why_stop
from autotune.study.intake import Intake
from autotune.study.lessons import common_failure, headroom_runs_out
from autotune.study.pilot import Pilot
from autotune.study.search import Search
from autotune.study.widen import foreseen, widened
from autotune.study.work import Work, warm_up
from autotune.units import format_size

_PILOT_IN_FLIGHT = 16
_RETREATS = 2


class Explorer:
    def __init__(self, intake: Intake, shop: Shop) -> None:
        self._intake, self._shop, self._listener = intake, shop, shop.listener
        self._record = record = shop.record
        self._search = Search(record, shop.accountant, float(intake.workload.sizes.mean()))
        self._clock = Clock(record, shop.accountant.shape)
        self._distrusting = False
        self._claims: dict[Bench, str] = {}
        """The command that each bench is working on, which the others leave alone."""
        self._ending: str | None = None
        self.confirming = record.spec.rounds > 0
        """Whether the confirmation is wanted, and fits the budget."""
        tuned = self._search.space.keys() & set(LIVE_FLAGS) or "prefill" in record.spec.presets
        self._live = not intake.options.relaunch and bool(tuned)
        self._listener.plan(f"Study {record.store.name}", plan.outline(shop, *foreseen(intake, shop)))
        for change in record.spec.changes:
            self._listener.warn(change)
        if self._live and (reason := obstacle(record.spec.baseline, intake.found.installation.flags)):
            self._give_up_live(reason)
        if record.setup:
            self._adopt_setup()

    def explore(self, benches: Sequence[Bench], stored: Callable[[], None]) -> None:
        """`stored` is called after each step."""
        record, self._ending = self._record, None
        if self._live and not record.trusts_live():
            self._give_up_live("real launches did not bear out the live trials")
        while working := [bench for bench in benches if bench.has_seat()]:
            # The first engine fixes the work of all.
            piloting = record.setup is None and len(working) > 1
            working = working[:1] if piloting else working
            self._shop.crew.run([partial(self._work, bench, stored, piloting) for bench in working])
            if all(bench.seat.alive for bench in working) and not (piloting and record.setup):
                break
        if self._ending:
            self._listener.note(self._ending)

    def _work(self, bench: Bench, stored: Callable[[], None], only_pilot: bool) -> None:
        record = self._record
        with bench.in_use():
            while bench.has_seat() and (trial := self._next(bench)):
                if objection := self._search.objection(trial) or self._short_of_memory(bench, trial):
                    bench.finish(replace(trial, outcome=objection))
                elif not self._has_time_for(bench, trial):
                    self._ending = "The search ends here, to stay within the budget."
                    break
                else:
                    self._claims[bench] = trial.command.key
                    self._try(bench, trial)
                stored()
                if reason := common_failure(record.binding_trials):
                    raise AutotuneError(f"Every launch fails alike. {reason}", "Correct that, then add --retry.")
                if only_pilot and record.setup:
                    return
            self._claims.pop(bench, None)
            bench.close()
            bench.doing("")

    def _next(self, bench: Bench) -> Trial | None:
        search, record = self._search, self._record
        self._shop.crew.check()
        if bench.neighbours.is_wanted and not bench.neighbours.is_alone(bench.seat.name):
            bench.close()
        self._claims.pop(bench, None)
        if record.measured + len(self._claims) >= (record.spec.trials or math.inf):
            return None
        self._retreat_if_needed()
        bench.doing("Choosing the next trial")
        search.look(taken=set(self._claims.values()))
        if search.converged():
            self._ending = "The front has stopped improving, so the search ends here."
            return search.headroom_trial()
        trial = search.next(self._live, bench.serves, bench.number)
        if search.guide and self._distrusting == search.guide.trusted:
            self._distrusting = not search.guide.trusted
            verdict = "so Optuna chooses alone" if self._distrusting else "so it ranks the settings again"
            self._listener.note(f"The engine model is off by {search.guide.error:.0%}, {verdict}.")
        return trial

    def _try(self, bench: Bench, trial: Trial) -> None:
        """Whatever is being attempted when the engine is lost takes the blame."""
        record, attempt = self._record, trial
        alone = record.suspects(trial.command, "neighbour")
        try:
            if not bench.serves(trial.command) or alone != bench.neighbours.is_alone(bench.seat.name):
                live = self._live and not obstacle(trial.command, self._intake.found.installation.flags)
                attempt = self._search.host_for(trial) if live and record.setup and not alone else trial
                bench.start(attempt, live, alone)
            assert bench.order
            if record.setup is None:
                attempt = self._pilot_trial(trial)
                self._pilot(bench, attempt)
            elif bench.serves(trial.command):
                attempt = replace(trial, live=bench.order.command.key != trial.command.key)
                self._measure(bench, attempt)
            if self._live and bench.order.live and not bench.seat.status.limits:
                raise NotLive("the engine did not load autotune's scheduler")
            if record.setup and not bench.serves(trial.command):
                raise NotLive("the engine resolved other limits than it was given")
        except NotLive as refusal:
            self._give_up_live(str(refusal))
            # An engine that never loaded the subclass is a plain launch, and still good for its own settings.
            status = bench.seat.status if bench.order else None
            if not (status and status.start_s and status.alive and not status.limits):
                bench.close(f"It could not be used live: {refusal}.")
        except Aborted as abort:
            lowest = attempt.load if record.setup or not abort.outcome.at_start else self._search.loads[0]
            bench.lose(replace(attempt, load=lowest), abort)

    def _measure(self, bench: Bench, trial: Trial) -> None:
        work, load = self._shop.work, self._record.load_of(trial.load)
        assert work
        drift, scheduled = self._drift(bench, trial, work), load.kind != "concurrency"
        rivals = rivals_of(self._record.field, trial)
        give_up = partial(why_stop, rivals, trial, total=len(work.search), scheduled=scheduled)
        outcome = bench.measure(trial, work.search, load, give_up=give_up)
        bench.finish(replace(trial, outcome=replace(outcome, drift=drift), launch=bench.number))

    def _drift(self, bench: Bench, trial: Trial, work: Work) -> Drift | None:
        record = self._record
        reference = record.setup and record.setup.reference
        if not reference or not (kind := flavour(trial.command, record.spec.baseline)):
            return None
        if known := known_drifts(record).get(kind):
            return known
        bench.doing("Comparing answers with the baseline's", trial)
        return bench.call(measure_drift, work.quality, self._in_flight(trial), reference)

    def _in_flight(self, trial: Trial) -> int:
        return int(trial.load) if self._record.spec.load_kind == "concurrency" else _PILOT_IN_FLIGHT // 2

    def _pilot_trial(self, trial: Trial) -> Trial:
        """The pilot runs at one of the loads, so that a failure in it says something about that load."""
        if self._record.spec.load_kind != "concurrency":
            return trial
        loads = [replace(trial, load=load) for load in self._search.open_loads(trial.settings)]
        usable = [each for each in loads if each.load <= _PILOT_IN_FLIGHT and not self._search.objection(each)]
        return usable[-1] if usable else trial

    def _pilot(self, bench: Bench, trial: Trial) -> None:
        record, workload = self._record, self._intake.workload
        pilot = Pilot(bench.seat, workload, record.spec, lambda text: bench.doing(text, trial))
        setup = widened(pilot.run(self._in_flight(trial)), self._intake, self._shop)
        if record.spec.allow_lossy:
            bench.doing("Recording the baseline's answers", trial)
            reference = bench.call(take_reference, Work(workload, setup).quality, self._in_flight(trial))
            setup = replace(setup, reference=reference)
        record.save_setup(setup)
        work = self._adopt_setup()
        bench.doing("Warming up")
        bench.call(warm_up, work.warm_ups(record.load_of(setup.loads[0]))[1:])
        bench.finish()

    def _adopt_setup(self) -> Work:
        record, setup = self._record, self._record.setup
        assert setup
        self._shop.work = work = Work(self._intake.workload, setup)
        self.confirming &= bool(self._intake.options.confirm_only) or self._clock.confirmation_fits()
        self._listener.plan("Every trial does this work", plan.detail(self._shop, setup, self.confirming, self._live))
        for warning in (*setup.warnings, *record.spec.rule.thin(len(setup.slots))):
            self._listener.warn(warning)
        return work

    def _give_up_live(self, reason: str) -> None:
        if self._live:
            self._live = False
            self._listener.note(f"Each setting gets a real launch, because {reason}.")

    def _retreat_if_needed(self) -> None:
        """If the baseline cannot even start safely, no batch limit will help, but a lower memory cap may."""
        record, spec = self._record, self._record.spec
        trips = [each for each in record.binding_trials if each.baseline and each.outcome.state == "unsafe"]
        if record.setup or not trips or len(trips) > _RETREATS or trips[-1].command.key != spec.baseline.key:
            return
        cap = self._shop.accountant.retreat(spec.baseline) if trips[-1].outcome.at_start else {}
        lower = spec.baseline.with_settings(cap)
        if lower.key != spec.baseline.key and not cap.keys() & spec.space.keys():
            change = f"The baseline was unsafe at start-up, so it now has {describe_settings(cap)}."
            record.save_spec(replace(spec, baseline=lower, changes=(*spec.changes, change)))
            self._listener.warn(change)

    def _short_of_memory(self, bench: Bench, trial: Trial) -> Outcome | None:
        # Beside other launches, a fall in the host's memory says nothing about this one.
        if not bench.serves(trial.command) or self._shop.accountant.machine.launches > 1:
            return None
        floor = self._record.spec.floor
        if (left := headroom_runs_out(bench.steps, trial.load, floor)) is None:
            return None
        figures = f"about {format_size(max(left, 0))} would be left, against a floor of {format_size(floor)}"
        return Outcome("invalid", f"Headroom is running out: at this load {figures}.")

    def _has_time_for(self, bench: Bench, trial: Trial) -> bool:
        deadline, clock, guide = self._shop.deadline, self._clock, self._search.guide
        if deadline is None:
            return True

        def pass_s(load: float) -> float:
            if guide and guide.trusted:
                return guide.duration_s(replace(trial, load=load))
            return clock.pass_s(load, trial.command.number(SEQS))

        cost = 0.0
        if self._record.field.measured() or self._claims:
            cost = pass_s(trial.load)
            if not bench.serves(trial.command):
                # A launch is worth starting only if it reaches its higher loads, where the gains are.
                cost = clock.launch_s() + sum(map(pass_s, self._search.open_loads(trial.settings)))
            cost += clock.confirmation_s() if self.confirming and not trial.baseline else 0
        return time.monotonic() + cost < deadline
