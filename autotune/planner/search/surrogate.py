"""Ranks untried points with the engine model, as far as that can be trusted."""

import math
import random
from collections.abc import Sequence
from statistics import median

from autotune.core.measurement import Attempt
from autotune.core.study import Study
from autotune.planner.search.model import EngineModel, Miss, predicted
from autotune.predict import Limits
from autotune.replay.load import Load
from autotune.verdict.front import choose

Place = tuple[Limits, Load]

# Past this median error on trials that it had not seen, the model ranks no better than Optuna alone.
_POOR = 0.25
_RECENT = 5
_UNTESTED_ERROR, _LEAST_ERROR = 0.15, 0.02
# The model is fitted to the first three trials, and again whenever their number has doubled.
_FIRST_FIT, _MOST_FITTED = 3, 6
# About two seconds of simulation for each decision.
_SIMULATED_REQUESTS = 250_000
# Places whose promise is within this factor of the best are left to Optuna.
_SHORTLISTED = 1.01
# Under a goal of throughput, a tenth of the latency is worth about as much as the 3% that the verdict trades for it.
_LATENCY_WEIGHT = 0.013


class Surrogate:
    """Each model is a function of the trials alone, so a resumed study trusts it as an unbroken one would."""

    def __init__(self) -> None:
        self._models: dict[tuple[int, ...], EngineModel] = {}

    def is_trusted(self, study: Study) -> bool:
        return self.error(study) <= _POOR

    def error(self, study: Study) -> float:
        """On the latest trials, each predicted by a model that had not seen it."""
        trials = study.measured
        misses = [self._model(study, at).miss(trials[at]) for at in range(_FIRST_FIT, len(trials))[-_RECENT:]]
        errors = [(abs(miss.throughput) + abs(miss.latency)) / 2 for miss in misses]
        return median(errors) if len(errors) >= 3 else _UNTESTED_ERROR

    def shortlist(self, study: Study, candidates: Sequence[Attempt]) -> list[Attempt]:
        """The candidates that could do most for the goal, given the benefit of the doubt."""
        assert study.work
        model, error = self._model(study, len(study.measured)), max(self.error(study), _LEAST_ERROR)

        def place_of(trial: Attempt) -> Place:
            return model.limits(trial.command, study.load_of(trial.load)), study.load_of(trial.load)

        places = [place_of(trial) for trial in candidates]
        distinct, most = list(dict.fromkeys(places)), max(32, _SIMULATED_REQUESTS // len(study.work.slots))
        if len(distinct) > most:
            distinct = random.Random(len(study.counted)).sample(distinct, most)
        known = [(place_of(trial), model.miss(trial)) for trial in study.measured]
        # A trial settles the matter for others that behave like it, even one that was stopped.
        settled = {place_of(trial) for trial in study.counted if trial.state in ("complete", "stopped")}
        promises = {each: _promise(study, model, each, known, error) for each in distinct}
        promises = {each: promise for each, promise in promises.items() if each not in settled} or promises
        bar = max(promises.values()) / _SHORTLISTED
        return [trial for trial, place in zip(candidates, places, strict=True) if promises.get(place, 0) >= bar]

    def _model(self, study: Study, seen: int) -> EngineModel:
        """The latest of those that are fitted to no more than the first `seen` trials."""
        size = seen if seen < _FIRST_FIT else _FIRST_FIT << ((seen // _FIRST_FIT).bit_length() - 1)
        trials = study.measured[:size]
        if (key := tuple(trial.number for trial in trials)) not in self._models:
            start = self._model(study, size // 2) if size > _FIRST_FIT else None
            self._models[key] = EngineModel(study, trials[:: math.ceil(size / _MOST_FITTED)], start)
        return self._models[key]


def _promise(
    study: Study, model: EngineModel, place: Place, known: Sequence[tuple[Place, Miss]], error: float
) -> float:
    """An optimistic prediction, as a factor over the best trial. One that misses a limit promises next to nothing.

    It is corrected by the model's misses nearby, and is the more optimistic the less has been measured there.
    """
    forecast, objective = model.forecast(*place), study.spec.objective
    weights = [math.exp(-(_doublings(place, other) ** 2)) for other, _ in known]
    total = 0.5 + sum(weights)
    faster = sum(weight * miss.throughput for weight, (_, miss) in zip(weights, known, strict=True)) / total
    slower = sum(weight * miss.latency for weight, (_, miss) in zip(weights, known, strict=True)) / total
    doubt = error * math.sqrt(0.5 / total)
    figures = ((predicted(forecast, slo.axis), slo.seconds) for slo in objective.slos)
    over = max((figure * math.exp(-2 * doubt) / limit for figure, limit in figures if figure), default=0)
    if over > 1:
        return 1e-6 / over
    best = choose(study, study.feasible) or study.measured[0]
    speed = forecast.long_job_tokens_per_s * math.exp(faster + doubt) / best.result.throughput
    quickness = study.latency(best.result) / (model.latency(forecast) * math.exp(slower - doubt))
    by_goal = {"throughput": speed * quickness**_LATENCY_WEIGHT, "latency": quickness, "knee": speed * quickness}
    return float(by_goal[objective.goal])


def _doublings(first: Place, second: Place) -> float:
    def position(limits: Limits, load: Load) -> list[float]:
        chunk = limits.long_prefill_token_threshold or limits.max_num_batched_tokens
        sizes = limits.max_num_seqs, limits.max_num_batched_tokens**0.5, chunk**0.5, load.level
        return [math.log2(size) for size in sizes]

    return math.dist(position(*first), position(*second))
