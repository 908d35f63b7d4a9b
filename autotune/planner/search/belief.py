"""What is believed of points that have not been measured.

The engine model is the mean. Each change that needs a launch adds an effect with a prior, and a Gaussian process takes
up what is left. Where the model is poor that process gets wider, so the search explores more and never turns random.
All figures are logarithms.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from autotune.core.measurement import Attempt, Measurement
from autotune.core.objective import Axis
from autotune.estimates.batch import family
from autotune.estimates.model import EngineModel, Models, Place, place_of, predicted
from autotune.planner.search.dimensions import Effect, effects_of, prior_gain
from autotune.planner.search.space import SearchSpace
from autotune.replay.throughput import Floats
from autotune.simulator import Forecast
from autotune.verdict.goals import WITHIN_LIMITS, Weights, goal_of

# Standard deviations. What all points share, and what a set of changes may do that its priors did not foresee.
_OFFSET, _SURPRISE = 0.5, 0.25
# The noise of one trial's throughput, of its latency, and of figures from a pass that was stopped or fell behind.
_NOISE, _LATENCY_NOISE, _ROUGH = 0.02, 0.05, 0.4
# The model's misses differ from place to place by one of these. The first is usual for one that probes have fitted.
_WIDTHS, _NOISE_FACTORS = (0.04, 0.08, 0.16, 0.32, 0.64), (1, 2.5)
# One trial in this many is slowed by an accident that nothing shows.
_ACCIDENTS = 50
# Misses are alike within about this many doublings of the batch, and this much alike on another engine.
_REACH, _ACROSS_ENGINES = 3, 0.7
# The limits on tokens add misses of their own, which a cliff in the batch does not widen.
_OF_TOKENS = 0.015
# Under arrivals a quicker engine also has a smaller batch, so latency moves by more than the speed does.
_QUEUEING = 1.5


@dataclass(frozen=True)
class Posterior:
    """Of the objective, for some points."""

    mean: Floats
    covariance: Floats
    noise: float
    """Of one more trial."""
    chance: Floats
    """That a trial of each runs, and meets every limit."""


@dataclass(frozen=True)
class _Point:
    batch: Floats
    tokens: Floats
    """Its positions, in doublings."""
    engine: str
    effects: frozenset[Effect]
    modelled: Floats
    """The objective, and then each limit's figure as a share of that limit."""


class Belief:
    """For one state of a study."""

    def __init__(self, space: SearchSpace, models: Models) -> None:
        self._space, self._study, self._models = space, space.study, models
        self._points: dict[tuple[str, float, int | None], _Point] = {}

    @cached_property
    def sensitivity(self) -> float:
        """How far the objective moves when the engine gets quicker."""
        throughput, latency, strain = self._weights
        return (latency + strain) * _QUEUEING if self._study.traffic.has_arrivals else throughput + latency + strain

    def posterior(self, trials: Sequence[Attempt]) -> Posterior:
        known, asked = [self._point(each) for each in self._evidence], [self._point(each) for each in trials]
        every, seen = [*known, *asked], len(known)
        shift, effects = self._effects(every, seen)
        near = _nearness([each.batch for each in every]) * _kinship(every)
        effects = effects + _OF_TOKENS**2 * _nearness([each.tokens for each in every])
        measured = np.array([self._measured(each) for each in self._evidence]).reshape(seen, len(asked[0].modelled))
        modelled = np.array([each.modelled for each in every])

        def of_column(at: int, sensitivity: float, noise: Floats) -> tuple[Floats, Floats, float]:
            mean = modelled[:, at] + sensitivity * shift
            given = _OFFSET**2 + sensitivity**2 * effects
            misses = np.nan_to_num(measured[:, at] - mean[:seen])
            width, factor, noise = self._likeliest(
                given[:seen, :seen], sensitivity**2 * near[:seen, :seen], noise, np.sign(sensitivity) * misses
            )
            kernel = given + (width * sensitivity) ** 2 * near
            gain = np.linalg.solve(kernel[:seen, :seen] + np.diag(noise**2), kernel[:seen, seen:]).T
            return mean[seen:] + gain @ misses, kernel[seen:, seen:] - gain @ kernel[:seen, seen:], factor

        noises = np.array([self._noises(each) for each in self._evidence]).reshape(seen, 2)
        mean, covariance, factor = of_column(0, self.sensitivity, self._objective_noise(noises[:, 0], noises[:, 1]))
        chance = np.array([self._space.chance_to_run(each.command) for each in trials], float)
        for at in range(1, modelled.shape[1]):
            over, spread, _ = of_column(at, -(_QUEUEING if self._study.traffic.has_arrivals else 1), noises[:, 1])
            chance *= np.nan_to_num(ndtr(-over / np.sqrt(np.diag(spread).clip(0) + _LATENCY_NOISE**2)), nan=1)
        noise = factor * float(self._objective_noise(np.array(_NOISE), np.array(_LATENCY_NOISE)))
        return Posterior(mean, covariance, noise, chance)

    @cached_property
    def _model(self) -> EngineModel:
        return self._models.of(self._study)

    @cached_property
    def _evidence(self) -> list[Measurement]:
        """A trial that was stopped tells something too, if enough of its requests had ended."""
        study = self._study
        stopped = (each for each in study.counted if each.state == "stopped" and each.observed)
        axis = study.spec.objective.latency
        return [*study.measured, *(each for each in stopped if each.observed and each.observed.figure(axis))]

    @cached_property
    def _weights(self) -> Weights:
        study = self._study
        return WITHIN_LIMITS if study.spec.objective.slos and not study.feasible else goal_of(study).weights

    def _figures(self, throughput: float, figure: Callable[[Axis], float | None]) -> Floats:
        objective = self._study.spec.objective
        latency = math.log(max(figure(objective.latency) or 0, 1e-9))
        shares = [math.log((figure(slo.axis) or 1e-9) / slo.seconds) for slo in objective.slos]
        value = np.dot(self._weights, (math.log(max(throughput, 1e-9)), -latency, -max(shares, default=0)))
        return np.array([value, *shares])

    def _measured(self, trial: Measurement) -> Floats:
        assert trial.observed
        return self._figures(trial.observed.throughput, trial.observed.figure)

    def _noises(self, trial: Measurement) -> tuple[float, float]:
        result = trial.observed
        assert result
        if trial.failure:
            return _ROUGH / 2, _ROUGH / 2
        error = result.window.error if result.window else 0
        return math.hypot(_NOISE, error), _ROUGH if result.metrics.kept_up is False else _LATENCY_NOISE

    def _objective_noise(self, of_throughput: Floats, of_latency: Floats) -> Floats:
        throughput, latency, strain = self._weights
        return np.asarray(np.hypot(throughput * of_throughput, (latency + strain) * of_latency))

    def _point(self, trial: Attempt) -> _Point:
        key = (*trial.point, trial.launch if isinstance(trial, Measurement) else None)
        if key not in self._points:
            place = place_of(self._study, trial)
            forecast = self._model.forecast(*place)
            modelled = self._figures(forecast.long_job_tokens_per_s, lambda axis: predicted(forecast, axis))
            effects = effects_of(self._study, trial.command)
            self._points[key] = _Point(*_positions(place, forecast), family(trial.command), effects, modelled)
        return self._points[key]

    def _effects(self, points: Sequence[_Point], seen: int) -> tuple[Floats, Floats]:
        """Their prior mean and covariance at these points, of which the first `seen` were measured."""
        space = self._space
        effects = sorted(frozenset().union(*(each.effects for each in points)), key=str)
        gains = np.log1p([prior_gain(self._study, space.table, space.leader, each) for each in effects])
        has = np.array([[each in point.effects for each in effects] for point in points], float)
        alike = np.array([[self._alike(first, second) for second in effects] for first in effects])
        spread = (has * gains / 2) @ alike.reshape(len(effects), len(effects)) @ (has * gains / 2).T
        # Changes that were measured together may have clashed, which says nothing of either alone.
        tried = {each.effects for each in points[:seen] if each.effects and not any(map(self._is_range, each.effects))}
        holds = np.array([[together <= point.effects for together in tried] for point in points], float)
        hoped = [0 if self._is_range(each) else gain / 4 for each, gain in zip(effects, gains, strict=True)]
        return has @ hoped, spread + _SURPRISE**2 * holds @ holds.T

    def _alike(self, first: Effect, second: Effect) -> float:
        if first.name != second.name or not self._is_range(first):
            return float(first == second)
        parameter = self._space.table[first.name]
        apart = (parameter.place(first.value) - parameter.place(second.value)) / (len(parameter.values) / 4)
        return math.exp(-(apart**2) / 2)

    def _is_range(self, effect: Effect) -> bool:
        return effect.name in self._space.table and self._space.table[effect.name].is_range

    def _likeliest(self, given: Floats, near: Floats, noise: Floats, misses: Floats) -> tuple[float, float, Floats]:
        """The width of the process, the factor on the noise, and each trial's noise.

        One may have met an accident, which makes its miss negative.
        """
        usual = _WIDTHS[0 if self._models.is_timed(self._study) else 2]
        # Among fewer than three, an accident cannot be told from a cliff.
        fewest, accidents = 3, np.full(len(misses), _ROUGH)
        if not self._study.feasible:
            # But one trial must not end a search that has found nothing, and an overload can be of any size.
            fewest, accidents = 2, np.maximum(_ROUGH, -misses)
        suspects = [None, *np.argsort(misses)[:2].tolist()] if len(misses) >= fewest else [None]

        def noise_of(factor: float, accident: int | None) -> Floats:
            return np.where(np.arange(len(noise)) == accident, accidents, factor * noise)

        def surprise(choice: tuple[float, float, int | None]) -> float:
            width, factor, accident = choice
            kernel = given + width**2 * near + np.diag(noise_of(factor, accident) ** 2)
            misfit = misses @ np.linalg.solve(kernel, misses) + np.linalg.slogdet(kernel)[1]
            rarity = 0 if accident is None else 2 * math.log(_ACCIDENTS / len(misses) + 1)
            return float(misfit + math.log(width / usual) ** 2 + 2 * math.log(factor) + rarity)

        width, factor, accident = min(itertools.product(_WIDTHS, _NOISE_FACTORS, suspects), key=surprise)
        return width, factor, noise_of(factor, accident)


def _nearness(positions: Sequence[Floats]) -> Floats:
    """This kernel allows cliffs, and carries a miss on beyond the last trial."""
    from scipy.spatial.distance import cdist

    return np.asarray(np.exp(-cdist(positions, positions) / _REACH))


def _kinship(points: Sequence[_Point]) -> Floats:
    engines = np.unique([each.engine for each in points], return_inverse=True)[1]
    return np.where(engines[:, None] == engines, 1, _ACROSS_ENGINES)


def _positions(place: Place, forecast: Forecast) -> tuple[Floats, Floats]:
    """By what the engine would reach, so that a limit which never binds makes no difference."""
    limits, load = place
    queue = load.level**0.1 if load.kind == "concurrency" else load.level
    # To draft at all is a longer way than one more draft.
    drafts = 1 + limits.drafting.drafts
    chunk = min(limits.long_prefill_token_threshold or math.inf, forecast.largest_step)
    return np.log2([forecast.peak_running, queue, 8 if drafts > 1 else 1, drafts**0.25]), np.log2(
        [forecast.largest_step, chunk]
    )
