"""What `--budget` and `--trials` still allow, and how long the rest will take. The confirmation is reserved first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from autotune.core.confirmation import DEFAULT_ROUNDS
from autotune.core.job import Job
from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.core.study import Study
from autotune.engine.live import LIVE_FLAGS
from autotune.estimates.contest import Contest, contest_for, foreseen_contest, open_contest
from autotune.estimates.costs import Costs
from autotune.estimates.model import Models
from autotune.planner.search.capacity import CapacitySearch, CapacitySpace
from autotune.planner.search.search import Search
from autotune.planner.search.space import SearchSpace
from autotune.planner.site import Site, is_live
from autotune.verdict.finalist import best_of, is_worth_rounds, next_finalist
from autotune.verdict.standing import contenders, has_answer

# The confirmation may take this share of a budget. More would leave too little to find anything to confirm.
_CONFIRMATION_SHARE = 0.7


@dataclass(frozen=True)
class TimeBudget:
    study: Study
    site: Site
    costs: Costs
    models: Models

    @cached_property
    def time_left(self) -> float:
        study, spec = self.study, self.study.spec
        if spec.budget_s is None or self.site.confirm_only:
            return math.inf
        last = (each.failure for each in (*study.trials[-1:], *study.checks[-1:]) if each.run == spec.run)
        return 0 if any(failure and failure.cause == "budget" for failure in last) else spec.budget_s - study.spent_s

    @property
    def trials_left(self) -> float:
        return (self.study.spec.trials or math.inf) - self.study.trials_used

    @cached_property
    def rounds(self) -> int:
        """The rounds that the search leaves time for."""
        limit_s = math.inf if self.site.confirm_only else self.study.spec.budget_s or math.inf
        if math.isinf(limit_s):
            return DEFAULT_ROUNDS if self.study.spec.interim_analyses else self.study.spec.rounds
        return self._ahead[1].rounds_within(self.study, self.costs, _CONFIRMATION_SHARE * limit_s)

    @cached_property
    def reserve_s(self) -> float:
        return self.confirmation_s(self.rounds) if self.rounds else 0

    def confirmation_s(self, most_rounds: int) -> float:
        contest = self._ahead[1]
        return contest.seconds(self.study, self.costs, contest.likely_rounds(self.study, most_rounds))

    def has_trials_for(self, trial: Attempt, after: Sequence[Attempt], running: int) -> bool:
        reserved = len(after) if self.study.spec.rounds and not trial.baseline else 0
        return self.trials_left - running > reserved

    def has_time_for(self, job: Job, after: Sequence[Attempt] = ()) -> bool:
        study, attempt = self.study, job.attempt
        if math.isinf(self.time_left) or not study.measured:
            return self.time_left > 0
        seconds = self.costs.job_s(study, attempt, launch=job.host is not None)
        # Until an alternative is measured, there is nothing to confirm.
        if attempt.purpose == "trial" and not attempt.baseline and has_answer(study) and self.rounds:
            seconds += self.reserve_s + self._trials_s(after)
        return seconds < self.time_left

    def search(self, engine: LaunchRecord | None = None, taken: frozenset[str] = frozenset()) -> Search:
        """With every listed load of a small space, if the limits can pay for that."""
        kind, space = (CapacitySearch, CapacitySpace) if self.study.seeks_capacity else (Search, SearchSpace)
        search = kind(space(self.study, self.site, taken), self.models, self.costs, engine)
        if not search.space.is_small or math.isinf(min(self.time_left, self.trials_left)):
            return search
        trials = search.grid_left()
        fits = len(trials) <= self.trials_left and self._trials_s(trials) + self._rough_reserve_s < self.time_left
        return replace(search, whole_grid=fits)

    @property
    def is_done(self) -> bool:
        """Whether the search wants no more trials, whatever the limits allow."""
        return not self.site.confirm_only and not self.search().next()

    @property
    def is_ranked(self) -> bool:
        """Whether the belief chooses the trials. A small space is simply covered."""
        space = self.search().space
        return not self.site.confirm_only and (space.study.searches_concurrency or not space.is_small)

    @property
    def trials_ahead(self) -> list[Attempt]:
        return self._ahead[0]

    @property
    def predicted(self) -> tuple[Attempt, float] | None:
        """The likely finalist, with its factor over the baseline."""
        contest = self._ahead[1]
        is_change = contest.sides[-1].point != contest.sides[0].point
        return (contest.sides[-1], contest.promise) if is_change and contest.promise else None

    def remaining_s(self, rounds: int | None = None) -> float:
        """`rounds` takes the place of the number that the confirmation is likely to need."""
        trials = self._ahead[0]
        seconds = self._trials_s(trials)
        if self.rounds and (trials or next_finalist(self.study)):
            seconds += self.confirmation_s(rounds or self.rounds)
        return min(seconds, max(0, self.time_left))

    def enough_s(self) -> float:
        """A budget that would hold the whole search and its confirmation, with a quarter to spare."""
        unbounded = replace(self, study=replace(self.study, spec=replace(self.study.spec, budget_s=None)))
        whole_s = self.study.spent_s + unbounded._trials_s(unbounded._ahead[0]) + unbounded.reserve_s
        return max(1.25 * whole_s, unbounded.reserve_s / _CONFIRMATION_SHARE)

    @cached_property
    def _ahead(self) -> tuple[list[Attempt], Contest]:
        """The trials to expect, and the confirmation after them."""
        study = self.study
        if self.site.confirm_only:
            return [], self._contest(searching=False)
        search = self.search(next((each for each in study.launches if not each.ended), None))
        trials, finalist = search.foresee()
        trials = trials[: int(max(0, min(len(trials), self.trials_left)))]
        if not finalist:
            return trials, self._contest(searching=bool(trials))
        return trials, foreseen_contest(study, *finalist)

    def _contest(self, searching: bool) -> Contest:
        study, finalist = self.study, next_finalist(self.study)
        best = None if study.confirmations else best_of(study, contenders(study))
        if best and not best.baseline and is_worth_rounds(study, best):
            # It becomes the finalist once the baseline has been measured at its load.
            finalist = best
        if finalist and not (searching and finalist.baseline):
            return contest_for(self.study, finalist)
        return open_contest(self.study, self.costs)

    @cached_property
    def _rough_reserve_s(self) -> float:
        """With no look at the trials to come, since it decides which those are."""
        study, contest = self.study, self._contest(searching=True)
        rounds = contest.rounds_within(study, self.costs, _CONFIRMATION_SHARE * (study.spec.budget_s or math.inf))
        return contest.seconds(study, self.costs, contest.likely_rounds(study, rounds)) if rounds else 0

    def _trials_s(self, trials: Sequence[Attempt]) -> float:
        """With the launches that they share, on all workers at once."""
        study, shared = self.study, LIVE_FLAGS if is_live(self.study, self.site) else ()
        engines = [launch for launch in study.launches if not launch.ended]
        unserved = (each.command for each in trials if not any(engine.serves(each.command) for engine in engines))
        launches = {command.without(*shared).key: command for command in unserved}
        launches_s = sum(self.costs.launch_s(study, command) for command in launches.values())
        passes_s = sum(self.costs.job_s(study, trial, launch=False) for trial in trials)
        return (launches_s + passes_s) / max(1, min(self.site.workers, len({each.command.key for each in trials})))
