"""Which point is worth its engine time: the one with the most expected improvement for each second."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.engine.rules import lossy_changes
from autotune.estimates.batch import family
from autotune.estimates.costs import Costs
from autotune.planner.launches import can_reuse
from autotune.planner.search.belief import Belief
from autotune.planner.search.space import SearchSpace
from autotune.planner.site import is_live
from autotune.replay.throughput import Floats

MARGIN = 0.02
"""A point must beat the leader by this share, and by as much again for each further change to the command."""
# A trial is worth making if what it is expected to gain pays its time back within this much use of the server.
_PAYBACK_S = 6 * 3600
# However cheap it is. Any less is the noise of one trial.
_LEAST = 0.006
# While no trial meets the limits, coming closer to them counts this much beside the chance of meeting them.
_CLOSER = 0.25
# And each change to the command costs a tenth of that.
_PLAINER = 0.9
# Of points that are not worth their time, so many are costed.
_MOST_TIMED = 32


@dataclass(frozen=True)
class Prospect:
    trial: Attempt
    lead: float
    """Its likely factor over the incumbent. 1 if it is unlikely to meet the limits."""
    is_worth_it: bool


@dataclass(frozen=True)
class Acquisition:
    space: SearchSpace
    belief: Belief
    costs: Costs
    engine: LaunchRecord | None

    def ranked(
        self, candidates: Sequence[Attempt], incumbent: Attempt | None, is_feasible: bool = True
    ) -> Iterator[Prospect]:
        """The best candidate first. Each later one is the best if those before it turn out as they are believed to."""
        if not candidates:
            return
        study, points = self.space.study, [*candidates, incumbent or candidates[0]]
        posterior, margin = self.belief.posterior(points), MARGIN * self.belief.sensitivity
        mean, covariance, chance = posterior.mean, posterior.covariance, posterior.chance
        changes = np.array([len(study.changes(each.command)) for each in points])
        is_open, best = np.arange(len(points)) < len(candidates), len(candidates) if incumbent else None
        launched: set[str] = set()
        seconds = self._timer(points, launched)
        while is_open.any():
            if best is None:
                value, bars = np.exp(mean - mean.max()) * (chance + _LEAST), np.full(len(points), -math.inf)
            else:
                bars = mean[best] + margin * (1 + (changes - changes[best]).clip(0))
                variance = np.diag(covariance) + covariance[best, best] - 2 * covariance[best]
                value = expected_improvement(mean - bars, np.sqrt(variance.clip(1e-12))) / self.belief.sensitivity
                value = value * chance if is_feasible else (chance + _CLOSER * value) * _PLAINER**changes
            at, is_worth_it = self._choice(points, np.where(is_open, value, -1), seconds)
            is_likely = chance[at] > 0.5
            yield Prospect(points[at], math.exp(min(mean[at] - mean[-1], 5)) if is_likely else 1, is_worth_it)
            if best is None or (is_likely and (mean[at] > bars[at] or not is_feasible)):
                best, is_feasible = at, is_feasible or is_likely
            shared = covariance[at]
            covariance = covariance - np.outer(shared, shared) / (shared[at] + posterior.noise**2)
            is_open[at] = False
            launched.add(self._launch_of(points[at]))

    def outlook(self, candidates: Sequence[Attempt], incumbent: Attempt) -> float:
        """The most that any of them could gain, as a factor, with two standard deviations."""
        posterior = self.belief.posterior([*candidates, incumbent])
        mean, covariance = posterior.mean, posterior.covariance
        spread = np.sqrt((np.diag(covariance) + covariance[-1, -1] - 2 * covariance[-1]).clip(0))
        return math.exp((mean - mean[-1] + 2 * spread)[posterior.chance > 0.025].max(initial=0))

    def _choice(self, points: Sequence[Attempt], value: Floats, seconds: Callable[[int], float]) -> tuple[int, bool]:
        """Lossless points all come before the others, so that the best lossless command is known."""
        order = [int(at) for at in np.argsort(-value, kind="stable") if value[at] >= 0]
        # A launch costs about as much as ten cheap trials, so a smaller share of the top value cannot win.
        costed = [at for at in order if value[at] > max(_LEAST, value[order[0]] / 100)]
        worthwhile = [at for at in costed if value[at] * _PAYBACK_S > seconds(at)]
        baseline = self.space.study.spec.baseline
        lossless = [at for at in worthwhile if not lossy_changes(points[at].command, baseline)]
        if not (among := lossless or worthwhile):
            return max(order[:_MOST_TIMED], key=lambda at: (value[at] + MARGIN) / seconds(at)), False
        # The rate chooses the engine. On that engine, a point that is only quicker to measure is no better.
        engine = family(points[max(among, key=lambda at: value[at] / seconds(at))].command)
        on_it = (at for at in among if family(points[at].command) == engine)
        return max(on_it, key=lambda at: value[at] - seconds(at) / _PAYBACK_S), True

    def _timer(self, points: Sequence[Attempt], launched: set[str]) -> Callable[[int], float]:
        study = self.space.study

        @cache
        def parts(at: int) -> tuple[float, float, str]:
            trial = points[at]
            launch_s = 0 if can_reuse(study, self.engine, trial) else self.costs.launch_s(study, trial.command)
            return self.costs.job_s(study, trial, launch=False), launch_s, self._launch_of(trial)

        return lambda at: parts(at)[0] + parts(at)[1] * (parts(at)[2] not in launched)

    def _launch_of(self, trial: Attempt) -> str:
        return family(trial.command) if is_live(self.space.study, self.space.site) else trial.command.key


def expected_improvement(lead: Floats, spread: Floats) -> Floats:
    z = lead / spread
    return np.asarray(lead * ndtr(z) + spread * np.exp(-(z**2) / 2) / math.sqrt(math.tau)).clip(0)
