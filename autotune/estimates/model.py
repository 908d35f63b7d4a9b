"""The engine model, fitted to a study's probes and trials. Its figures are predictions, and never enter the front."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt, Measurement
from autotune.core.objective import Axis
from autotune.core.passes import pass_for
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.live import LIVE_FLAGS
from autotune.engine.rules import speculates
from autotune.estimates.batch import (
    cache_tokens,
    engine_kind,
    expected_request_cache,
    limits_of,
    need_of,
    request_cache,
)
from autotune.estimates.drafting import drafting_of
from autotune.replay.calls import Slot, cycle
from autotune.replay.load import Load, schedule
from autotune.runner.sizing import probed_sequences
from autotune.simulator import Forecast, Model, Observation, Requests, SchedulerConfig, fit, simulate
from autotune.simulator.cost import StepCost

Place = tuple[SchedulerConfig, Load]

# A long job fills its load at least this many times.
_WAVES = 4
# A fit simulates each trial hundreds of times. Any start of a sample is a sample too.
_FITTED = 400
# The cache is sized in steps of this factor, so that a slightly better estimate needs no new simulations.
_CACHE_STEP = 1.02
# The model is fitted again whenever the number of trials has doubled, unless it had them right.
_MOST_FITTED, _RIGHT = 6, 0.04


@dataclass(frozen=True)
class Miss:
    """By what factor a measurement was above its prediction, as logarithms."""

    throughput: float
    latency: float


def predicted(forecast: Forecast, axis: Axis) -> float | None:
    values = getattr(forecast, axis.measure)
    values = values[~np.isnan(values)]
    return axis.over(values) if len(values) else None


def place_of(study: Study, trial: Attempt) -> Place:
    """A live trial had the cache of the launch that it ran on."""
    load, number = _of_requests(study, trial.load), trial.launch if isinstance(trial, Measurement) else None
    return modelled_limits(study, trial.command, load, None if number is None else study.launches[number].command), load


def _of_requests(study: Study, level: float) -> Load:
    """The model knows no think times, so it takes a load of sessions for the load of requests that they make."""
    work, kind = study.work, study.spec.load_kind
    if not (work and study.traffic.has_sessions) or kind == "speed":
        return Load(kind, level)
    if kind == "rate":
        return Load(kind, level * len(work.slots) / max(1, sum(not slot.after for slot in work.slots)))
    answering_s = sum(map(work.pace.answer_s, work.slots))
    return Load(kind, math.ceil(level * answering_s / (answering_s + sum(slot.think_s for slot in work.slots))))


def modelled_limits(
    study: Study, command: ServeCommand, load: Load, launched: ServeCommand | None = None
) -> SchedulerConfig:
    assert study.work
    seqs, tokens, chunk = map(limits_of(study, command).__getitem__, LIVE_FLAGS)
    if cache := cache_tokens(study, launched or command):
        # Where requests take more of the cache than their lengths explain, it is as if it were smaller.
        steps = round(math.log(expected_request_cache(study, command) / request_cache(study, command), _CACHE_STEP))
        cache = max(1, round(cache * _CACHE_STEP**steps))
    # A limit above the requests in flight changes nothing, so such settings share one simulation.
    most = int(load.level) if load.kind == "concurrency" else seqs
    return SchedulerConfig(
        min(seqs, most), tokens, chunk, cache, need=need_of(study, command), drafting=drafting_of(study, command)
    )


class EngineModel:
    def __init__(
        self,
        study: Study,
        trials: Sequence[Measurement],
        probed: Sequence[LaunchRecord] = (),
        start: "EngineModel | None" = None,
    ) -> None:
        """`start` is a model of less evidence, which shortens the fit. With none at all, the pilot's pace serves."""
        assert study.work
        self._work, self._axis = study.work, study.spec.objective.latency
        engines = [trial.result.engine for trial in trials if trial.result.engine]
        self._cached_share = median([engine.cache_hit_rate or 0 for engine in engines] or [self._work.prefix_sharing])
        if any(each.command.get("enable-prefix-caching") is False for each in probed):
            self._cached_share = 0
        self._forecasts: dict[Place, Forecast] = {}
        evidence = [self._observation(study, trial) for trial in trials]
        evidence += [each for launch in probed for each in _observations(study, launch)]
        pace = self._work.pace
        guess = Model(StepCost(pace.step_s, pace.token_s, pace.sequence_s), math.inf)
        self._fitted: Model = fit(evidence, start._fitted if start else None) if evidence else guess

    def forecast(self, limits: SchedulerConfig, load: Load, slots: Sequence[Slot] | None = None) -> Forecast:
        if slots:
            return simulate(self._job(slots, load), limits, self._fitted.cost)
        if (limits, load) not in self._forecasts:
            self._forecasts[limits, load] = self.forecast(limits, load, self._sent(load))
        return self._forecasts[limits, load]

    def latency(self, forecast: Forecast) -> float:
        if (latency := predicted(forecast, self._axis)) is None:
            raise self._axis.unmeasurable()
        return latency

    def miss(self, study: Study, trial: Measurement) -> Miss:
        forecast = self.forecast(*place_of(study, trial))
        return Miss(
            math.log(trial.result.throughput / forecast.long_job_tokens_per_s),
            math.log(study.latency(trial.result) / self.latency(forecast)),
        )

    def _sent(self, load: Load) -> Sequence[Slot]:
        return pass_for(self._work, "trial", load).slots

    def _job(self, slots: Sequence[Slot], load: Load) -> Requests:
        concurrency = int(load.level) if load.kind == "concurrency" else None
        # A window stands for the steady state, which the first wave is not yet in.
        if warm_up := (concurrency or 0) if self._work.window_s else 0:
            slots = cycle(slots, max(len(slots), _WAVES * warm_up))
        prompts = [max(slot.prompt_tokens, 1) for slot in slots]
        # The engine reports how much was cached, but not of which request.
        shared = [(0, int(self._cached_share * tokens)) for tokens in prompts] if self._cached_share else None
        dues = schedule([slot.arrival for slot in slots], load)
        return Requests(prompts, [slot.output_tokens or 1 for slot in slots], dues, concurrency, shared, warm_up)

    def _observation(self, study: Study, trial: Measurement) -> Observation:
        metrics, (limits, load) = trial.result.metrics, place_of(study, trial)
        if window := trial.result.window:
            figures = {"long_job_tokens_per_s": trial.result.throughput, "tpot.p50": metrics.tpot.p50}
            figures |= {} if "ttft" in window.projected else {"ttft.p50": metrics.ttft.p50}
        else:
            figures = {
                "overall_tokens_per_s": metrics.overall_tokens_per_s,
                "ttft.p50": metrics.ttft.p50,
                "ttft.p95": metrics.ttft.p95,
                "tpot.p50": metrics.tpot.p50,
                "e2e.p50": metrics.e2e.p50,
                "e2e.p95": metrics.e2e.p95,
            }
        known = {name: value for name, value in figures.items() if value}
        return Observation(self._job(self._sent(load)[: _FITTED if window else None], load), limits, known)


class Models:
    """Each is a function of the study alone, so a resumed study has the model that an unbroken one would."""

    def __init__(self) -> None:
        self._models: dict[object, EngineModel] = {}

    def of(self, study: Study) -> EngineModel:
        """Of the first engine that ran. Others differ from it by their effects."""
        return self._fitted(study, len(_fitting(study)))

    def is_timed(self, study: Study) -> bool:
        """Whether its model rests on timings of the engine's steps."""
        return bool(study.probed) and not study.traffic.has_sessions

    def _fitted(self, study: Study, seen: int) -> EngineModel:
        """The latest of those that are fitted to the probes, and to no more than the first `seen` trials."""
        probed = _probed(study)
        size = seen and 1 << (seen.bit_length() - 1)
        trials = _fitting(study)[:size]
        fitted = trials[:: math.ceil(size / _MOST_FITTED) or 1]
        key = (*(each.number for each in probed), *((each.number, place_of(study, each)) for each in fitted))
        if key not in self._models:
            start = self._fitted(study, size // 2) if size > 1 or (size and probed) else None
            if start and all(abs(start.miss(study, each).throughput) < _RIGHT for each in trials):
                self._models[key] = start
            else:
                self._models[key] = EngineModel(study, fitted, probed, start)
        return self._models[key]


def wants_probes(study: Study, trial: Attempt) -> bool:
    """In a study that probes at all: whether the trial's launch can show the model a much larger batch."""
    # Filler would be drafted unlike any text.
    if not (probed := _probed(study)) or speculates(trial.command) or engine_kind(trial.command) != _first_kind(study):
        return False
    return probed_sequences(trial, study.spec.traffic) > 2 * max(each.sequences for each in probed[-1].probes)


def _first_kind(study: Study) -> str:
    ran = [*(each.command for each in study.probed), *(each.command for each in study.measured)]
    return engine_kind(ran[0] if ran else study.spec.baseline)


def _fitting(study: Study) -> list[Measurement]:
    """A window that fell behind shows only the start of a backlog. Sessions are too unlike the model's requests."""
    kind = _first_kind(study)
    kin = (trial for trial in study.measured if engine_kind(trial.command) == kind and not study.traffic.has_sessions)
    return [trial for trial in kin if not (trial.result.window and trial.result.metrics.kept_up is False)]


def _probed(study: Study) -> list[LaunchRecord]:
    """The first launch, and each later one that has shown a larger batch."""
    kind, largest, launches = _first_kind(study), 0, []
    for launch in study.probed:
        batch = max(probe.sequences for probe in launch.probes)
        if batch > largest and engine_kind(launch.command) == kind:
            largest = batch
            launches.append(launch)
    return launches


def _observations(study: Study, launch: LaunchRecord) -> list[Observation]:
    seqs, tokens, chunk = map(limits_of(study, launch.command).__getitem__, LIVE_FLAGS)
    return [
        Observation(
            Requests([probe.prompt_tokens] * probe.sequences, [probe.output_tokens] * probe.sequences),
            SchedulerConfig(seqs, tokens, chunk),
            {"ttft.mean": probe.ttft, "tpot.p50": probe.tpot},
        )
        for probe in launch.probes
    ]
