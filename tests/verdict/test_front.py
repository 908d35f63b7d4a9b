"""The choice of a point."""

from dataclasses import replace

import pytest
from made_up import limited, made_up_study, measured, with_trial

from autotune.core.outcome import Failure
from autotune.report.text.verdict import explain
from autotune.verdict.front import front
from autotune.verdict.judge import judge


def with_points(study, points):
    for seqs, point in enumerate(points, 1):
        study = with_trial(study, measured(*point), max_num_seqs=seqs)
    return study


def test_the_front_holds_only_feasible_trials_that_nothing_beats():
    study = with_points(made_up_study(objective=limited("e2e.p95<=5s")), [(10, 1), (20, 2), (15, 3), (40, 9), (30, 4)])
    study = with_trial(study, Failure("unsafe", "host memory", "Floor."), max_num_seqs=99)
    assert [trial.number for trial in front(study)] == [0, 1, 4]


@pytest.mark.parametrize(("goal", "chosen"), [("throughput", 2), ("latency", 0), ("knee", 1)])
def test_each_goal_picks_its_point(goal, chosen):
    study = with_points(made_up_study(objective=limited(goal=goal)), [(10, 1), (60, 2), (98, 5), (100, 9)])
    assert judge(study).winner.number == chosen


def test_timed_traffic_is_judged_at_the_recorded_speed_and_its_headroom_is_called_untested():
    study = made_up_study(loads=(0.5, 1, 2, 4), load_kind="speed", objective=limited(goal="latency"))
    study = with_trial(study, measured(10, 3), 1)
    for load, latency, kept_up in [(0.5, 1, True), (1, 2, True), (2, 3, True), (4, 30, False)]:
        study = with_trial(study, measured(10 * load, latency, kept_up=kept_up), load, max_num_seqs=8)
    assert judge(study).winner.load == 1
    assert "sustained 2x the recorded speed. No longer replay" in " ".join(explain(study).details)


def test_a_tie_goes_to_fewer_changed_flags_and_then_to_more_spare_memory():
    study = with_trial(made_up_study(), measured(50, 2))
    study = with_trial(study, measured(100.5, 1), max_num_seqs=8, max_num_batched_tokens=512)
    study = with_trial(study, replace(measured(100.2, 1), lowest_memory=2**31), max_num_seqs=16)
    study = with_trial(study, replace(measured(100, 1), lowest_memory=2**33), max_num_seqs=8)
    assert judge(study).winner.number == 3


def test_with_nothing_feasible_the_nearest_miss_is_shown():
    study = with_points(made_up_study(objective=limited("ttft.p95<=1s")), [(50, 4), (20, 1.5)])
    assert judge(study) is None
    assert "nearest miss is trial 1" in explain(study).details[0]
