"""What the planner gives a worker beside others."""

from dataclasses import replace

from made_up import SITE, attempt_of, made_up_study, measured, with_trial

from autotune.core.launch import LaunchRecord
from autotune.core.outcome import Failure
from autotune.planner.planner import Planner

PLANNER = Planner(replace(SITE, workers=2, relaunch=True))


def after_one_load(outcome):
    """The baseline is done, and worker `a` has just measured other settings at the lower load."""
    study = made_up_study(loads=(1, 2))
    study = with_trial(with_trial(study, measured(1, 1), 1), measured(2, 1), 2)
    trial = attempt_of(study, 1, max_num_seqs=4)
    return study.with_entries([LaunchRecord(number=2, command=trial.command, worker="a"), trial.ended(outcome, 2)])


def test_a_worker_keeps_its_settings_between_two_loads():
    study = after_one_load(measured(1, 1))
    own, other = (PLANNER.next(study, worker, []) for worker in "ab")
    assert (own.attempt.settings, own.attempt.load, own.host) == ({"max-num-seqs": 4}, 2, None)
    assert other.attempt.settings == {"max-num-seqs": 8}


def test_a_suspect_gets_the_host_to_itself():
    study = after_one_load(Failure("interrupted", "neighbour", "Memory ran short."))
    job = PLANNER.next(study, "a", [])
    assert job.alone
    assert PLANNER.next(study, "b", [job]) is None
