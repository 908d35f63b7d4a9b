"""Which command and load do the rest of the job soonest, by the search's belief, with the cost of getting there."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from autotune.core.measurement import Attempt, Measurement
from autotune.core.study import Study
from autotune.estimates.costs import Costs
from autotune.estimates.model import EngineModel, Models
from autotune.planner.search.acquisition import MARGIN, expected_improvement
from autotune.planner.search.belief import Belief
from autotune.planner.search.candidates import at_loads, candidates
from autotune.planner.search.loads import steps_to
from autotune.planner.search.space import SearchSpace
from autotune.planner.site import Site
from autotune.verdict.answers import is_unchecked
from autotune.verdict.front import why_off_front

# With less than this left, even thinking costs more than it saves.
_WORTH_TUNING_S = 60
# A launch is considered only if it takes no more than this share of what remains.
_LAUNCH_SHARE = 0.25
# The model knows no cliffs, and the load rose too quickly to show one. Each halving of it may hide this much.
_CLIFF = 0.1
# The quality gate takes about as long as an answer of this many tokens.
_GATE_TOKENS = 300
# A smaller share of what remains is lost in the errors of these estimates.
_LEAST_SAVING = 0.002


@dataclass(frozen=True)
class Move:
    to: Attempt
    lead: float
    """Its likely throughput, as a factor."""
    cost_s: float
    """Of draining the engine, launching and passing the gate."""


class _OfThePace(Models):
    """A job makes no probes. Its pace was fitted to the engine's own counters instead."""

    def of(self, study: Study) -> EngineModel:
        return EngineModel(study, ())

    def is_timed(self, study: Study) -> bool:
        return all(trial.result.engine for trial in study.measured)


@dataclass(frozen=True)
class Controller:
    """For one state of a job."""

    study: Study
    site: Site
    current: Measurement
    """The trial of what runs now."""
    left_s: float
    """At that trial's speed."""
    is_allowed: Callable[[Attempt], bool]

    def move(self) -> Move | None:
        if self.left_s < _WORTH_TUNING_S or not (points := self._points()):
            return None
        posterior = Belief(self._space, _OfThePace()).posterior([*points, self.current])
        mean, covariance = posterior.mean, posterior.covariance
        variances = np.diag(covariance) + covariance[-1, -1] - 2 * covariance[-1]
        moves = [
            (Move(point, math.exp(min(mean[at] - mean[-1], 5)), self._cost_s(point)), variances[at], chance)
            for at, (point, chance) in enumerate(zip(points, posterior.chance, strict=False))
        ]
        savings = [self._saving_s(*each) for each in moves]
        best = int(np.argmax(savings))
        return moves[best][0] if savings[best] > _LEAST_SAVING * self.left_s else None

    def _saving_s(self, move: Move, variance: float, chance_to_run: float) -> float:
        lead = math.log(move.lead)
        if isinstance(move.to, Measurement):
            return (1 - math.exp(MARGIN / 2 - lead)) * (self.left_s - move.cost_s) - move.cost_s
        spread = math.sqrt(max(variance, 1e-12) + (_CLIFF * self._halvings_unseen(move.to)) ** 2)
        margin = MARGIN * max(0.5, len(move.to.command.changes_from(self.current.command)))
        gain = chance_to_run * float(expected_improvement(np.array(lead - margin), np.array(spread)))
        trial_s = self.current.result.metrics.duration_s / min(1, move.lead)
        way_back_s = move.cost_s * (1 - chance_to_run * ndtr(lead / spread))
        rest_s = self.left_s - move.cost_s - trial_s
        return float((1 - math.exp(-gain)) * rest_s - move.cost_s - way_back_s - trial_s * max(0, 1 - move.lead))

    def _points(self) -> list[Attempt]:
        study, current, space = self.study, self.current, self._space
        known = [each for each in study.feasible if not why_off_front(study, each) and not is_unchecked(study, each)]
        use = current.result.engine
        is_full = bool(use and use.peak_running < current.load)
        loads = [load for load in space.loads if load < current.load or not is_full]
        launches: Sequence[Attempt] = []
        if not (study.spec.url) and self._launch_s() < _LAUNCH_SHARE * self.left_s:
            launches = [each for each in candidates(space) if each.command.key != current.command.key]
        untried = (*at_loads(space, study.changes(current.command), loads), *launches)
        points = (*known, *filter(self._can_be_checked, untried))
        return [each for each in points if each.point != current.point and self.is_allowed(each)]

    def _can_be_checked(self, point: Attempt) -> bool:
        """The gate needs the baseline's answers, and meets the engine at its whole load at once."""
        study, work = self.study, self.study.work
        assert work
        can_compare = work.has_reference or not (work.no_reference or study.gated_changes(self.current.command))
        return not is_unchecked(study, point) or (can_compare and len(steps_to(self._space, point)) == 1)

    def _cost_s(self, point: Attempt) -> float:
        """What is cut off, or finished in an emptying batch, is about half of the work in flight."""
        study, metrics = self.study, self.current.result.metrics
        assert study.work
        gates = is_unchecked(study, point) * (1 if study.work.has_reference else 2)
        launch_s = self._launch_s(point) * (point.command.key != self.current.command.key)
        tokens = study.work.means.answer / 2 + gates * _GATE_TOKENS if launch_s or gates else 0
        return launch_s + tokens * (metrics.tpot.mean or 0)

    def _halvings_unseen(self, point: Attempt) -> float:
        own = (each for each in self.study.measured if each.command.key == point.command.key)
        batches = [each.result.engine.peak_running if each.result.engine else each.load for each in own]
        return max(0, math.log2(max(1, min(batches)) / point.load)) if batches else 0

    def _launch_s(self, point: Attempt | None = None) -> float:
        return Costs(self.site.accountant.shape).launch_s(self.study, point.command if point else None)

    @cached_property
    def _space(self) -> SearchSpace:
        return SearchSpace(self.study, self.site)
