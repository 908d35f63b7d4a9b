"""One answer to what limits a workload, which agrees with the trials."""

import json
from dataclasses import replace

import pytest
from inprocess import invoke
from report_studies import add_launch, empty_study, measured

from autotune.core.measurement import Measurement
from autotune.core.outcome import Failure
from autotune.estimates.priors import fills_cache
from autotune.report.bottleneck import bottleneck
from autotune.report.text.verdict import explain

UNSAFE = Failure("unsafe", "host memory", "Available memory fell below the floor.")
LATE = {"client_limited": True, "client_cpu": 0.11, "send_lag_p99": 0.5}
BUSY = {"client_limited": True, "client_cpu": 0.95}


@pytest.fixture
def stored(project):
    return empty_study(project.folder)


def but(outcome, **metrics):
    return replace(outcome, metrics=replace(outcome.metrics, **metrics))


def first(stored, **spec):
    return bottleneck(replace(stored.study, spec=replace(stored.study.spec, **spec)), stored.study.trials[0])


def test_one_trial(stored):
    for limiter, kind, outcome in [
        ("decode", "concurrency", measured(16)),
        ("decode", "concurrency", replace(measured(16), engine=None)),
        ("decode", "concurrency", measured(16, prompt=4000, answer=200, slower=0.5, cache_hit_rate=0.99)),
        ("prefill", "concurrency", measured(16, prompt=4000, answer=5)),
        ("KV capacity", "concurrency", measured(16, preemptions=3)),
        ("KV capacity", "concurrency", but(measured(16, preemptions=3), **BUSY)),
        ("the sequence limit", "concurrency", measured(32)),
        ("the sequence limit", "concurrency", but(measured(24), **LATE)),
        ("decode", "concurrency", but(measured(16, peak_waiting=8), **LATE)),
        ("decode", "concurrency", but(measured(16), **LATE | {"send_lag_p99": 0.06})),
        ("the client", "concurrency", but(measured(16), **LATE)),
        ("the client", "concurrency", but(measured(16), **BUSY)),
        ("the arrival rate", "speed", but(measured(4), kept_up=True)),
        ("decode", "speed", but(measured(4), kept_up=False)),
    ]:
        trial = Measurement(command=stored.study.command_for({"max-num-seqs": 16}), load=16, outcome=outcome)
        study = replace(stored.study, spec=replace(stored.study.spec, load_kind=kind))
        assert bottleneck(study, trial).limiter == limiter


@pytest.mark.parametrize(
    ("ladder", "sessions", "engine"), [(True, None, {"peak_kv_use": 0.85}), (False, 8, {"cache_hit_rate": 0.2})]
)
def test_it_is_the_cache_whenever_the_planner_takes_it_to_be(stored, ladder, sessions, engine):
    stored.append(replace(stored.study.work, ladder=ladder, prefix_sharing=0.9))
    stored.resume_with(workload=replace(stored.study.spec.workload, sessions=sessions))
    add_launch(stored, {"max-num-seqs": 16}, {16: measured(16, **engine)})
    assert fills_cache(stored.study, stored.study.trials[0])
    assert first(stored).limiter == "KV capacity"


def test_it_advises_no_value_that_was_unsafe(stored):
    add_launch(stored, {"max-num-seqs": 4}, {16: measured(16, 4)})
    assert "was not tried" in first(stored).advice
    for seqs in (64, 8):
        add_launch(stored, {"max-num-seqs": seqs}, {16: UNSAFE})
    assert first(stored).advice == "A higher --max-num-seqs was unsafe: --max-num-seqs 8 at 16 in flight (trial 2)."


def test_nor_a_larger_cache_that_was(stored):
    add_launch(stored, {"kv-cache-memory-bytes": 2**34}, {2: measured(2, preemptions=3)})
    add_launch(stored, {"kv-cache-memory-bytes": 2**35}, {2: replace(UNSAFE, at_start=True)})
    assert first(stored).advice == "A larger cache was unsafe: --kv-cache-memory-bytes 32G at start-up (trial 1)."


def test_nor_a_load_that_was(stored):
    add_launch(stored, {"max-num-seqs": 16}, {4: measured(4), 16: UNSAFE})
    assert (first(stored).limiter, first(stored).advice[:24]) == ("decode", "A higher load was unsafe")


def test_a_higher_value_that_missed_a_limit_is_named_with_it(project):
    stored = empty_study(project.folder, slo="tpot.p95<=22ms")
    for seqs in (4, 16):
        add_launch(stored, {"max-num-seqs": seqs}, {16: measured(16, seqs)})
    assert first(stored).limiter == "the sequence limit"
    assert "misses the limits: in trial 1 (--max-num-seqs 16), tpot.p95 was 23.2 ms" in first(stored).advice


def test_a_limit_that_was_raised_to_no_effect_is_not_the_bottleneck(stored):
    add_launch(stored, {"max-num-seqs": 4}, {16: measured(16, 4)})
    add_launch(stored, {"max-num-seqs": 16}, {16: measured(16, 16, slower=3.6)})
    assert first(stored).limiter == "decode"
    assert "gained nothing: trial 1" in first(stored).advice


def test_a_client_that_kept_pace_with_a_faster_trial_is_not_the_bottleneck(stored):
    add_launch(stored, {"max-num-seqs": 16}, {4: but(measured(4), **LATE), 16: measured(16)})
    assert first(stored).limiter == "decode"


def test_arrivals_are_not_said_to_fix_a_throughput_that_flags_changed(stored):
    add_launch(stored, {"max-num-seqs": 16}, {16: but(measured(16), kept_up=True)})
    assert "only lower the latency" in first(stored, load_kind="rate").advice
    add_launch(stored, {"max-num-seqs": 2}, {16: but(measured(16, 2), kept_up=False)}, baseline=True)
    found = first(stored, load_kind="rate")
    assert (found.limiter, found.advice) == (
        "the arrival rate",
        "Slower ones do not: trial 1 (baseline) had 15% of it.",
    )


def test_every_output_names_the_same_one(stored, project):
    add_launch(stored, {"max-num-seqs": 2}, {16: measured(16, 2)}, baseline=True)
    add_launch(stored, {"max-num-seqs": 8}, {16: but(measured(16, 8), **LATE)})
    for command in ("show", "predict"):
        assert json.loads(invoke(project, command, "--json").stdout)["bottleneck"]["limiter"] == "the sequence limit"
    for command in (["show"], ["predict"], ["report", "--out", "-"]):
        text = project.run(*command).stdout if "report" in command else invoke(project, *command).stdout
        assert "the sequence limit" in text
        assert "client was the bottleneck" not in text
    assert any("sent some requests late" in caveat for caveat in explain(stored.study).caveats)


def test_a_ceiling_on_prefill_does_not_make_it_the_limit(stored):
    """Every request waits long for its first token, but only behind the answers of others."""
    result = measured(16, prompt=400, answer=40)
    timings = tuple(replace(each, due=line / 10, ttft=0.3, e2e=1.0) for line, each in enumerate(result.timings))
    add_launch(stored, {"max-num-seqs": 16}, {16: replace(result, timings=timings)})
    found = first(stored)
    assert found.limiter == "prefill and decode"
    assert "most of" not in found.line
    assert dict(found.evidence)["prefill"].endswith("7% to 62%.")


def test_a_higher_load_is_not_blamed_for_the_crash_of_a_flag(stored):
    add_launch(stored, {"max-num-seqs": 16}, {4: measured(4)})
    add_launch(stored, {"max-num-seqs": 64}, {16: Failure("failed", "crash", "The engine died.")})
    assert first(stored).advice.startswith("A higher --max-num-seqs failed")
