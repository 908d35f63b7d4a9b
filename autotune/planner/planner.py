"""Chooses a worker's next step. The same study always gets the same one, so resuming needs no logic of its own."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.core.confirmation import Confirmation
from autotune.core.job import Job
from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt, Measurement
from autotune.core.spec import Ending
from autotune.core.study import Entry, Study
from autotune.engine.live import LIVE_FLAGS, obstacle
from autotune.estimates.batch import family
from autotune.estimates.costs import Costs
from autotune.estimates.model import Models, wants_probes
from autotune.estimates.windows import window_plan
from autotune.planner import answers, confirmation, recheck
from autotune.planner.amendments import amendment
from autotune.planner.budget import TimeBudget
from autotune.planner.launches import can_reuse, host_for
from autotune.planner.retries import reviewed, suspects
from autotune.planner.search.loads import steps_to
from autotune.planner.search.pruning import objection, stop_rule
from autotune.planner.search.space import SearchSpace
from autotune.planner.site import Site, is_live, wants_live, why_not_live
from autotune.planner.warm_start import early_burst, is_foretold, with_known_gain
from autotune.verdict.rounds import is_dear

Step = Job | Entry | None
"""A job, something to store that needs no engine, or nothing for this worker now."""


class Planner:
    """It keeps nothing but caches of what it has computed from the study."""

    def __init__(self, site: Site) -> None:
        self.site, self._costs, self._models = site, Costs(site.accountant.shape), Models()

    def next(self, study: Study, worker: str, running: Sequence[Job]) -> Step:
        # The pilot fixes the work of all, so it runs alone too.
        if any(job.alone or job.work is None for job in running):
            return None
        searches = not (self.site.confirm_only or study.spec.recheck)
        step = amendment(study, self.site) or self._search(study, worker, running) if searches else None
        if step is None and (study.work or study.spec.recheck) and not running:
            step = self._confirm(study, worker)
        if isinstance(step, Job) and step.examines and study.work and not study.work.has_reference:
            first = answers.for_reference(study, step.attempt)
            step = first if isinstance(first, Measurement) else replace(self._job(study, worker, first), examines=True)
        # A job that must run alone waits until every other engine has stopped.
        company = running or any(not launch.ended and launch.worker != worker for launch in study.launches)
        return None if isinstance(step, Job) and step.alone and company else step

    def ending(self, study: Study) -> Ending:
        """Why there is no next step: a limit is the cause if there would be one without it."""
        spec = study.spec
        if spec.budget_s and self.next(replace(study, spec=replace(spec, budget_s=None)), "", ()):
            return "budget"
        if spec.trials and self.next(replace(study, spec=replace(spec, budget_s=None, trials=None)), "", ()):
            return "trials"
        return "finished"

    def budget(self, study: Study) -> TimeBudget:
        return TimeBudget(study, self.site, self._costs, self._models)

    def remarks(self, study: Study) -> list[str]:
        """What the user should know of how trials are being chosen."""
        reason = wants_live(study, self.site) and why_not_live(study, self.site)
        return [f"Each setting gets a real launch, because {reason}."] if reason else []

    def review(self, study: Study, event: Sequence[Entry]) -> list[Entry]:
        """What to store of a worker's event."""
        launches = [entry for entry in event if isinstance(entry, LaunchRecord)]
        return [
            reviewed(study.with_entries(launches), each) if isinstance(each, Measurement) else each for each in event
        ]

    def _search(self, study: Study, worker: str, running: Sequence[Job]) -> Step:
        engine, budget = study.engine_of(worker), self.budget(study)
        if not running and (kept := early_burst(study, engine)):
            return self._job(study, worker, confirmation.burst(study, kept))
        search = budget.search(engine, _taken(study, worker, running))

        def is_affordable(trial: Attempt, after: Sequence[Attempt]) -> bool:
            if not budget.has_trials_for(trial, after, len(running)):
                return False
            is_free = objection(search.space, trial, engine)
            return bool(is_free) or budget.has_time_for(self._job(study, worker, trial, search.space), after)

        # Commands that only read a study are spared Optuna's import.
        from autotune.planner.search.sampler import ask

        if not (trial := ask(search, is_affordable)):
            return None
        failure = objection(search.space, trial, engine)
        return trial.ended(failure) if failure else self._job(study, worker, trial, search.space)

    def _confirm(self, study: Study, worker: str) -> Step:
        budget = self.budget(study)
        if study.spec.recheck:
            step = recheck.next_step(study, self._costs, worker)
        else:
            step = confirmation.next_step(study, self._costs, worker, budget.time_left)
        if isinstance(step, Confirmation) and not step.decision and not study.spec.recheck:
            return replace(with_known_gain(study, step), outlook=budget.search().outlook())
        if not isinstance(step, Attempt) or isinstance(step, Measurement):
            return step
        space = budget.search().space if step.purpose == "trial" and not study.spec.recheck else None
        if space:
            step = steps_to(space, space.trial({}, step.load))[0]
            if failure := objection(space, step, study.engine_of(worker)):
                return step.ended(failure)
            if not (self.site.confirm_only or budget.has_trials_for(step, (), 0)):
                return None
        job = self._job(study, worker, step, space)
        return job if budget.has_time_for(job) else None

    def _shares(self, space: SearchSpace, trial: Attempt) -> bool:
        """Whether its launch should serve other batch limits. A dear one that need not can serve a round instead."""
        study = space.study
        if trial.baseline or not (space.leader and study.spec.rounds and is_dear(study, space.leader)):
            return True
        planned = (each.command for each in self.budget(study).trials_ahead)
        has_kin = any(family(each) == family(trial.command) and each.key != trial.command.key for each in planned)
        return has_kin or len(study.changes(trial.command).keys() & LIVE_FLAGS) > 1

    def _job(self, study: Study, worker: str, attempt: Attempt, space: SearchSpace | None = None) -> Job:
        """`space` is for a trial."""
        engine, host, subclass = study.engine_of(worker), None, False
        if space and study.work is None:
            attempt, host = space.pilot(attempt)
        elif not can_reuse(study, engine, attempt):
            host = attempt
        may_be_live = space and is_live(study, self.site) and not is_foretold(study, attempt.command)
        if (
            host
            and space
            and may_be_live
            and not obstacle(attempt.command, self.site.flags)
            and self._shares(space, host)
        ):
            host, subclass = host_for(space, host), True
        launched = host or engine
        assert launched
        machine, left = self.site.accountant.machine, self.budget(study).time_left
        examines, is_lowered = answers.takes_gate(study, attempt), launched.command.key != attempt.command.key
        return Job(
            attempt=replace(attempt, live=is_lowered, natural=answers.is_natural(study, attempt)),
            spec=study.spec,
            work=study.work,
            host=host,
            subclass=subclass,
            probe=bool(host and space and wants_probes(study, attempt)),
            alone=attempt.purpose != "trial" or suspects(study, attempt, "neighbour"),
            # In host RAM vLLM sizes its cache by what is free, which a neighbour's start would change.
            stagger_s=math.inf if machine.unified else self._costs.launch_s(study) / (2 * machine.launches),
            examines=examines,
            known_score=answers.known_score(study, attempt) if examines else None,
            stop=stop_rule(study, attempt),
            window=window_plan(study, attempt),
            burst_s=self._costs.burst_s(study) if attempt.purpose == "burst" else None,
            time_left_s=None if math.isinf(left) else left,
        )


def _taken(study: Study, worker: str, running: Sequence[Job]) -> frozenset[str]:
    """The commands of other workers. One keeps its command between two loads, or that would be launched twice."""
    theirs = {launch.number for launch in study.launches if not launch.ended and launch.worker != worker}
    latest = {trial.launch: trial for trial in study.trials if trial.launch in theirs}
    return frozenset(each.command.key for each in (*latest.values(), *(job.attempt for job in running)))
