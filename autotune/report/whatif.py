"""Answers what-ifs from a study's measurements, with no engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import get_args

from autotune.core.measurement import Measurement
from autotune.core.objective import Axis
from autotune.core.study import Study
from autotune.core.work import Work
from autotune.engine.command import ServeCommand
from autotune.engine.live import LIVE_FLAGS
from autotune.errors import InputError
from autotune.estimates.model import EngineModel, Miss, modelled_limits, predicted
from autotune.replay.calls import Slot, cycle
from autotune.replay.load import Load
from autotune.replay.metrics import Measure
from autotune.report.text.lines import axes_of
from autotune.units import count
from autotune.workload import Workload

_SAMPLE = 1000
_FOLDS, _MOST_FITTED = 4, 24


@dataclass(frozen=True)
class Prediction:
    load: float
    output_tokens_per_s: float
    ttft: dict[str, float | None]
    tpot: dict[str, float | None]
    e2e: dict[str, float | None]
    preemptions: int
    misses: list[str]
    """The study's limits that it would be over."""

    def figure(self, axis: Axis) -> float | None:
        figures: dict[str, float | None] = getattr(self, axis.measure)
        return figures[axis.statistic]


@dataclass(frozen=True)
class Answer:
    predictions: list[Prediction]
    trials: int
    error: dict[str, float]
    """Median errors on trials that the model was not fitted to, as shares."""
    caveats: list[str]


def what_if(study: Study, command: ServeCommand, loads: Sequence[Load], workload: Workload | None) -> Answer:
    if study.traffic.has_sessions or (workload and workload.has_sessions):
        raise InputError(
            "The engine model knows no sessions, so it cannot predict them.",
            "Measure them with `autotune replay`, or read the turns as lone requests with --no-sessions.",
        )
    # The model knows the batch limits only, so trials that differ in any other flag are of another engine.
    rest = command.without(*LIVE_FLAGS).key
    trials = [trial for trial in study.measured if trial.command.without(*LIVE_FLAGS).key == rest]
    if len(trials) < 2 or not (work := study.work):
        raise InputError(
            f"A prediction needs two complete trials that differ only in load or batch limits, not {len(trials)}.",
            "Let the study run for longer, or at more loads.",
        )
    model, misses = _fitted(study, trials), _cross_validate(study, trials)
    error = {
        "throughput": math.expm1(median(abs(miss.throughput) for miss in misses)),
        str(study.spec.objective.latency): math.expm1(median(abs(miss.latency) for miss in misses)),
    }
    slots = _slots(workload, work, study.spec.output_tokens) if workload else list(work.slots)
    axes = [*(Axis(measure, share) for measure in get_args(Measure) for share in (50, 95, 99)), *axes_of(study)]
    predictions = []
    for load in loads:
        # Long enough to reach a steady state, at loads that the study's own sample could not fill.
        enough = slots if load.kind == "speed" else cycle(slots, max(len(slots), 2 * int(load.level)))
        forecast = model.forecast(modelled_limits(study, command, load), load, enough)
        ttft, tpot, e2e = (
            {axis.statistic: predicted(forecast, axis) for axis in axes if axis.measure == measure}
            for measure in get_args(Measure)
        )
        over = [str(slo) for slo in study.spec.objective.slos if (predicted(forecast, slo.axis) or 0) > slo.seconds]
        predictions.append(
            Prediction(load.level, forecast.long_job_tokens_per_s, ttft, tpot, e2e, forecast.preemptions, over)
        )
    caveats = ["Memory is not predicted, so this says nothing about safety."]
    if workload or any(load.kind != study.spec.load_kind or load.level > work.loads[-1] for load in loads):
        caveats.append("This lies outside what was measured, so the real error may be larger.")
    if context := work.sampling.context:
        too_long = sum(slot.prompt_tokens >= context for slot in slots)
        caveats += [f"{count(too_long, 'request')} would not fit the context of {context:,} tokens."] * bool(too_long)
    return Answer(predictions, len(trials), error, caveats)


def _fitted(study: Study, trials: Sequence[Measurement]) -> EngineModel:
    return EngineModel(study, trials[:: math.ceil(len(trials) / _MOST_FITTED)])


def _cross_validate(study: Study, trials: Sequence[Measurement]) -> list[Miss]:
    """Each trial's miss under a model that was fitted without it."""
    misses: list[Miss] = []
    for fold in range(min(_FOLDS, len(trials))):
        model = _fitted(study, [trial for at, trial in enumerate(trials) if at % _FOLDS != fold])
        misses += (model.miss(study, trial) for trial in trials[fold::_FOLDS])
    return misses


def _slots(workload: Workload, work: Work, output_tokens: int | None) -> list[Slot]:
    """Answers of unknown length are taken to be like the study's."""
    return [
        Slot(
            request.index,
            request.line,
            request.input_tokens or max(1, round(request.size * work.token_ratio)),
            request.output_tokens or output_tokens or work.slots[at % len(work.slots)].output_tokens,
            request.arrival,
        )
        for at, request in enumerate(workload.sample(_SAMPLE, 0))
    ]
