"""The engine model, fitted to a study's own trials. Its figures are predictions, and never enter the front."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from autotune.core.measurement import Measurement
from autotune.core.objective import Axis
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.live import LIVE_FLAGS, USUAL_LIMITS
from autotune.predict import Forecast, Job, Limits, Model, Observation, fit, simulate
from autotune.replay.calls import Slot
from autotune.replay.load import Load, schedule


@dataclass(frozen=True)
class Miss:
    """By what factor a measurement was above its prediction, as logarithms."""

    throughput: float
    latency: float


def predicted(forecast: Forecast, axis: Axis) -> float | None:
    values = getattr(forecast, axis.measure)
    values = values[~np.isnan(values)]
    return axis.over(values) if len(values) else None


class EngineModel:
    def __init__(self, study: Study, trials: Sequence[Measurement], start: "EngineModel | None" = None) -> None:
        """`start` is a model of fewer trials, which shortens the fit."""
        assert study.work
        self._study, self._work = study, study.work
        # As the launches of these trials saw it, so that a later launch changes nothing.
        launches = (study.launches[trial.launch] for trial in trials if trial.launch is not None and trial.baseline)
        self._defaults = next((launch.limits for launch in launches if launch.limits), USUAL_LIMITS)
        engines = [trial.result.engine for trial in trials if trial.result.engine]
        self._cached_share = median([engine.cache_hit_rate or 0 for engine in engines] or [0])
        self._forecasts: dict[tuple[Limits, Load], Forecast] = {}
        self._fitted: Model = fit([self._observation(trial) for trial in trials], start._fitted if start else None)

    def limits(self, command: ServeCommand, load: Load) -> Limits:
        seqs, tokens, chunk = (
            int(self._defaults[name] if (given := command.number(name)) is None else given) for name in LIVE_FLAGS
        )
        # A limit above the requests in flight changes nothing, so such settings share one simulation.
        most = int(load.level) if load.kind == "concurrency" else seqs
        return Limits(min(seqs, tokens, most), tokens, chunk, self._work.kv_tokens)

    def forecast(self, limits: Limits, load: Load, slots: Sequence[Slot] | None = None) -> Forecast:
        if slots:
            return simulate(self._job(slots, load), limits, self._fitted.cost)
        if (limits, load) not in self._forecasts:
            self._forecasts[limits, load] = self.forecast(limits, load, self._work.slots)
        return self._forecasts[limits, load]

    def latency(self, forecast: Forecast) -> float:
        axis = self._study.spec.objective.latency
        if (latency := predicted(forecast, axis)) is None:
            raise axis.unmeasurable()
        return latency

    def miss(self, trial: Measurement) -> Miss:
        load = self._study.load_of(trial.load)
        forecast = self.forecast(self.limits(trial.command, load), load)
        return Miss(
            math.log(trial.result.throughput / forecast.long_job_tokens_per_s),
            math.log(self._study.latency(trial.result) / self.latency(forecast)),
        )

    def _job(self, slots: Sequence[Slot], load: Load) -> Job:
        prompts = [max(slot.prompt_tokens, 1) for slot in slots]
        # The engine reports how much was cached, but not of which request.
        shared = [(0, int(self._cached_share * tokens)) for tokens in prompts] if self._cached_share else None
        concurrency = int(load.level) if load.kind == "concurrency" else None
        dues = schedule([slot.arrival for slot in slots], load)
        return Job(prompts, [slot.output_tokens or 1 for slot in slots], dues, concurrency, shared)

    def _observation(self, trial: Measurement) -> Observation:
        metrics, load = trial.result.metrics, self._study.load_of(trial.load)
        figures = {
            "overall_tokens_per_s": metrics.overall_tokens_per_s,
            "ttft.p50": metrics.ttft.p50,
            "ttft.p95": metrics.ttft.p95,
            "tpot.p50": metrics.tpot.p50,
            "e2e.p50": metrics.e2e.p50,
            "e2e.p95": metrics.e2e.p95,
        }
        known = {name: value for name, value in figures.items() if value}
        return Observation(self._job(self._work.slots, load), self.limits(trial.command, load), known)
