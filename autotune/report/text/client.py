"""How to drive the recommended server."""

import math
from collections.abc import Sequence
from statistics import fmean

from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.replay.metrics import values_of
from autotune.report.text.lines import point
from autotune.units import count, format_duration

# A long answer slows down as its context grows, and may wait behind more than the sample did.
_MARGIN = 3
_WORTH_SAYING_S = 60
_UNKNOWN_CONTEXT = 131_072


def client_advice(study: Study, load: float, results: Sequence[Result]) -> list[str]:
    kept = (
        f"{count(int(load), 'session')} at once"
        if study.traffic.has_sessions
        else f"{count(int(load), 'request')} in flight"
    )
    pace = "use" if study.traffic.has_arrivals else f"keep {kept}, with"
    advice = [f"Client: {pace} a timeout of {client_timeout_s(study, results)} s and no automatic retries."]
    tokens, fills_context = _longest_answer(study)
    if (longest_s := _answer_s(study, results, tokens)) > _WORTH_SAYING_S:
        bound = ", which fills the context," if fills_context else ""
        advice.append(
            f"The longest allowed answer, of {count(tokens, 'token')}{bound} takes about "
            f"{format_duration(longest_s)}. A lower max_tokens allows a shorter timeout."
        )
    if seconds := job_seconds(study, results):
        whole = count(study.spec.workload.requests, "request")
        advice.append(f"The whole file of {whole} should take about {format_duration(seconds)}.")
    return advice


def client_timeout_s(study: Study, results: Sequence[Result]) -> int:
    """Three times the longest allowed answer's time, or the slowest that was measured, in whole minutes."""
    slowest = max(max(values_of(each.timings, "e2e"), default=0) for each in results)
    longest = _answer_s(study, results, _longest_answer(study)[0])
    return 60 * max(1, math.ceil(_MARGIN * max(slowest, longest) / 60))


def _longest_answer(study: Study) -> tuple[int, bool]:
    """In tokens, and whether only the context bounds it."""
    facts, context = study.spec.workload, study.work.sampling.context if study.work else None
    of_the_rest = 0 if facts.all_bounded else study.spec.max_tokens or context or _UNKNOWN_CONTEXT
    tokens = max(facts.largest_bound, of_the_rest, facts.longest_answer)
    return (context, True) if context and tokens >= context else (tokens, False)


def _answer_s(study: Study, results: Sequence[Result], tokens: int) -> float:
    """After the longest wait for a first token that was measured, which includes the queue."""
    wait = max(max(values_of(each.timings, "ttft"), default=0) for each in results)
    token_s = max(max(each.metrics.tpot.p50 or 0, each.metrics.tpot.mean or 0) for each in results)
    if not token_s and study.work:  # Answers of one token have no time per token.
        pace, in_flight = study.work.pace, max(each.metrics.peak_in_flight for each in results)
        token_s = pace.step_s + in_flight * (pace.token_s + pace.sequence_s)
    return wait + tokens * token_s


def job_seconds(study: Study, results: Sequence[Result]) -> float | None:
    """For a batch job, the time that the whole file would take."""
    if not study.is_batch_job or not study.work:
        return None
    answer = fmean(slot.output_tokens or 0 for slot in study.work.slots)
    return study.spec.workload.requests * answer / point(study, results)[0]
