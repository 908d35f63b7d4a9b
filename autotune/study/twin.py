"""The engine model, calibrated on a study's own trials. Its figures are predictions, and never enter the front."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from autotune.engine.command import ServeCommand
from autotune.engine.live import CHUNK, LIVE_FLAGS, SEQS, TOKENS
from autotune.predict import Forecast, Job, Limits, Model, Observation, fit, simulate
from autotune.replay.calls import Slot
from autotune.replay.load import Load, LoadKind, schedule
from autotune.store.records import Trial
from autotune.study.record import Record
from autotune.study.rule import Axis, throughput

_FITTED_TRIALS = 24
_FOLDS = 4


@dataclass(frozen=True)
class Miss:
    """By what factor a measurement was above its prediction, as logarithms."""

    throughput: float
    latency: float


def predicted_throughput(forecast: Forecast) -> float:
    return forecast.steady_tokens_per_s or forecast.overall_tokens_per_s


def predicted(forecast: Forecast, axis: Axis) -> float:
    values = getattr(forecast, axis.measure)
    values = values[~np.isnan(values)]
    if not len(values):
        return 0
    return float(values.mean() if axis.percentile is None else np.percentile(values, axis.percentile))


class Twin:
    def __init__(
        self, slots: Sequence[Slot], kind: LoadKind, latency: Axis, defaults: dict[str, int], kv_tokens: int | None
    ) -> None:
        self.slots, self._kind, self._latency = slots, kind, latency
        self._defaults, self._kv_tokens = defaults, kv_tokens
        self._cached_share = 0.0
        self.model: Model | None = None

    @classmethod
    def of(cls, record: Record) -> "Twin":
        setup, baseline = record.setup, record.spec.baseline
        assert setup
        # Without the subclass's report, the smaller of vLLM's defaults stand in.
        reported = (each.limits for each in record.launches if each.limits and each.command.key == baseline.key)
        defaults = next(reported, {SEQS: 256, TOKENS: 2048, CHUNK: 0})
        return cls(setup.slots, record.spec.load_kind, record.spec.rule.latency, defaults, setup.kv_tokens)

    def calibrate(self, trials: Sequence[Trial]) -> None:
        """Fits the complete trials: the baseline's and the latest."""
        rates = [each.outcome.engine.cache_hit_rate or 0 for each in trials if each.outcome.engine]
        self._cached_share = median(rates or [0])
        fitted = [each for at, each in enumerate(trials) if each.baseline or at >= len(trials) - _FITTED_TRIALS]
        self.model = fit([self._observation(trial) for trial in fitted], self.model)

    def limits(self, command: ServeCommand, load: Load) -> Limits:
        seqs, tokens, chunk = (
            int(self._defaults[name] if (given := command.number(name)) is None else given) for name in LIVE_FLAGS
        )
        # A limit above the requests in flight changes nothing, so such settings share one simulation.
        most = int(load.level) if load.kind == "concurrency" else seqs
        return Limits(min(seqs, tokens, most), tokens, chunk, self._kv_tokens)

    def forecast(self, limits: Limits, load: Load, slots: Sequence[Slot] | None = None) -> Forecast:
        assert self.model
        return simulate(self._job(slots or self.slots, load), limits, self.model.cost)

    def miss(self, trial: Trial) -> Miss:
        load = Load(self._kind, trial.load)
        forecast = self.forecast(self.limits(trial.command, load), load)
        latencies = self._latency.of(trial.outcome), predicted(forecast, self._latency)
        return Miss(
            math.log(throughput(trial.outcome) / predicted_throughput(forecast)),
            math.log(max(latencies[0], 1e-6) / max(latencies[1], 1e-6)),
        )

    def cross_validate(self, trials: Sequence[Trial]) -> list[Miss]:
        """Each trial's miss under a model that was fitted without it. Leaves the model fitted to all."""
        misses = []
        for fold in range(min(_FOLDS, len(trials)) if len(trials) > 1 else 0):
            self.model = None
            self.calibrate([trial for at, trial in enumerate(trials) if at % _FOLDS != fold])
            misses += [self.miss(trial) for trial in trials[fold::_FOLDS]]
        self.calibrate(trials)
        return misses

    def _job(self, slots: Sequence[Slot], load: Load) -> Job:
        prompts = [max(slot.prompt_tokens, 1) for slot in slots]
        # The engine reports how much was cached, but not of which request.
        shared = [(0, int(self._cached_share * tokens)) for tokens in prompts] if self._cached_share else None
        concurrency = int(load.level) if load.kind == "concurrency" else None
        return Job(
            prompts,
            [slot.output_tokens or 1 for slot in slots],
            schedule([slot.arrival for slot in slots], load),
            concurrency,
            shared,
        )

    def _observation(self, trial: Trial) -> Observation:
        metrics, load = trial.outcome.metrics, Load(self._kind, trial.load)
        assert metrics
        figures = {
            "overall_tokens_per_s": metrics.overall_tokens_per_s,
            "ttft.p50": metrics.ttft.p50,
            "ttft.p95": metrics.ttft.p95,
            "tpot.p50": metrics.tpot.p50,
            "e2e.p50": metrics.e2e.p50,
            "e2e.p95": metrics.e2e.p95,
        }
        known = {name: value for name, value in figures.items() if value}
        return Observation(self._job(self.slots, load), self.limits(trial.command, load), known)
