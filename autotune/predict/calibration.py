"""Fits the cost of a step so that simulations reproduce what was measured."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from autotune.predict.cost import StepCost
from autotune.predict.forecast import Floats
from autotune.predict.job import Job, Limits
from autotune.predict.prior import WIDTHS, cost_at, offsets_of
from autotune.predict.simulation import simulate

# How far a figure may be from a good model's, as a share. The first token hangs on which step a request
# happens to catch, and a tail on a few requests.
_TOLERANCE = 0.02
_TOLERANCES = {"ttft": 0.08, "itl": 0.03}
_TAILS = ("p90", "p95", "p99")

# Figures jump a little whenever a request moves to another step, so slopes are taken over a wide interval.
_PROBE = 0.1


@dataclass(frozen=True)
class Observation:
    job: Job
    limits: Limits
    figures: Mapping[str, float]
    """Measured values, named as in `Forecast.figure`. Any that is not a positive number is left out."""


@dataclass(frozen=True)
class Model:
    cost: StepCost
    residual: float
    """The median relative misfit of the fitted figures. With few of them, predictions are further off."""


class _Problem:
    """Least squares over the offsets from the prior: the figures' misfits, then the offsets themselves."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self.observations = observations
        self.names = [
            [name for name, value in each.figures.items() if 0 < value < math.inf] for each in observations
        ]
        self.tolerances = np.array([_tolerance(name) for names in self.names for name in names])
        self._misfits: dict[bytes, Floats] = {}

    def misfits(self, offsets: Floats) -> Floats:
        """The logarithm of simulated over measured. NaN for a figure that the simulation does not have."""
        if (key := offsets.tobytes()) not in self._misfits:
            cost = cost_at(offsets)
            ratios: list[float] = []
            for each, names in zip(self.observations, self.names, strict=True):
                forecast = simulate(each.job, each.limits, cost)
                ratios += ((forecast.figure(name) or math.nan) / each.figures[name] for name in names)
            self._misfits[key] = np.log(ratios)
        return self._misfits[key]

    def residuals(self, offsets: Floats) -> Floats:
        errors = np.nan_to_num(self.misfits(offsets)) / self.tolerances
        # Squared, this grows like the error's size and not its square, so one bad trial cannot take over.
        softened = errors * np.sqrt(2 / (1 + np.hypot(1, errors)))
        return np.concatenate([softened, offsets / WIDTHS])

    def jacobian(self, offsets: Floats) -> Floats:
        here = self.misfits(offsets)
        probes = offsets + _PROBE * np.eye(len(offsets))
        slopes = np.nan_to_num(np.column_stack([self.misfits(probe) - here for probe in probes])) / _PROBE
        root = np.hypot(1, np.nan_to_num(here) / self.tolerances)
        softening = np.sqrt((1 + root) / 2) / root
        return np.vstack([slopes * (softening / self.tolerances)[:, None], np.diag(1 / WIDTHS)])

    def solve(self, start: Floats) -> Floats:
        # Solving for the move keeps the first one within a factor of e, wherever the start lies.
        result = least_squares(
            lambda move: self.residuals(start + move),
            np.zeros_like(start),
            lambda move: self.jacobian(start + move),
            ftol=0.01,
            xtol=0.003,
            max_nfev=30,
        )
        offsets: Floats = start + result.x
        return offsets


def fit(observations: Sequence[Observation], start: Model | None = None) -> Model:
    """The likeliest cost, given the observations and the prior. `start` only shortens the search."""
    problem = _Problem(observations)
    if not len(problem.tolerances):
        raise ValueError("A fit needs at least one measured figure.")
    offsets = problem.solve(offsets_of(start.cost) if start else np.zeros_like(WIDTHS))
    return Model(cost_at(offsets), float(np.nanmedian(np.abs(np.expm1(problem.misfits(offsets))))))


def _tolerance(name: str) -> float:
    measure, _, statistic = name.partition(".")
    return _TOLERANCES.get(measure, _TOLERANCE) * (2 if statistic in _TAILS else 1)
