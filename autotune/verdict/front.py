"""The front of throughput against latency, and the choice of one point."""

import math
from collections.abc import Sequence

from autotune.core.gain import ratio
from autotune.core.measurement import Measurement
from autotune.core.objective import NEAR_BEST, Axis, Goal, Metric
from autotune.core.study import Study

Trials = Sequence[Measurement]

# Points this close on both axes are a tie, far inside the noise of one measurement.
_TIE = 0.01
# Two single trials that are this close in throughput may well be equal in it.
_ABOUT_EQUAL = 1.15
_LOWER_LATENCY = 1.05


def front(study: Study, among: Trials | None = None) -> list[Measurement]:
    """From the lowest latency to the highest throughput."""
    points: list[Measurement] = []
    trials = study.feasible if among is None else among
    for trial in sorted(trials, key=lambda trial: (study.latency(trial.result), -trial.result.throughput)):
        if not points or trial.result.throughput > points[-1].result.throughput:
            points.append(trial)
    return points


def eligible(study: Study, trials: Trials) -> list[Measurement]:
    """Those at a load that can be recommended."""
    fixed = study.fixed_load
    return [trial for trial in trials if fixed in (None, trial.load)]


def choose(study: Study, among: Trials) -> Measurement | None:
    """The best for the study's goal. A latency that grows with a backlog loses to any that does not."""
    trials = eligible(study, among)
    steady = [trial for trial in trials if trial.result.metrics.kept_up is not False]
    goal = study.spec.objective.goal
    if goal == "capacity":
        return min(steady or trials, key=lambda trial: trial.result.strain(study.spec.objective), default=None)
    return best_for(study, goal, trials if goal == "throughput" else steady or trials) if trials else None


def best_for(study: Study, goal: Goal, trials: Trials) -> Measurement:
    points = front(study, trials)
    if goal == "throughput":
        enough = (1 - NEAR_BEST) * points[-1].result.throughput
        best = next(trial for trial in points if trial.result.throughput >= enough)
    elif goal == "latency":
        best = points[0]
    else:
        # Past the knee, a percent more throughput costs more than a percent of latency.
        best = max(points, key=lambda trial: trial.result.throughput / study.latency(trial.result))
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


def nearest_miss(study: Study, among: Trials | None = None) -> Measurement | None:
    trials = eligible(study, study.measured if among is None else among)
    return min(trials, key=lambda trial: trial.result.excess(study.spec.objective), default=None)


def lead(study: Study, ours: Measurement, theirs: Measurement) -> tuple[Metric, float]:
    """The metric in which one trial would claim to beat another, and its factor in that."""
    objective = study.spec.objective
    if study.seeks_capacity:
        return "latency", _capacity_lead(study, ours, theirs)
    faster = ratio(ours.result, theirs.result, "throughput", objective.latency)
    quicker = ratio(ours.result, theirs.result, "latency", objective.latency)
    if objective.goal == "throughput":
        equal = 1 / _ABOUT_EQUAL < faster < _ABOUT_EQUAL
        by_latency = equal and quicker > _LOWER_LATENCY and math.log(quicker) > 2 * abs(math.log(faster))
    else:
        by_latency = objective.goal == "latency" or quicker > faster
    return ("latency", quicker) if by_latency else ("throughput", faster)


def _capacity_lead(study: Study, ours: Measurement, theirs: Measurement) -> float:
    """At one load, by the room that each leaves within the limits, or by the queue that only one of them has."""
    if ours.load != theirs.load:
        return ours.load / theirs.load
    if theirs.result.metrics.kept_up is False and ours.result.metrics.kept_up is not False:
        return max(1, ratio(ours.result, theirs.result, "latency", binding_axis(study, theirs)))
    return theirs.result.strain(study.spec.objective) / ours.result.strain(study.spec.objective)


def binding_axis(study: Study, trial: Measurement) -> Axis:
    """What keeps the trial from a higher load. A backlog shows in the wait for a first token."""
    result, objective = trial.result, study.spec.objective
    only_backlog = result.metrics.kept_up is False and result.strain(objective) <= 1
    return Axis("ttft") if only_backlog else result.tightest(objective)
