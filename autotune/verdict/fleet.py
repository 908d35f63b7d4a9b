"""What a server takes, how many are needed, and what their tokens cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from autotune.core.measurement import Measurement
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.verdict.judge import Verdict
from autotune.verdict.load_search import searched_max_load, tested_max_load

_MILLION, _HOUR_S = 1e6, 3600

Source = Literal["long replay", "rounds", "trial"]


@dataclass(frozen=True)
class Fleet:
    """Rates are of one server, and tokens are those of the answers. At a speed, they are the recording's means."""

    load: float
    requests_per_s: float
    output_tokens_per_s: float
    lower_bound: bool
    """Whether a server is known to take this much, and may well take more."""
    estimate: bool
    """Whether no long replay has shown that it takes this much. For a batch job, whether no round has."""
    source: Source
    servers: int | None
    cost_per_million_tokens: float | None
    """With a target rate, that of the whole fleet, whose last server is partly idle."""
    kwh_per_million_tokens: float | None
    """Of the GPUs alone."""


def fleets(study: Study, verdict: Verdict) -> tuple[Fleet | None, Fleet | None]:
    """Before and after. None for a command that is not known to meet the limits at any load."""
    measured: Source = "rounds" if verdict.confirmation else "trial"
    after = _fleet(study, verdict.winner, verdict.figures, measured)
    if verdict.winner.baseline:
        return after, after
    own = verdict.baseline or next((trial for trial in study.measured if trial.baseline), None)
    return _fleet(study, own, verdict.against, measured) if own else None, after


def _fleet(study: Study, trial: Measurement, results: Sequence[Result], source: Source) -> Fleet | None:
    """By the best evidence that there is: a long replay, else these results of the trial, else another trial."""
    tested = tested_max_load(study, trial.command)
    if held := tested.held:
        return _sized(study, held.load, [held.result], "long replay", tested.is_estimate, tested.is_lower_bound)
    is_batch, missed = study.is_batch_job, tested.missed or math.inf
    sustained = [each.excess(study.spec.objective) <= 0 and each.metrics.kept_up is not False for each in results]
    if 2 * sum(sustained) > len(results) and trial.load < missed:
        return _sized(study, trial.load, results, source, estimate=not (is_batch and source == "rounds"))
    limit = min(missed, trial.load if results else math.inf)
    tries = searched_max_load(study, trial.command).tries
    lower = [each for each in tries if each.load < limit and study.is_feasible(each)]
    lower = [each for each in lower if each.result.metrics.kept_up is not False]
    best = max(lower, key=lambda each: each.load, default=None)
    return _sized(study, best.load, [best.result], "trial", estimate=True) if best else None


def _sized(
    study: Study, load: float, results: Sequence[Result], source: Source, estimate: bool, lower_bound: bool = False
) -> Fleet:
    objective, workload, peak = study.spec.objective, study.spec.workload, study.work and study.work.peak
    tokens_per_s = fmean(each.throughput for each in results)
    answer = fmean(_mean_answer(study, each) for each in results)
    if peak and workload.span_s:
        # The busiest stretch was replayed, and a server that is sized for it takes less on average.
        answer = peak.mean_answer or answer
        tokens_per_s = load * answer * workload.requests / workload.span_s
    servers = math.ceil(objective.target_rate * answer / tokens_per_s) if objective.target_rate else None
    used = objective.target_rate * answer / servers if objective.target_rate and servers else tokens_per_s
    joules = [each.gpu.mean_watts / _made_per_s(each) for each in results if each.gpu and each.gpu.mean_watts]
    return Fleet(
        load,
        tokens_per_s / answer,
        tokens_per_s,
        lower_bound,
        estimate,
        source,
        servers,
        objective.price and objective.price * _MILLION / (used * _HOUR_S),
        fmean(joules) * _MILLION / (1000 * _HOUR_S) if joules else None,
    )


def _mean_answer(study: Study, result: Result) -> float:
    assert study.work
    metrics = result.metrics
    return study.work.means.answer if result.window else metrics.output_tokens / max(metrics.completed, 1)


def _made_per_s(result: Result) -> float:
    """While the power was read. A window's first wave stands for tokens that it never made."""
    return result.throughput if result.window else result.metrics.overall_tokens_per_s
