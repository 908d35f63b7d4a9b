"""A failure rules out only what it proves."""

from dataclasses import replace

import pytest
from made_up import BASELINE, attempt_of, made_up_study, with_trial

from autotune.core.launch import LaunchRecord
from autotune.core.outcome import Failure
from autotune.engine.live import SEQS, TOKENS
from autotune.engine.logs import Bound
from autotune.engine.memory import SHARE
from autotune.verdict.exclusions import ruled_out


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
    trip = Failure("unsafe", "host memory", "Floor.", at_start)
    study = with_trial(made_up_study(), trip, 8, max_num_seqs=32, max_num_batched_tokens=512)
    assert bool(ruled_out(study, BASELINE.with_settings(flags), load)) == barred


@pytest.mark.parametrize(
    ("seqs", "share", "barred"), [(40, 0.5, False), (41, 0.5, True), (41, 0.4, True), (41, 0.8, False)]
)
def test_a_bound_holds_only_at_the_memory_share_where_it_was_learnt_or_below(seqs, share, barred):
    failure = Failure("failed", "settings", "Too many.", True, bound=Bound(SEQS, high=40))
    study = with_trial(made_up_study(), failure, max_num_seqs=256, gpu_memory_utilization=0.5)
    assert bool(ruled_out(study, BASELINE.with_settings({SEQS: seqs, SHARE: share}), 1)) == barred


def test_a_trip_in_a_live_trial_is_blamed_on_the_launch_and_not_on_the_low_limits():
    study, host = made_up_study(), BASELINE.with_settings({SEQS: 256})
    trial = replace(attempt_of(study, 8, max_num_seqs=4), live=True).ended(
        Failure("unsafe", "host memory", "Floor."), 0
    )
    study = study.with_entries([LaunchRecord(number=0, command=host), trial])
    assert [bool(ruled_out(study, BASELINE.with_settings({SEQS: n}), 8)) for n in (4, 64, 256)] == [False, False, True]


@pytest.mark.parametrize(("tokens", "excluded"), [(8192, True), (256, False)])
def test_a_default_that_broke_a_bound_is_not_launched_again(tokens, excluded):
    failure = Failure("failed", "settings", "Too many.", at_start=True, bound=Bound("max-num-seqs", high=358))
    study = with_trial(made_up_study(), failure)
    assert bool(ruled_out(study, study.command_for({"max-num-batched-tokens": tokens}), 1)) is excluded
