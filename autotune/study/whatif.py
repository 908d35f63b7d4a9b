"""Answers what-ifs from a study's measurements, with no engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from autotune.engine.command import ServeCommand
from autotune.engine.live import LIVE_FLAGS
from autotune.errors import InputError
from autotune.replay.calls import Slot, cycle
from autotune.replay.load import Load
from autotune.study.record import Record
from autotune.study.rule import Axis
from autotune.study.spec import Setup
from autotune.study.twin import Twin, predicted, predicted_throughput
from autotune.units import count
from autotune.workload import Workload

_SAMPLE = 1000


@dataclass(frozen=True)
class Prediction:
    load: float
    output_tokens_per_s: float
    ttft: dict[str, float]
    tpot: dict[str, float]
    e2e: dict[str, float]
    preemptions: int


@dataclass(frozen=True)
class Answer:
    predictions: list[Prediction]
    trials: int
    error: dict[str, float]
    """Median errors on trials that the model was not fitted to, as shares."""
    caveats: list[str]


def what_if(record: Record, command: ServeCommand, loads: Sequence[Load], workload: Workload | None) -> Answer:
    # The model knows the batch limits only, so trials that differ in any other flag are of another engine.
    rest = command.without(*LIVE_FLAGS).key
    trials = [trial for trial in record.field.measured() if trial.command.without(*LIVE_FLAGS).key == rest]
    if len(trials) < 2 or not (setup := record.setup):
        raise InputError(
            f"A prediction needs two complete trials that differ only in load or batch limits, not {len(trials)}.",
            "Let the study run for longer, or at more loads.",
        )
    twin = Twin.of(record)
    misses = twin.cross_validate(trials)
    error = {
        "throughput": math.expm1(median(abs(miss.throughput) for miss in misses)),
        str(record.spec.rule.latency): math.expm1(median(abs(miss.latency) for miss in misses)),
    }
    slots = _slots(workload, setup, record.spec.output_tokens) if workload else list(setup.slots)
    predictions = []
    for load in loads:
        # Long enough to reach a steady state, at loads that the study's own sample could not fill.
        enough = slots if load.kind == "speed" else cycle(slots, max(len(slots), 2 * int(load.level)))
        forecast = twin.forecast(twin.limits(command, load), load, enough)
        ttft, tpot, e2e = (
            {f"p{share}": predicted(forecast, Axis(measure, share)) for share in (50, 95, 99)}
            for measure in ("ttft", "tpot", "e2e")
        )
        predictions.append(
            Prediction(load.level, predicted_throughput(forecast), ttft, tpot, e2e, forecast.preemptions)
        )
    caveats = ["Memory is not predicted, so this says nothing about safety."]
    if workload or any(load.kind != record.spec.load_kind or load.level > setup.loads[-1] for load in loads):
        caveats.append("This lies outside what was measured, so the real error may be larger.")
    if context := setup.sampling.context:
        over = sum(slot.prompt_tokens >= context for slot in slots)
        caveats += [f"{count(over, 'request')} would not fit the context of {context:,} tokens."] * bool(over)
    return Answer(predictions, len(trials), error, caveats)


def _slots(workload: Workload, setup: Setup, output_tokens: int | None) -> list[Slot]:
    """Answers of unknown length are taken to be like the study's."""
    return [
        Slot(
            request.index,
            request.line,
            request.input_tokens or max(1, round(request.size * setup.token_ratio)),
            request.output_tokens or output_tokens or setup.slots[at % len(setup.slots)].output_tokens,
            request.arrival,
        )
        for at, request in enumerate(workload.sample(_SAMPLE, 0))
    ]
