"""The space, what failures teach, and when the search stops."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import BASELINE, add_trial, measured, memory_record

from autotune import InputError
from autotune.engine.flags import FlagSpec
from autotune.engine.live import SEQS, TOKENS
from autotune.engine.logs import Bound
from autotune.guard.budget import Accountant
from autotune.guard.machine import described_machine
from autotune.predict import Job, Limits, StepCost, simulate
from autotune.replay.calls import Slot
from autotune.replay.metrics import Timing, spread
from autotune.runner.outcome import PENDING, Outcome
from autotune.study.hopeless import at_least, why_skip, why_stop
from autotune.study.lessons import headroom_runs_out, ruled_out
from autotune.study.pace import Pace, Sizing
from autotune.study.rule import Axis, Rule
from autotune.study.search import Search
from autotune.study.space import default_space, parse_space
from autotune.units import GIB

FLAGS = dict.fromkeys(
    [SEQS, TOKENS, "gpu-memory-utilization", "enable-prefix-caching", "no-enable-prefix-caching", "compilation-config"],
    FlagSpec(),
)
WIDE = {SEQS: (2, 4, 8, 16, 32, 64), TOKENS: (64, 128, 256, 512, 1024)}


def search_of(record):
    return Search(record, Accountant(described_machine("h100"), 0, None), 100)


def run(record, outcome_of, live=False, most=999):
    search = search_of(record)
    while len(record.trials) < most and not search.converged() and (trial := search.next(live, lambda _: live)):
        objection = search.objection(trial)
        record.trials.append(replace(trial, outcome=objection or outcome_of(trial), launch=None if objection else 0))
    return search


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("max_num_seqs=64,4,16,4", (4, 16, 64)),
        ("--max-num-batched-tokens=300..2K", (300, 512, 1024, 2048)),
        ("max-num-seqs=2..5", (2, 3, 4, 5)),
        ("gpu-memory-utilization=0.5..0.9", (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9)),
        ("enable-prefix-caching=true,False", (True, False)),
        ('compilation-config={"a":[1,2]},{"a":[3]}', ('{"a":[1,2]}', '{"a":[3]}')),
    ],
)
def test_values_and_ranges(text, values):
    assert list(parse_space([text], FLAGS).values()) == [values]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-model-len=1024,2048", "never tuned"),
        ("swap-space=4,8", "kv-offloading-size"),
        ("max-num-seq=4", "Did you mean --max-num-seqs"),
        ("max-num-seqs", "no values"),
        ("max-num-seqs=9..2", "not a range"),
        ("max-num-seqs=4,,8", "empty value"),
        ("max-num-seqs=0,8", "whole number"),
        ("max-num-seqs=true", "max-num-seqs"),
    ],
)
def test_a_bad_space_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        parse_space([text], FLAGS | {SEQS: FlagSpec("one")})


def test_the_default_space_follows_the_workload_and_the_cache():
    roomy, tight = default_space((16, 256), 4000, 10_000), default_space((16, 256), 40, 20)
    assert (max(roomy[SEQS]), max(roomy[TOKENS])) == (256, 32768)
    assert (max(tight[SEQS]), max(tight[TOKENS])) == (32, 1024)


def test_a_tight_budget_narrows_the_loads_and_a_pass_still_fills_the_highest():
    slots = [Slot(0, 1, 100, 32)]
    roomy, tight = (Sizing(Pace(0.045, 0.003), slots, 30, budget) for budget in (10 * 3600, 420))
    assert roomy.concurrencies(300, None) == (16, 64, 256)
    assert max(loads := tight.concurrencies(300, None)) < 64
    assert tight.requests("concurrency", loads, 0, 1000) >= 2 * max(loads)


def test_a_small_space_is_covered_once_after_the_baseline():
    record = memory_record(space={SEQS: (4, 256), TOKENS: (128, 512)}, loads=(1, 8))
    run(record, lambda trial: measured(trial.load, trial.load))
    assert [(trial.baseline, trial.load) for trial in record.trials[:2]] == [(True, 1), (True, 8)]
    points = [(*trial.settings.values(), trial.load) for trial in record.trials[2:] if trial.launch is not None]
    assert sorted(points) == [(*each, load) for each in [(4, 128), (4, 512), (256, 512)] for load in (1, 8)]
    assert [trial.settings for trial in record.trials if trial.outcome.state == "invalid"] == [{SEQS: 256, TOKENS: 128}]


def test_the_seed_decides_the_order():
    def order(seed):
        record = memory_record(space={"block-size": (16, 32, 64, 128), "stream-interval": (1, 2, 3)}, seed=seed)
        run(record, lambda _: measured(1, 1))
        return [trial.settings for trial in record.trials]

    assert order(1) == order(1) != order(2)


def test_a_flat_space_is_left_early():
    record = memory_record(space={"block-size": range(1, 20), "stream-interval": range(1, 20)})
    run(record, lambda _: measured(1, 1))
    assert len(record.trials) < 25


def simulated(trial, slots, cost=StepCost(0.02, 0.0002)):  # noqa: B008
    limits = Limits(trial.command.get(SEQS), trial.command.get(TOKENS))
    job = Job([slot.prompt_tokens for slot in slots], [slot.output_tokens for slot in slots], concurrency=trial.load)
    forecast = simulate(job, limits, cost)
    speed = forecast.steady_tokens_per_s or forecast.overall_tokens_per_s
    spreads = {name: spread(list(getattr(forecast, name))) for name in ("ttft", "tpot", "e2e")}
    return measured(speed, 1, overall_tokens_per_s=forecast.overall_tokens_per_s, duration_s=1, **spreads)


def test_the_model_leads_to_the_best_settings_in_steps():
    slots = [Slot(n, n, 50 + 7 * (n % 9), 20 + n % 11) for n in range(128)]
    record = memory_record(BASELINE.with_settings({SEQS: 2, TOKENS: 64}), WIDE, (4, 16, 64), slots)
    search = run(record, lambda trial: simulated(trial, slots), live=True, most=9)
    assert search.guide.trusted
    assert (record.verdict().winner.settings[SEQS], record.verdict().winner.load) == (64, 64)
    sequences = [min(trial.load, trial.settings[SEQS]) for trial in record.trials]
    assert all(now <= 4 * max(sequences[:at]) for at, now in enumerate(sequences) if at)


def test_a_model_that_keeps_missing_is_dropped():
    slots = [Slot(n, n, 50, 20) for n in range(16)]
    record = memory_record(BASELINE.with_settings({SEQS: 2, TOKENS: 64}), WIDE, (4,), slots)
    wild = itertools.cycle([0.01, 0.5, 0.002, 0.1])
    search = run(record, lambda trial: simulated(trial, slots, StepCost(next(wild), 1e-5)), live=True, most=8)
    assert len(record.trials) == 8
    assert not search.guide.trusted


@pytest.mark.parametrize(
    ("at_start", "flags", "load", "barred"),
    [
        (True, {SEQS: 64, TOKENS: 512}, 1, True),
        (True, {SEQS: 32, TOKENS: 512, "stream-interval": 4}, 1, True),
        (True, {SEQS: 64, TOKENS: 256}, 1, False),
        (True, {SEQS: 64, TOKENS: 512, "kv-cache-dtype": "fp8"}, 1, False),
        (False, {SEQS: 64, TOKENS: 512}, 8, True),
        (False, {SEQS: 64, TOKENS: 512}, 4, False),
    ],
)
def test_a_trip_rules_out_what_is_at_least_as_demanding(at_start, flags, load, barred):
    record = memory_record()
    add_trial(record, Outcome("unsafe", "Floor.", at_start), 8, max_num_seqs=32, max_num_batched_tokens=512)
    assert bool(ruled_out(BASELINE.with_settings(flags), load, record.trials)) == barred


def test_after_a_trip_no_launch_is_made_larger_than_its_trial_needs():
    record = memory_record(space=WIDE)
    trial = add_trial(record, PENDING, max_num_seqs=4, max_num_batched_tokens=128)
    assert search_of(record).host_for(trial).settings == {SEQS: 64, TOKENS: 1024}
    add_trial(record, Outcome("unsafe", "Floor.", True), max_num_seqs=64, max_num_batched_tokens=1024)
    assert search_of(record).host_for(trial) == trial


def test_a_bound_is_learnt_from_an_error():
    record = memory_record()
    add_trial(record, Outcome("failed", "Too many.", True, bound=Bound(SEQS, high=40)))
    assert [bool(ruled_out(BASELINE.with_settings({SEQS: n}), 1, record.trials)) for n in (40, 41)] == [False, True]


def test_a_load_is_skipped_only_if_the_fall_so_far_would_cross_the_floor():
    steps = [(0, 10 * GIB), (4, 9 * GIB), (16, 6 * GIB)]
    assert headroom_runs_out(steps, 32, 3 * GIB) == 2 * GIB
    assert headroom_runs_out(steps, 20, 3 * GIB) is None
    assert headroom_runs_out([(0, 4 * GIB), (4, 4 * GIB)], 256, 3 * GIB) is None


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.floats(0.01, 100), min_size=1, max_size=40), st.integers(0, 40), st.sampled_from([None, 50, 95, 100])
)
def test_the_early_bound_never_exceeds_the_final_figure(values, done, percentile):
    timings = [Timing(1, 0, 0, value, value, 1, 1) for value in values]
    final = np.mean(values) if percentile is None else np.percentile(values, percentile)
    assert at_least(Axis("e2e", percentile), timings[:done], len(values)) <= final * (1 + 1e-9)


def test_only_a_long_and_clearly_beaten_trial_is_stopped():
    def timings(seconds, number):
        return tuple(Timing(n, n * seconds, 0, seconds, seconds, 1, 1) for n in range(number))

    record = memory_record()
    rival = add_trial(record, replace(measured(10, 1), timings=timings(1, 40)))
    trial = replace(rival, baseline=False, outcome=PENDING)
    assert "far behind trial 0" in why_stop(record.field, trial, timings(3, 12), 40, False)
    assert why_stop(record.field, trial, timings(1.1, 12), 40, False) is None
    assert why_stop(record.field, trial, timings(3, 39), 40, False) is None
    assert why_stop(record.field, replace(trial, baseline=True), timings(3, 12), 40, False) is None
    limited = record.judged_by(Rule("throughput").changed(None, None, "ttft.p95<=1s"))
    assert "over its limit" in why_stop(limited.field, trial, timings(2, 12), 40, False)


@pytest.mark.parametrize(
    ("flags", "stopped"),
    [({}, False), ({SEQS: 4}, True), ({SEQS: 16}, False), ({SEQS: 4, "data-parallel-size": 4}, False)],
)
def test_requests_that_only_queue_are_not_counted_as_progress(flags, stopped):
    def waves(size, seconds, number):
        ends = [(n // size + 1) * seconds for n in range(number)]
        return tuple(Timing(n, 0, 0, end, end, 1, 1) for n, end in enumerate(ends))

    record = memory_record(loads=(16,))
    rival = add_trial(record, replace(measured(10, 3), timings=waves(16, 3, 32)), load=16)
    command = BASELINE.without(SEQS).with_settings(flags)
    trial = replace(rival, baseline=False, outcome=PENDING, command=command)
    assert bool(why_stop(record.field, trial, waves(4, 1.5, 12), 32, False)) == stopped


def test_loads_past_saturation_are_skipped():
    record = memory_record(loads=(4, 8, 16))
    for load in (4, 8):
        trial = add_trial(record, measured(100 + load / 8, load, duration_s=60), load, max_num_seqs=4)
    assert "saturated at load 8" in why_skip(record.field, replace(trial, load=16))
