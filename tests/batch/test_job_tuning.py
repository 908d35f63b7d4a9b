"""How a job tunes itself, on simulated engines at users' scale."""

from dataclasses import replace

import pytest
from simulated.job import SimulatedJob, plain_job_s
from simulated.parameters import HYBRID, OWNER
from simulated.scenarios import CLIFF

from autotune.core.outcome import Failure
from autotune.engine.live import SEQS
from autotune.engine.speculation import drafter_of
from autotune.verdict.judge import judge

HEADLESS = OWNER.but(shape=replace(HYBRID, draft_layers=0))


def with_rows(scenario, rows):
    return scenario.but(traffic=replace(scenario.traffic, requests=rows, tells_answers=False))


def commands_that_answered(job):
    return {line["response"]["body"]["choices"][0]["message"]["content"] for line in job.lines if not line["error"]}


@pytest.fixture(scope="module")
def owners():
    return SimulatedJob(OWNER).run()


def test_a_head_is_tried_in_one_relaunch_and_kept(owners):
    verdict = judge(owners.study)
    assert drafter_of(verdict.winner.command)
    assert verdict.drift
    assert not verdict.confirmed
    assert len(owners.study.launches) == 2
    assert owners.world.now < 0.9 * plain_job_s(OWNER)
    assert all(line and not line["error"] for line in owners.lines)


def test_the_pace_and_the_lengths_are_learnt_from_the_real_rows(owners):
    work, engine = owners.study.work, OWNER.engine
    assert work.pace.step_s == pytest.approx(engine.step_s, rel=0.1)
    assert work.pace.token_s == pytest.approx(engine.token_s, rel=0.15)
    assert work.means.answer == pytest.approx(sum(each for _, each in owners.lengths) / 2000, rel=0.15)


def test_the_next_job_starts_from_that_verdict(owners):
    job = SimulatedJob(with_rows(OWNER, 400), earlier=[owners.study]).run()
    assert [each.command for each in job.study.launches] == [judge(owners.study).winner.command]


def test_a_verdict_that_took_the_gate_on_another_engine_is_not_trusted(owners):
    earlier = replace(owners.study, spec=replace(owners.study.spec, engine_version="older"))
    job = SimulatedJob(with_rows(OWNER, 100), earlier=[earlier]).run()
    assert commands_that_answered(job) == {job.study.spec.baseline.key}


@pytest.mark.parametrize("scenario", [with_rows(HEADLESS, 1000), with_rows(OWNER, 40), with_rows(OWNER, 400)])
def test_with_nothing_to_gain_in_time_it_is_a_full_queue(scenario):
    job = SimulatedJob(scenario).run()
    assert len(job.study.launches) == 1
    assert job.world.now < 1.05 * plain_job_s(scenario)


@pytest.mark.full
def test_a_head_that_loses_is_dropped():
    job = SimulatedJob(OWNER.but(engine={"acceptance": (0.05, 0.01, 0, 0, 0)})).run()
    assert [bool(drafter_of(each.command)) for each in job.study.launches] == [False, True, False]


def test_a_command_that_fails_the_gate_answers_no_row():
    damaged = OWNER.but(engine={"varied": lambda engine, command: replace(engine, damage=0.2 * bool(engine.drafts))})
    job = SimulatedJob(damaged).run()
    assert [bool(drafter_of(each.command)) for each in job.study.launches] == [False, True, False]
    assert commands_that_answered(job) == {job.study.spec.baseline.key}


def test_a_low_limit_on_sequences_is_raised():
    job = SimulatedJob(with_rows(HEADLESS, 600).but(baseline={SEQS: 8})).run()
    assert job.study.launches[-1].command.number(SEQS) >= 96


@pytest.mark.full
def test_the_load_comes_down_from_a_cliff():
    assert judge(SimulatedJob(with_rows(CLIFF, 4000)).run().study).load in (24, 32)


def test_memory_that_runs_out_above_some_batch_trips_once():
    def fault(command, batcher):
        return len(batcher.decoding) > 80 and Failure("unsafe", "host memory", "It crossed the floor.")

    job = SimulatedJob(with_rows(HEADLESS, 400), fault=fault).run()
    assert [(each.state, each.load) for each in job.study.trials[:2]] == [("unsafe", 96), ("complete", 48)]
    assert len(job.study.launches) == 2


@pytest.mark.parametrize(("age", "most_launches"), [(0, 4), (200, 10)])
@pytest.mark.parametrize("failure", [Failure("failed", "crash", "It died."), Failure("unsafe", "GPU memory", "Full.")])
@pytest.mark.full
def test_a_row_that_kills_the_engine_costs_a_few_launches_and_no_speed_afterwards(age, most_launches, failure):
    def fault(command, batcher):
        return (
            any(each.number == 201 and batcher.steps - each.since >= age for *_, each in batcher.decoding) and failure
        )

    job = SimulatedJob(with_rows(HEADLESS, 800), fault=fault).run()
    assert [line["custom_id"] for line in job.lines if line["error"]] == ["201"]
    assert len(job.study.launches) <= most_launches
    assert judge(job.study).load >= 96
