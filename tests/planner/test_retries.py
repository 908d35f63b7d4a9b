"""Which measurements stand, and which are made again."""

import random
from dataclasses import replace

import pytest
from made_up import attempt_of, made_up_study, measured, with_trial

from autotune.planner.retries import reviewed
from autotune.replay.calls import Slot
from autotune.replay.metrics import Timing


def answers(scale, seed):
    chance = random.Random(seed)
    timings = (
        Timing(line, 0, 0, 1, 1, 10, round(scale * (50 + line) * chance.uniform(0.7, 1.3))) for line in range(64)
    )
    return replace(measured(100, 1), timings=tuple(timings))


def review(study, result):
    return reviewed(study, attempt_of(study, max_num_seqs=4).ended(result, None))


@pytest.mark.parametrize(("scale", "words"), [(1, None), (0.8, "shorter"), (1.3, "longer")])
def test_answers_that_end_by_themselves_must_be_as_long_as_the_baselines(scale, words):
    study = made_up_study()
    study = replace(study, work=replace(study.work, slots=(Slot(0, 1, 10, 10, natural=True),)))
    study = with_trial(study, answers(1, seed=0))
    failures = [review(study, answers(scale, seed)).failure for seed in range(1, 20)]
    assert all(words in failure.reason if words else failure is None for failure in failures)


@pytest.mark.parametrize(("seconds", "state"), [(20, "interrupted"), (3600, "complete")])
def test_a_kernel_that_was_compiled_spoils_only_a_short_pass(seconds, state):
    assert review(made_up_study(), replace(measured(100, 1, duration_s=seconds), compiled=True)).state == state
