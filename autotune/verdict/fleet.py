"""What a server takes, how many are needed, and what their tokens cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.verdict.edge import Edge
from autotune.verdict.judge import Verdict

_MILLION, _HOUR_S = 1e6, 3600


@dataclass(frozen=True)
class Fleet:
    """Rates are of one server, and tokens are those of the answers."""

    load: float
    requests_per_s: float
    output_tokens_per_s: float
    lower_bound: bool
    """Whether a server may well take more."""
    servers: int | None
    cost_per_million_tokens: float | None
    """With a target rate, that of the whole fleet, whose last server is partly idle."""
    kwh_per_million_tokens: float | None
    """Of the GPUs alone."""


def fleets(study: Study, verdict: Verdict) -> tuple[Fleet | None, Fleet | None]:
    """Before and after. None for a command that is not known to meet the limits at any load."""
    after = _fleet(study, verdict.edge, verdict.winner.load, verdict.figures)
    if verdict.winner.baseline:
        return after, after
    return _fleet(
        study, verdict.baseline_edge, verdict.baseline.load if verdict.baseline else 0, verdict.against
    ), after


def _fleet(study: Study, edge: Edge | None, load: float, results: Sequence[Result]) -> Fleet | None:
    objective, is_open = study.spec.objective, study.has_arrivals or study.seeks_capacity
    if edge and edge.held:
        load, results, is_open = edge.held.load, [edge.held.result], not edge.is_found
    elif edge and (edge.missed or math.inf) <= load:
        return None
    sustained = [each.excess(objective) <= 0 and each.metrics.kept_up is not False for each in results]
    if not study.work or 2 * sum(sustained) <= len(results):
        return None
    tokens_per_s = fmean(each.throughput for each in results)
    answer = fmean(_mean_answer(study, each) for each in results)
    servers = math.ceil(objective.target_rate * answer / tokens_per_s) if objective.target_rate else None
    used = objective.target_rate * answer / servers if objective.target_rate and servers else tokens_per_s
    joules = [each.gpu.mean_watts / _made_per_s(each) for each in results if each.gpu and each.gpu.mean_watts]
    return Fleet(
        load,
        tokens_per_s / answer,
        tokens_per_s,
        is_open,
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
