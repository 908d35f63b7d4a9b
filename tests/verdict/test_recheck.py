"""What a check concludes, through the real loop on the simulated pool."""

from functools import cache

import pytest
from simulated.engine import Mishap
from simulated.levers import HEAD, LEVER_SCENARIOS
from simulated.pool import Simulation
from simulated.scenarios import CHAT, QUIET, seeking_capacity, upgraded, with_worth

from autotune.core.outcome import Failure
from autotune.core.recheck import DeadFlag
from autotune.core.study import Study
from autotune.planner.recheck import next_attempt
from autotune.report.check import check_summary
from autotune.tuner.recheck_terms import spec_of_check
from autotune.verdict.judge import judge
from autotune.verdict.recheck import conclude

TRIP = Failure("unsafe", "host memory", "Available memory was under the floor.")
CRASH = Failure("failed", "crash", "The engine died.")


@cache
def study_of(worth):
    return Simulation(with_worth({16: worth})).run()


def check(before, after, seed=1, **keywords):
    return Simulation(with_worth({16: after}), seed, checked=study_of(before), **keywords).run()


def is_ours(attempt):
    return attempt.command.get("block-size") == 16


def test_a_large_gain_that_holds_takes_two_launches_and_a_burst():
    done = check(2, 2)
    summary = check_summary(done)
    assert (summary["stands"], summary["finding"], summary["launches"]) == (True, "gain", 2)
    assert summary["gain"]["ratio"] == pytest.approx(2, rel=0.1)
    assert [each.purpose for each in done.checks] == ["round", "round", "burst"]


def test_a_slight_gain_takes_more_rounds_and_gets_an_interval():
    conclusion = conclude(check(1.12, 1.12))
    assert conclusion.finding == "gain"
    assert conclusion.rounds > 1
    assert conclusion.gain.is_above(1)


@pytest.mark.parametrize("after", [1, 0.7])
def test_a_gain_that_is_gone_never_stands_and_never_falls_in_one_round(after):
    conclusions = [conclude(check(2, after, seed)) for seed in range(12)]
    assert {each.finding for each in conclusions} <= {"no gain", "unproven"}
    assert min(each.rounds for each in conclusions) == 2


def test_one_lucky_round_that_shows_little_of_the_gain_is_not_believed():
    def mishaps(attempt):
        return Mishap(slowness=1.3) if attempt.baseline and attempt.purpose == "round" and not attempt.round else None

    assert not conclude(check(2, 1, mishaps=mishaps)).is_favourable


def test_sides_take_turns_to_go_first_on_launches_of_their_own():
    rounds = [each for each in check(1.12, 1.03).checks if each.purpose == "round" and not each.failure]
    assert [each.baseline for each in rounds[:4]] == [True, False, False, True]
    assert len({each.launch for each in rounds}) == len(rounds)


def test_a_trip_counts_at_once_and_a_crash_the_second_time():
    tripped = check(2, 2, mishaps=lambda attempt: Mishap(in_pass=TRIP) if attempt.purpose == "burst" else None)
    crashed = check(2, 2, mishaps=lambda attempt: Mishap(at_start=CRASH) if is_ours(attempt) else None)
    assert [(conclude(each).finding, len(each.launches)) for each in (tripped, crashed)] == [("fails", 2), ("fails", 3)]


def test_a_baseline_that_no_longer_starts_leaves_the_recommendation_standing():
    done = check(2, 2, mishaps=lambda attempt: None if is_ours(attempt) else Mishap(at_start=TRIP))
    assert (conclude(done).finding, len(done.launches)) == ("baseline unfit", 2)


def test_a_command_that_was_kept_takes_one_launch():
    done = check(1, 1)
    assert (conclude(done).finding, len(done.launches)) == ("runs", 1)


def test_a_change_that_is_dead_needs_no_launch():
    study = study_of(2)
    dead = (DeadFlag("block-size", "This vLLM has no flag --block-size."),)
    done = Study("check", spec_of_check(study, judge(study), study.spec, dead))
    assert (next_attempt(done), check_summary(done)["finding"]) == (None, "dead flags")


def test_a_killed_check_goes_on_to_the_same_conclusion():
    for steps in range(2, 24, 3):
        simulation = Simulation(with_worth({16: 2}), checked=study_of(2))
        simulation.run(kill_after=steps)
        assert conclude(simulation.run()).finding == "gain"


def test_drafts_that_a_new_engine_corrupts_fall_at_once():
    few = next(each for each in LEVER_SCENARIOS if each.name == "moe-drafts-lose")
    few = few.but(engine=QUIET | {"experts_s": 0, "step_s": 0.02, "acceptance": HEAD})
    study = Simulation(few).run()

    def corrupt(engine, command):
        return few.but(engine={"drafts": engine.drafts, "damage": 0.3 * bool(engine.drafts)}).engine

    summary = check_summary(Simulation(upgraded(few, varied=corrupt), checked=study).run())
    assert (summary["stands"], summary["launches"]) == (False, 2)
    assert "drift of its answers" in summary["summary"]


@pytest.mark.full
def test_a_capacity_holds_on_a_quicker_engine_and_not_on_a_slower():
    scenario = seeking_capacity(CHAT.but(engine=QUIET))
    study = Simulation(scenario).run()
    quicker, slower = upgraded(scenario), upgraded(scenario, token_s=1.6 * CHAT.engine.token_s)
    checks = [Simulation(each, checked=study).run() for each in (quicker, slower)]
    assert [conclude(each).finding for each in checks] == ["baseline unfit", "misses"]
    assert all(each.purpose in ("headroom", "burst") for each in checks[0].checks)
