"""How to drive the recommended server."""

import math
from collections.abc import Sequence
from statistics import fmean

from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.replay.metrics import values_of
from autotune.report.text.lines import point
from autotune.units import count, format_duration


def client_advice(study: Study, load: float, results: Sequence[Result]) -> list[str]:
    kept = (
        f"{count(int(load), 'session')} at once" if study.has_sessions else f"{count(int(load), 'request')} in flight"
    )
    pace = "use" if study.has_arrivals else f"keep {kept}, with"
    advice = [f"Client: {pace} a timeout of {client_timeout_s(study, results)} s and no automatic retries."]
    if seconds := job_seconds(study, results):
        whole = count(study.spec.workload.requests, "request")
        advice.append(f"The whole file of {whole} should take about {format_duration(seconds)}.")
    return advice


def client_timeout_s(study: Study, results: Sequence[Result]) -> int:
    """Three times the slowest answer, or the workload's longest if the sample missed it, in whole minutes."""
    slowest, metrics = max(max(values_of(each.timings, "e2e"), default=0) for each in results), results[0].metrics
    longest = (metrics.ttft.p99 or 0) + study.spec.workload.longest_answer * (metrics.tpot.p50 or 0)
    return 60 * max(1, math.ceil(3 * max(slowest, longest) / 60))


def job_seconds(study: Study, results: Sequence[Result]) -> float | None:
    """For a batch job, the time that the whole file would take."""
    if study.spec.load_kind != "concurrency" or study.seeks_capacity or not study.work:
        return None
    answer = fmean(slot.output_tokens or 0 for slot in study.work.slots)
    return study.spec.workload.requests * answer / point(study, results)[0]
