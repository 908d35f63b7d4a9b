"""Windows against the long jobs that they stand for, on the simulated engine, whose truth is known."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from simulated.pool import Simulation
from simulated.scenarios import CONSUMER, QUIET, SPARK, Traffic

from autotune.core.objective import Axis
from autotune.engine.live import SEQS, TOKENS
from autotune.replay.calls import Sampling, Slot, make_calls
from autotune.replay.wave import Batch, Lengths, closed_start, timed_start, with_kin
from autotune.workload import Request

CASES = {
    "a full batch": (SPARK, 64),
    "one at a time": (SPARK, 1),
    "small steps": (SPARK.but(baseline={TOKENS: 512}), 32),
    "a queue behind the sequence limit": (SPARK.but(baseline={SEQS: 8}), 64),
    "a full cache": (CONSUMER.but(baseline={}), 48),
    "equal lengths": (SPARK.but(traffic=Traffic(2000, 2500, 1200, 0, 0)), 32),
    "prompts that are always being read": (SPARK.but(traffic=Traffic(2000, 6000, 40)), 64),
    "a rare long answer": (SPARK.but(traffic=Traffic(4096, 200, 30, rare_answer=5000)), 32),
}


def window_of(scenario, load, **options):
    """After one at a lower load, from which the planner learns what a request takes of the cache."""
    loads = tuple(sorted({max(1, load // 4), load}))
    study = Simulation(scenario.but(engine=QUIET)).run(loads=loads, trials=len(loads), rounds=0, **options)
    return study, study.measured[-1].result


@pytest.mark.parametrize("case", CASES)
def test_a_window_of_minutes_agrees_with_the_whole_job(case):
    scenario, load = CASES[case]
    study, result = window_of(scenario, load)
    truth = scenario.truth(study.spec.baseline, load)
    assert result.throughput == pytest.approx(truth.throughput, rel=0.07 if case == "a full cache" else 0.04)
    assert study.latency(result) == pytest.approx(truth.latency, rel=0.12)
    assert result.metrics.duration_s < 600


def test_what_was_not_waited_for_is_called_projected():
    assert window_of(*CASES["a full batch"])[1].window.projected == ("e2e",)
    assert window_of(*CASES["a queue behind the sequence limit"])[1].window.projected == ("ttft", "e2e")


def test_a_number_of_requests_still_means_a_whole_pass():
    _, result = window_of(SPARK, 8, requests=32)
    assert (result.window, result.metrics.completed, result.metrics.cut_off) == (None, 32, 0)


@pytest.mark.parametrize(("seqs", "keeps_up"), [(64, True), (8, False)])
def test_a_window_of_timed_traffic_has_its_pace_and_shows_a_backlog(seqs, keeps_up):
    scenario = SPARK.but(traffic=Traffic(2000, 2500, 600, per_second=0.08), baseline={SEQS: seqs})
    study, result = window_of(scenario, 1)
    assert result.metrics.kept_up is keeps_up
    if keeps_up:
        median = replace(study.spec.objective, latency=Axis("tpot", 50))
        assert result.latency(median.latency) == pytest.approx(
            scenario.truth(study.spec.baseline, 1, median).latency, rel=0.1
        )


def test_a_first_wave_is_a_typical_moment_and_rounds_take_different_ones():
    draw = np.random.default_rng(0)
    sample = [Slot(at, at, 100, int(1 + 200 * draw.lognormal(0, 0.8))) for at in range(1000)]
    waves = [closed_start(sample, Batch(64, 10**6, 0), 20, 50, turn).wave for turn in range(4)]
    assert {len(wave) for wave in waves} == {64}
    assert fmean(slot.age for wave in waves for slot in wave) == pytest.approx(Lengths.of(sample).running_age, rel=0.15)
    assert all(slot.age + slot.output_tokens == sample[slot.index].output_tokens for wave in waves for slot in wave)
    assert len({frozenset(slot.index for slot in wave) for wave in waves}) == 4


@pytest.mark.parametrize("content", ["Why?", [{"type": "text", "text": "Why?"}], None])
def test_a_part_done_request_keeps_its_text_and_gains_filler_at_the_end(content):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
    request = Request(line=1, index=0, messages=messages)
    (call,) = make_calls([request], [Slot(0, 1, 110, 5, age=100)], Sampling())
    first, last = call.body["messages"]
    added = last["content"][-1]["text"] if isinstance(content, list) else last["content"].removeprefix(content or "")
    assert (first, messages[1]["content"], call.body["max_tokens"]) == (messages[0], content, 5)
    assert 90 < len(added.split()) <= 100


def test_requests_that_share_a_prefix_still_find_it_in_a_window():
    def sample(timed):
        slots = [Slot(at, at, 100, 2, arrival=at if timed else None) for at in range(200)]
        return with_kin(slots, {at: at % 50 for at in range(200)})

    assert [slot.index for slot in sample(timed=False)[:5]] == [0, 50, 100, 150, 1]
    start = timed_start(sample(timed=True), Batch(8, 2048, 0.5), 0.1, 0.1, 12, turn=2)
    assert {slot.kin for slot in start.wave} == {slot.kin for slot in start.fresh}
    assert {slot.output_tokens for slot in start.wave} == {1}
