"""When a trial is not worth finishing, or starting. The baseline is always measured whole."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.engine.live import SEQS
from autotune.engine.rules import DATA
from autotune.replay.metrics import Timing, values_of
from autotune.store.records import Trial
from autotune.study.front import Field
from autotune.study.rule import Axis, throughput
from autotune.units import format_duration

# A stopped trial cannot be chosen under other limits later, so it must save enough time to be worth that.
WORTH_SAVING_S = 5
# Single measurements of one setting differ by up to 12% on a noisy machine.
_CLEARLY = 1.25
_SATURATED = 1.03


def at_least(axis: Axis, finished: Sequence[Timing], total: int) -> float:
    """What the figure will reach even if every unfinished request takes no time at all."""
    values = sorted(values_of(finished, axis.measure), reverse=True)
    if axis.percentile is None:
        return sum(values) / total
    above = math.ceil((total - 1) * (1 - axis.percentile / 100))
    return values[above] if above < len(values) else 0


def rivals_of(field: Field, trial: Trial) -> Field:
    """All that `why_stop` needs of the field, which may have to travel to another machine."""
    feasible = field.feasible()
    rivals = field.front([each for each in feasible if each.load == trial.load]) or feasible[:1]
    whole = (replace(each, outcome=replace(each.outcome, timings=tuple(each.outcome.timings))) for each in rivals)
    return replace(field, trials=tuple(whole))


def why_stop(field: Field, trial: Trial, finished: Sequence[Timing], total: int, scheduled: bool) -> str | None:
    """Why a running trial can no longer be on the front. Until something is feasible, a near miss counts."""
    if trial.baseline or not finished or not (feasible := field.feasible()):
        return None
    elapsed = max(timing.due + timing.e2e for timing in finished)
    if elapsed * (total / len(finished) - 1) < WORTH_SAVING_S or len(finished) < total / 5:
        return None
    progress = f"After {len(finished)} of {total} requests"
    for limit in field.rule.limits:
        if (figure := at_least(limit.axis, finished, total)) > _CLEARLY * limit.seconds:
            return f"{progress}, {limit.axis} was sure to be {format_duration(figure)} or more, over its limit."
    latency, begun = at_least(field.rule.latency, finished, total), len(finished) + _most_running(trial)
    for rival in feasible:
        ends = sorted(timing.due + timing.e2e for timing in rival.outcome.timings)
        if rival.load != trial.load or len(ends) < len(finished) or latency <= _CLEARLY * field.latency(rival):
            continue
        # On a schedule the arrivals set the throughput. Otherwise it must be well behind too, even if every request
        # that it has begun ended now.
        if scheduled or elapsed > _CLEARLY * ends[min(begun, len(ends)) - 1]:
            return f"{progress}, it was far behind trial {rival.number} in both throughput and latency."
    return None


def _most_running(trial: Trial) -> int:
    """Requests beyond the engine's sequence limit only queue."""
    seqs, replicas = trial.command.number(SEQS) or math.inf, trial.command.number(DATA) or 1
    return int(min(trial.load, seqs * replicas))


def why_skip(field: Field, trial: Trial) -> str | None:
    """Why these settings' lower loads leave no hope for this one."""
    lower = [each for each in field.measured() if each.command.key == trial.command.key and each.load < trial.load]
    lower.sort(key=lambda each: each.load)
    if trial.baseline or not lower or trial.load == field.fixed_load:
        return None
    last = lower[-1]
    if last.outcome.metrics and last.outcome.metrics.duration_s < WORTH_SAVING_S:
        return None
    if field.rule.excess(last.outcome) > _CLEARLY - 1:
        return f"These settings were already far over the limits at load {last.load:g}, in trial {last.number}."
    if len(lower) > 1 and throughput(last.outcome) < _SATURATED * throughput(lower[-2].outcome):
        return f"These settings were saturated at load {last.load:g}: trial {last.number} gained no throughput."
    return None
