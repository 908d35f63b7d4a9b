"""When a trial is not started, or not finished."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import SITE, attempt_of, limited, made_up_study, measured, with_trial

from autotune.core.objective import Axis
from autotune.engine.live import USUAL_LIMITS
from autotune.planner.search.pruning import memory_runs_out, objection, stop_rule
from autotune.planner.search.space import SearchSpace
from autotune.replay.metrics import Timing
from autotune.runner.passes import at_least, why_stop
from autotune.units import GIB


def test_a_load_is_skipped_only_if_the_fall_so_far_would_cross_the_floor():
    steps = [(0, 10 * GIB), (4, 9 * GIB), (16, 6 * GIB)]
    assert memory_runs_out(steps, 32, 3 * GIB) == 2 * GIB
    assert memory_runs_out(steps, 20, 3 * GIB) is None
    assert memory_runs_out([(0, 4 * GIB), (4, 4 * GIB)], 256, 3 * GIB) is None


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.floats(0.01, 100), min_size=1, max_size=40), st.integers(0, 40), st.sampled_from([None, 50, 95, 100])
)
def test_the_early_bound_never_exceeds_the_final_figure(values, done, percentile):
    timings = [Timing(1, 0, 0, value, value, 1, 1) for value in values]
    final = np.mean(values) if percentile is None else np.percentile(values, percentile)
    assert at_least(Axis("e2e", percentile), timings[:done], len(values)) <= final * (1 + 1e-9)


def in_turn(seconds, number):
    return tuple(Timing(n, n * seconds, 0, seconds, seconds, 1, 1) for n in range(number))


def test_only_a_long_and_clearly_beaten_trial_is_stopped():
    study = with_trial(made_up_study(), replace(measured(10, 1), timings=in_turn(1, 40)))
    trial = attempt_of(study, max_num_seqs=8)
    rule = stop_rule(study, trial)
    assert "far behind trial 0" in why_stop(rule, in_turn(3, 12), 40)
    assert why_stop(rule, in_turn(1.1, 12), 40) is None
    assert why_stop(rule, in_turn(3, 39), 40) is None
    assert stop_rule(study, attempt_of(study)) is None
    assert "over its limit" in why_stop(stop_rule(study.judged_by(limited("ttft.p95<=1s")), trial), in_turn(2, 12), 40)


def test_a_rival_that_fell_behind_stops_nothing():
    """Its time per token is low only because it kept requests waiting."""
    study = made_up_study(load_kind="rate", objective=limited(latency="tpot.p95"))
    study = with_trial(study, replace(measured(10, 0.01, kept_up=False), timings=in_turn(9, 40)))
    finished = [Timing(n, n, 0, 0.1, 1, 1, 10) for n in range(12)]
    assert why_stop(stop_rule(study, attempt_of(study, max_num_seqs=8)), finished, 40) is None


@pytest.mark.parametrize(
    ("flags", "stopped"),
    [
        ({"block_size": 16}, False),
        ({"max_num_seqs": 4}, True),
        ({"max_num_seqs": 16}, False),
        ({"max_num_seqs": 4, "data_parallel_size": 4}, False),
    ],
)
def test_requests_that_only_queue_are_not_counted_as_progress(flags, stopped):
    def waves(size, seconds, number):
        ends = [(n // size + 1) * seconds for n in range(number)]
        return tuple(Timing(n, 0, 0, end, end, 1, 1) for n, end in enumerate(ends))

    study = with_trial(made_up_study(loads=(16,)), replace(measured(10, 3), timings=waves(16, 3, 32)), 16)
    assert bool(why_stop(stop_rule(study, attempt_of(study, 16, **flags)), waves(4, 1.5, 12), 32)) == stopped


def test_loads_past_saturation_are_skipped():
    study = made_up_study(loads=(4, 8, 16))
    for load in (4, 8):
        study = with_trial(study, measured(100 + load / 8, load, duration_s=60), load, max_num_seqs=4)
    skipped = objection(SearchSpace(study, SITE), attempt_of(study, 16, max_num_seqs=4), None)
    assert "saturated at load 8" in skipped.reason


@pytest.mark.parametrize(("largest_step", "skipped"), [(300, True), (600, False), (None, False)])
def test_a_limit_that_no_step_reaches_is_not_measured_again(largest_step, skipped):
    study = made_up_study(loads=(4,))
    study = with_trial(study, replace(measured(1, 1, duration_s=60), largest_step=largest_step), 4)
    engine = replace(study.launches[0], limits=USUAL_LIMITS, ended=False)
    found = objection(
        SearchSpace(study.with_entries([engine]), SITE), attempt_of(study, 4, max_num_batched_tokens=512), engine
    )
    assert bool(found and "differs from trial 0 only" in found.reason) == skipped
