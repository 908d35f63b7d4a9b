"""The front of throughput against latency, and the choice of one point."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.store.records import Trial
from autotune.study.options import Goal
from autotune.study.rule import Rule, throughput

# A batch job gives up this much throughput for the lowest latency.
_NEAR_BEST = 0.03
# Points this close on both axes are a tie, far inside the noise of one measurement.
_TIE = 0.01


@dataclass(frozen=True)
class Field:
    """The trials, as a rule sees them."""

    trials: tuple[Trial, ...]
    rule: Rule
    floor: int = 0
    fixed_load: float | None = None
    without_live: bool = False

    def latency(self, trial: Trial) -> float:
        return self.rule.latency.of(trial.outcome)

    def is_measured(self, trial: Trial) -> bool:
        """Whether it is complete, is trusted, and did not go below a floor that has been raised since."""
        if trial.live and self.without_live:
            return False
        return trial.outcome.state == "complete" and (trial.outcome.lowest_memory or self.floor) >= self.floor

    def measured(self) -> list[Trial]:
        return [trial for trial in self.trials if self.is_measured(trial)]

    def feasible(self) -> list[Trial]:
        return [trial for trial in self.measured() if self.rule.excess(trial.outcome) <= 0]

    def front(self, among: Sequence[Trial] | None = None) -> list[Trial]:
        """From the lowest latency to the highest throughput."""
        trials = self.feasible() if among is None else among
        front: list[Trial] = []
        for trial in sorted(trials, key=lambda trial: (self.latency(trial), -throughput(trial.outcome))):
            if not front or throughput(trial.outcome) > throughput(front[-1].outcome):
                front.append(trial)
        return front

    def eligible(self, trials: Sequence[Trial]) -> list[Trial]:
        return [trial for trial in trials if self.fixed_load in (None, trial.load)]

    def choose(self, among: Sequence[Trial], goal: Goal | None = None) -> Trial | None:
        if not (trials := self.eligible(among)):
            return None
        front, goal = self.front(trials), goal or self.rule.goal
        if goal == "throughput":
            enough = (1 - _NEAR_BEST) * throughput(front[-1].outcome)
            best = next(trial for trial in front if throughput(trial.outcome) >= enough)
        else:
            best = front[0] if goal == "latency" else self._knee(front)
        ties = [
            trial
            for trial in trials
            if throughput(trial.outcome) >= (1 - _TIE) * throughput(best.outcome)
            and self.latency(trial) <= (1 + _TIE) * self.latency(best)
        ]
        return min(ties, key=lambda trial: (self._changed_flags(trial), -_headroom(trial), trial is not best))

    def nearest_miss(self, among: Sequence[Trial] | None = None) -> Trial | None:
        trials = self.eligible(self.measured() if among is None else among)
        return min(trials, key=lambda trial: self.rule.excess(trial.outcome), default=None)

    def _knee(self, front: Sequence[Trial]) -> Trial:
        """Past the knee, a percent more throughput costs more than a percent of latency."""
        return max(front, key=lambda trial: throughput(trial.outcome) / max(self.latency(trial), 1e-9))

    def _changed_flags(self, trial: Trial) -> float:
        if trial.baseline:
            return 0
        baseline = next((each for each in reversed(self.trials) if each.baseline), None)
        return len(trial.command.changes_from(baseline.command)) if baseline else math.inf


def _headroom(trial: Trial) -> int:
    """In whole GiB, since other programs move the available memory by less all the time."""
    return (trial.outcome.lowest_memory or 0) >> 30
