"""Plans a window: its first wave, its length, and what it will cost."""

import math
from dataclasses import replace
from statistics import median

from autotune.core.job import WindowPlan
from autotune.core.measurement import Attempt
from autotune.core.study import Study
from autotune.core.work import LONGER, Work
from autotune.engine.live import TOKENS
from autotune.engine.rules import DATA
from autotune.estimates.batch import cache_tokens, cached_share, family, limits_of, most_sequences, request_cache
from autotune.estimates.drafting import drafting_of
from autotune.replay.wave import Batch
from autotune.verdict.front import choose

_FEWEST_ARRIVALS, _FEWEST_SPARE, _MOST_FRESH = 12, 32, 6000
# For the sake of a percentile, timed traffic runs up to this many times as long as another window.
_PATIENCE = 3
# Of its longest time, until windows have shown how long they take.
_USUAL_SHARE = 0.7
# A window waits for first tokens for a quarter of its longest time.
_RUSH_ROUND_S = 4 * 3600


def window_plan(study: Study, attempt: Attempt) -> WindowPlan | None:
    if not (work := study.work) or not work.window_s or attempt.purpose == "burst":
        return None
    batch, best = _batch(study, work, attempt), choose(study, study.feasible)
    if not study.traffic.has_arrivals:
        ahead = math.ceil(work.window_s / work.pace.request_s(work.means, _running(study, work, attempt)))
        # The engine may be faster than is thought, and requests also end while the wave is read.
        fresh = min(_MOST_FRESH, 2 * int(attempt.load) + 3 * ahead + _FEWEST_SPARE)
    else:
        ahead = fresh = _arrivals(study, work, attempt)
    # A check's trials are its first round.
    is_round = _is_round(study, attempt)
    usual = Attempt(command=study.spec.baseline, load=attempt.load)
    return WindowPlan(
        batch=batch,
        request_cache=request_cache(study, attempt.command),
        token_s=_token_s(study, work, attempt),
        usual_token_s=_guessed_token_s(study, work, usual),
        ahead=min(ahead, len(work.slots)),
        fresh=fresh,
        turn=attempt.round if is_round else None,
        begins_with_rush=bool(work.sample_for(attempt.purpose)[1]),
        longest_s=_RUSH_ROUND_S if _waits_out_rush(study, attempt) else work.window_s,
        first_tokens=_first_tokens(study),
        rival=best.result.throughput if best and attempt.purpose == "trial" and not is_round else None,
    )


def window_cost_s(study: Study, work: Work, attempt: Attempt) -> float:
    """To read the first wave, and then to measure."""
    assert work.window_s
    batch, means, running = _batch(study, work, attempt), work.means, _running(study, work, attempt)
    if not study.traffic.has_arrivals:
        seen = [min(trial.result.window.seconds, work.window_s) for trial in study.measured if trial.result.window]
        steady_s = median([*seen, _USUAL_SHARE * work.window_s])
    else:
        per_s = _arrivals_per_s(study, work, attempt.load)
        slots, rush = work.sample_for(attempt.purpose)
        rush_s = (slots[min(rush, len(slots) - 1)].arrival or 0) / attempt.load if rush else 0
        if _waits_out_rush(study, attempt):
            rush_s = max(rush_s, (rush - running) * work.pace.request_s(means, running))
        steady_s = rush_s + max(0, _arrivals(study, work, attempt) - rush) / per_s
        running = min(running, per_s * means.answer * _token_s(study, work, attempt))
    tokens = running * (means.running_prompt * (1 - batch.cached_share) + means.running_age)
    step_s = work.pace.step_s + (work.pace.token_s + work.pace.sequence_s) * running / 2
    return tokens * work.pace.token_s + math.ceil(tokens / batch.step_tokens) * step_s + steady_s


def _is_round(study: Study, attempt: Attempt) -> bool:
    return attempt.purpose == "round" or (attempt.purpose == "trial" and bool(study.spec.recheck))


def _waits_out_rush(study: Study, attempt: Attempt) -> bool:
    """A rush's queue is what sets commands apart, and a wait that was only projected would prove nothing."""
    return _is_round(study, attempt) and bool(study.work and study.work.sample_for(attempt.purpose)[1])


def _batch(study: Study, work: Work, attempt: Attempt) -> Batch:
    command, share = attempt.command, cached_share(study, attempt.command)
    step_tokens = limits_of(study, command)[TOKENS] * int(command.number(DATA) or 1)
    # What matters is how much is read while each answer gains one token.
    step_tokens = round(step_tokens / drafting_of(study, command).tokens)
    # Answers cannot begin faster than prompts are read.
    fed = step_tokens * work.means.answer / (work.means.prompt * (1 - share) + work.means.answer)
    in_flight = study.traffic.in_flight(attempt.load)
    return Batch(max(1, int(min(in_flight, most_sequences(study, command), fed))), step_tokens, share)


def _running(study: Study, work: Work, attempt: Attempt) -> float:
    room = (cache_tokens(study, attempt.command) or math.inf) / request_cache(study, attempt.command)
    return max(1, min(_batch(study, work, attempt).running, room))


def _first_tokens(study: Study) -> int:
    objective = study.spec.objective
    axes = (objective.latency, *(slo.axis for slo in objective.slos))
    return max((axis.requests_needed for axis in axes if axis.measure == "ttft"), default=0)


def _arrivals_per_s(study: Study, work: Work, load: float) -> float:
    if study.spec.load_kind == "rate":
        return load
    span_s = (work.slots[-1].arrival or 0) - (work.slots[0].arrival or 0)
    return load * max(len(work.slots) - 1, 1) / max(span_s, 1e-3)


def _arrivals(study: Study, work: Work, attempt: Attempt) -> int:
    """The same for every setting, since a burst that only one of them met would decide between them."""
    assert work.window_s
    usual = work.window_s * _arrivals_per_s(study, work, attempt.load)
    wanted = max(_FEWEST_ARRIVALS, usual, min(_first_tokens(study), _PATIENCE * usual))
    fresh = min(math.ceil(wanted) * (LONGER if attempt.purpose == "headroom" else 1), _MOST_FRESH)
    return max(fresh, work.sample_for(attempt.purpose)[1])


def _token_s(study: Study, work: Work, attempt: Attempt) -> float:
    """The guess, corrected by the latest window of the same trial, or else of the same kind of engine."""
    guess, own = _guessed_token_s(study, work, attempt), family(attempt.command)
    kin = [
        (each.point == attempt.point, each, seen)
        for each in (*study.trials, *study.checks)
        if each.observed and each.observed.window and (seen := each.observed.metrics.tpot.mean)
        if family(each.command) == own
    ]
    if not kin:
        return guess
    _, other, seen = max(reversed(kin), key=lambda each: each[0])
    return guess * seen / _guessed_token_s(study, work, other)


def _guessed_token_s(study: Study, work: Work, attempt: Attempt) -> float:
    """Under arrivals, a step is stretched by the share of the time that tokens take, until the batch is full."""
    pace, means, drafting = work.pace, work.means, drafting_of(study, attempt.command)
    faster = drafting.tokens / drafting_of(study, study.spec.baseline).tokens
    verifying_s = (pace.token_s * (1 + drafting.drafts) + pace.sequence_s) / drafting.tokens - pace.token_s
    pace = replace(pace, step_s=pace.step_s / faster, sequence_s=verifying_s)
    most = _batch(study, work, attempt).running
    full = most * pace.request_s(means, most) / means.answer
    if not study.traffic.has_arrivals:
        return full
    spare = 1 - _arrivals_per_s(study, work, attempt.load) * pace.request_s(means, math.inf)
    return min(full, pace.step_s / max(spare, 0.1))
