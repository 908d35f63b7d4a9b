"""The plan that a user sees: once before the first launch, and again when that has fixed the work."""

import math
from collections.abc import Sequence
from statistics import fmean

from autotune.engine.live import LIVE_FLAGS, SEQS, TOKENS
from autotune.guard.budget import Accountant
from autotune.replay.calls import DEFAULT_MAX_TOKENS
from autotune.study.bench import Shop
from autotune.study.clock import Clock
from autotune.study.record import Record
from autotune.study.space import Space, describe_space, size
from autotune.study.spec import Setup
from autotune.units import count, format_duration, format_size

Rows = list[tuple[str, str]]
_MANY_LAUNCHES = 100
_LATER = "chosen after the first launch"
_GOALS = {
    "throughput": "throughput, then the lowest {} within 3% of the best",
    "latency": "the lowest {}",
    "knee": "the knee of throughput against {}",
}


def outline(shop: Shop, presets: Space, left_out: Sequence[str]) -> Rows:
    """`presets` and `left_out` are as far as can be told before a launch."""
    record, accountant = shop.record, shop.accountant
    spec, workload = record.spec, record.spec.workload
    timing = f"over {format_duration(workload.span_s)}" if workload.span_s else "untimed"
    rows = [
        ("Workload", f"{workload.path}: {count(workload.requests, 'request')}, {workload.format}, {timing}"),
        ("Engine", f"vLLM {spec.engine_version} on {spec.hardware}"),
        ("Baseline", spec.baseline.shell()),
        ("Goal", _GOALS[spec.rule.goal].format(spec.rule.latency.words)),
        ("Limits", ", ".join(map(str, spec.rule.limits)) or "none"),
        ("Guard", _guard(record, accountant)),
        ("Store", f"{record.store.database}, seed {spec.seed}"),
    ]
    if spec.allow_lossy:
        rows.append(
            ("Quality", f"answers may drift {spec.rule.max_drift:.1%} from the baseline's, beyond its own noise")
        )
    if seats := [seat.name for seat in shop.placement.seats if seat.name]:
        shared = accountant.machine.launches > 1
        share = f"; each has {format_size(accountant.machine.room(spec.floor))} of its host's memory" if shared else ""
        rows.append(("Places", f"{count(len(seats), 'launch')} at once, on {' and '.join(seats)}{share}"))
    if record.setup:
        return rows
    bound = spec.max_tokens or DEFAULT_MAX_TOKENS
    pilot = f"from the workload, else from a pilot of at most {bound:,} tokens an answer"
    rows += [
        ("Search", "; ".join(describe_space(spec.space)) or f"{SEQS} and {TOKENS}, with ranges {_LATER}"),
        *([("Presets", "; ".join(describe_space(presets)))] if presets else []),
        *(("Left out", text) for text in left_out),
        *([] if spec.presets else [("Left out", "every other flag; --preset all adds those that could help")]),
        ("Loads", _loads(record, spec.loads) or _LATER),
        ("Requests", f"{spec.requests:,} a trial" if spec.requests else _LATER),
        ("Answers", f"{spec.output_tokens:,} tokens" if spec.output_tokens else pilot),
    ]
    clock = Clock(record, accountant.shape)
    return [
        *rows,
        ("Time", f"{_time(shop, clock, spec.rounds > 0, False, presets)} (a guess until the first launch is timed)"),
    ]


def detail(shop: Shop, setup: Setup, confirming: bool, live: bool) -> Rows:
    record = shop.record
    spec, clock = record.spec, Clock(record)
    prompts = fmean(slot.prompt_tokens for slot in setup.slots)
    cache = f"; the KV cache holds {setup.kv_tokens:,} tokens" if setup.kv_tokens else ""
    more = " (more for a close call)" if spec.second_look else ""
    rounds = f"{count(spec.rounds, 'round')} against the baseline{more}, then a burst"
    if not spec.rounds:
        rounds = "skipped by --confirm 0, so the verdict will be unconfirmed"
    elif not confirming:
        rounds = (
            f"{count(spec.rounds, 'round')} would take about {format_duration(clock.confirmation_s())}, which the "
            "budget cannot hold beside the search, so the verdict will be unconfirmed"
        )
    return [
        ("Search", f"{'; '.join(describe_space(setup.space))} ({size(setup.space):,} settings)"),
        *(("Left out", text) for text in setup.left_out),
        ("Loads", _loads(record, setup.loads)),
        (
            "Requests",
            f"{len(setup.slots):,} a trial, with prompts of {prompts:,.0f} tokens on average{cache}",
        ),
        ("Answers", setup.lengths),
        ("Launches", "batch limits are lowered in the running engine" if live else "one for each setting"),
        ("Confirm", rounds),
        ("Time", f"{_time(shop, clock, confirming, live, {})}; a launch takes {format_duration(clock.launch_s())}"),
    ]


def _guard(record: Record, accountant: Accountant) -> str:
    spec, machine = record.spec, accountant.machine
    text = f"stops a trial below {format_size(spec.floor)} of available memory (now {format_size(machine.available)})"
    text += f", or after {format_duration(spec.stall_timeout)} without progress"
    return text + ("; the engine's memory is host RAM" if spec.unified else "")


def _loads(record: Record, loads: tuple[float, ...]) -> str:
    return ", ".join([*(f"{load:g}" for load in loads[:-1]), *(str(record.load_of(top)) for top in loads[-1:])])


def _time(shop: Shop, clock: Clock, confirming: bool, live: bool, presets: Space) -> str:
    record = shop.record
    spec, setup = record.spec, record.setup
    loads = (setup.loads if setup else spec.loads) or (1, 1, 1)
    space = setup.space if setup else spec.space
    trials = min(((size(space) if space else 12) * size(presets) + 1) * len(loads), spec.trials or math.inf)
    left = max(
        0,
        trials - sum(trial.outcome.state != "invalid" or not spec.trials for trial in record.binding_trials),
    )
    launches = math.ceil(left / len(loads))
    if live:
        launches = min(launches, size({name: values for name, values in space.items() if name not in LIVE_FLAGS}))
    seconds = (launches * clock.launch_s() + left * fmean(map(clock.pass_s, loads))) / len(shop.placement.seats)
    seconds += clock.confirmation_s() if confirming else 0
    if not seconds:
        return "nothing is left to measure"
    if spec.budget_s is None:
        if launches > _MANY_LAUNCHES:
            return "until the front stops improving, which in so large a space takes many launches; set a --budget"
        return f"up to about {format_duration(seconds)}, with no --budget"
    seconds = min(seconds, max(0, spec.budget_s - record.spent_s))
    return f"about {format_duration(seconds)}, within a budget of {format_duration(spec.budget_s)}"
