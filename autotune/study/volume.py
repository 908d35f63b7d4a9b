"""How good a front is, as one number: the area that it dominates, with latency on a log scale."""

import math
from collections.abc import Iterable

from autotune.study.front import Field
from autotune.study.rule import throughput

Point = tuple[float, float]
"""Throughput and latency."""

_PATIENCE = 12
_ENOUGH = 1.02


def hypervolume(points: Iterable[Point], worst_latency: float) -> float:
    area = fastest = 0.0
    for speed, latency in sorted(points, key=lambda point: point[1]):
        if speed > fastest and latency < worst_latency:
            area += (speed - fastest) * math.log(worst_latency / max(latency, 1e-9))
            fastest = speed
    return area


def has_converged(field: Field, loads: int) -> bool:
    """Whether the last dozen trials, or four launches' worth, have added next to nothing to the front."""
    tried = [trial for trial in field.trials if trial.outcome.state in ("complete", "stopped") and not trial.baseline]
    patience = max(_PATIENCE, 4 * loads)
    if len(tried) < 1.5 * patience:
        return False
    points = {trial.number: (throughput(trial.outcome), field.latency(trial)) for trial in field.feasible()}
    earlier = [point for number, point in points.items() if number < tried[-patience].number]
    if not earlier:
        return False
    worst = 2 * max(field.latency(trial) for trial in field.front())
    return hypervolume(points.values(), worst) < _ENOUGH * hypervolume(earlier, worst)
