"""What each goal asks for: which trial is the best, and by how much one leads another."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import stdev
from typing import ClassVar, NamedTuple

from autotune.core.gain import ratio
from autotune.core.measurement import Measurement
from autotune.core.objective import NEAR_BEST, Axis, Metric
from autotune.core.outcome import Result
from autotune.core.study import Study

Trials = Sequence[Measurement]

SLIGHT_LEAD, CLEAR_LEAD = 1.05, 1.25
"""One trial that leads another by less has shown nothing, and one that leads by more has shown enough."""
# Points this close on both axes are a tie, far inside the noise of one measurement.
_TIE = 0.01
# Two single trials that are this close in throughput may well be equal in it.
_ABOUT_EQUAL = 1.15


class Weights(NamedTuple):
    """Of the logarithms that make up the search's objective."""

    throughput: float
    latency: float
    strain: float = 0
    """The largest share of a limit that is taken."""


# A backlog that no limit sees still shows in the latency.
WITHIN_LIMITS = Weights(1, 0.5, 1)


@dataclass(frozen=True)
class Goal(ABC):
    study: Study

    words: ClassVar[str]
    """With a place for the latency's name."""
    metric: ClassVar[Metric] = "throughput"
    """What its trials are chiefly compared in."""

    @property
    @abstractmethod
    def weights(self) -> Weights: ...

    @abstractmethod
    def choose(self, among: Trials) -> Measurement | None: ...

    @abstractmethod
    def lead(self, ours: Measurement, theirs: Measurement) -> tuple[Metric, float]:
        """The metric in which one trial would claim to beat another, and its factor in that."""

    @property
    def least_lead(self) -> float:
        """A change that adds less is dropped."""
        return SLIGHT_LEAD

    def eligible(self, trials: Trials) -> list[Measurement]:
        """Those at a load that can be recommended."""
        return [trial for trial in trials if self.study.fixed_load in (None, trial.load)]

    def telling(self, trials: Trials) -> list[Measurement]:
        """Those at a load that can tell settings apart."""
        return self.eligible(trials)

    def to_unseat(self, rounds: Sequence[Result], metric: Metric) -> float:
        """The lead that a trial needs over a confirmed winner: more than two of the winner's rounds differ by."""
        logs = [math.log(each.throughput if metric == "throughput" else self.study.latency(each)) for each in rounds]
        return max(SLIGHT_LEAD, math.exp(math.sqrt(2) * stdev(logs)) if len(logs) > 1 else 1)

    def keeps_throughput(self, ours: Measurement, theirs: Measurement) -> bool:
        """As far as the goal minds."""
        return True

    def axis(self, trial: Measurement) -> Axis:
        """The latency in which a gain over this trial is claimed."""
        return self.study.spec.objective.latency

    def _ratio(self, ours: Measurement, theirs: Measurement, metric: Metric) -> float:
        return ratio(ours.result, theirs.result, metric, self.study.spec.objective.latency)


class _OnTheFront(Goal):
    """It picks a point of the front of throughput against latency."""

    @abstractmethod
    def _pick(self, points: Trials) -> Measurement: ...

    def choose(self, among: Trials) -> Measurement | None:
        """A latency that grows with a backlog loses to any that does not."""
        trials = self.eligible(among)
        return self.best(_steady(trials) or trials) if trials else None

    def best(self, trials: Trials) -> Measurement:
        study = self.study
        best = self._pick(pareto(study, trials))
        ties = [
            trial
            for trial in trials
            if trial.result.throughput >= (1 - _TIE) * best.result.throughput
            and study.latency(trial.result) <= (1 + _TIE) * study.latency(best.result)
        ]

        def preference(trial: Measurement) -> tuple[int, int, bool]:
            # In whole GiB, since other programs move the available memory by less all the time.
            spare_gib = (trial.result.lowest_memory or 0) >> 30
            return 0 if trial.baseline else len(study.changes(trial.command)), -spare_gib, trial is not best

        return min(ties, key=preference)


class Throughput(_OnTheFront):
    words = "throughput, then the lowest {} within 3% of the best"

    @property
    def weights(self) -> Weights:
        """Half the latency is worth about 2% of the throughput, but all that keep up with arrivals have the same."""
        return Weights(1, 1 if self.study.traffic.has_arrivals else 0.03)

    def choose(self, among: Trials) -> Measurement | None:
        return self.best(trials) if (trials := self.eligible(among)) else None

    def _pick(self, points: Trials) -> Measurement:
        enough = (1 - NEAR_BEST) * points[-1].result.throughput
        return next(trial for trial in points if trial.result.throughput >= enough)

    def lead(self, ours: Measurement, theirs: Measurement) -> tuple[Metric, float]:
        faster, quicker = self._ratio(ours, theirs, "throughput"), self._ratio(ours, theirs, "latency")
        equal = 1 / _ABOUT_EQUAL < faster < _ABOUT_EQUAL
        by_latency = equal and quicker > SLIGHT_LEAD and math.log(quicker) > 2 * abs(math.log(faster))
        return ("latency", quicker) if by_latency else ("throughput", faster)

    def keeps_throughput(self, ours: Measurement, theirs: Measurement) -> bool:
        return self._ratio(ours, theirs, "throughput") > 1 - NEAR_BEST


class Latency(_OnTheFront):
    words, metric = "the lowest {}", "latency"

    @property
    def weights(self) -> Weights:
        return Weights(0, 1)

    def _pick(self, points: Trials) -> Measurement:
        return points[0]

    def lead(self, ours: Measurement, theirs: Measurement) -> tuple[Metric, float]:
        return "latency", self._ratio(ours, theirs, "latency")


class Knee(_OnTheFront):
    words = "the best balance (the knee) of throughput against {}"

    @property
    def weights(self) -> Weights:
        return Weights(1, 1)

    def _pick(self, points: Trials) -> Measurement:
        """Past the knee, a percent more throughput costs more than a percent of latency."""
        return max(points, key=lambda trial: trial.result.throughput / self.study.latency(trial.result))

    def lead(self, ours: Measurement, theirs: Measurement) -> tuple[Metric, float]:
        faster, quicker = self._ratio(ours, theirs, "throughput"), self._ratio(ours, theirs, "latency")
        return ("latency", quicker) if quicker > faster else ("throughput", faster)


class Capacity(Goal):
    words = "the most traffic within the limits"

    @property
    def weights(self) -> Weights:
        return WITHIN_LIMITS

    @property
    def least_lead(self) -> float:
        """Near the highest load, the room that a trial leaves within the limits is noisy."""
        return CLEAR_LEAD

    def telling(self, trials: Trials) -> list[Measurement]:
        return list(trials)

    def to_unseat(self, rounds: Sequence[Result], metric: Metric) -> float:
        return SLIGHT_LEAD

    def choose(self, among: Trials) -> Measurement | None:
        trials = self.eligible(among)
        return min(self._contenders(trials) or trials, key=self._strain, default=None)

    def lead(self, ours: Measurement, theirs: Measurement) -> tuple[Metric, float]:
        """At one load, by the room that each leaves within the limits, or by the queue that only one of them has."""
        if ours.load != theirs.load:
            return "latency", ours.load / theirs.load
        if theirs.result.metrics.kept_up is False and ours.result.metrics.kept_up is not False:
            return "latency", max(1, ratio(ours.result, theirs.result, "latency", self.axis(theirs)))
        return "latency", self._strain(theirs) / self._strain(ours)

    def axis(self, trial: Measurement) -> Axis:
        """What keeps the trial from a higher load. A backlog shows in the wait for a first token."""
        only_backlog = trial.result.metrics.kept_up is False and self._strain(trial) <= 1
        return Axis("ttft") if only_backlog else trial.result.tightest(self.study.spec.objective)

    def _contenders(self, trials: Trials) -> Trials:
        return _steady(trials)

    def _strain(self, trial: Measurement) -> float:
        return trial.result.strain(self.study.spec.objective)


class ClosedLoopCapacity(Capacity):
    """More requests in flight are no more capacity where they only queue, so throughput comes first."""

    @property
    def least_lead(self) -> float:
        return SLIGHT_LEAD

    def eligible(self, trials: Trials) -> list[Measurement]:
        study = self.study
        at_top = (trial.result.throughput for trial in study.feasible if trial.load == study.fixed_load)
        enough = SLIGHT_LEAD * max(at_top, default=math.inf)
        return [
            trial
            for trial in trials
            if study.fixed_load in (None, trial.load) or (study.is_feasible(trial) and trial.result.throughput > enough)
        ]

    def lead(self, ours: Measurement, theirs: Measurement) -> tuple[Metric, float]:
        faster = self._ratio(ours, theirs, "throughput")
        return super().lead(ours, theirs) if 1 / SLIGHT_LEAD <= faster <= SLIGHT_LEAD else ("latency", faster)

    def _contenders(self, trials: Trials) -> Trials:
        most = max((trial.result.throughput for trial in trials), default=0)
        return [trial for trial in trials if SLIGHT_LEAD * trial.result.throughput >= most]


def goal_of(study: Study) -> Goal:
    capacity = ClosedLoopCapacity if study.traffic.is_closed_loop else Capacity
    goals: dict[str, type[Goal]] = {"throughput": Throughput, "latency": Latency, "knee": Knee, "capacity": capacity}
    return goals[study.spec.objective.goal](study)


def pareto(study: Study, trials: Trials) -> list[Measurement]:
    """From the lowest latency to the highest throughput."""
    points: list[Measurement] = []
    for trial in sorted(trials, key=lambda trial: (study.latency(trial.result), -trial.result.throughput)):
        if not points or trial.result.throughput > points[-1].result.throughput:
            points.append(trial)
    return points


def _steady(trials: Trials) -> Trials:
    return [trial for trial in trials if trial.result.metrics.kept_up is not False]
