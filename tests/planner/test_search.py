"""Which trials the search makes, through the real loop on the simulated pool."""

import itertools
from collections import Counter

import pytest
from made_up import SITE, attempt_of, limited, made_up_study, measured, with_trial
from simulated.engine import Engine, Mishap
from simulated.pool import Simulation
from simulated.scenarios import CONSUMER, FLAG, QUIET, Scenario, Traffic, with_worth

from autotune.core.outcome import Failure
from autotune.engine.live import SEQS, TOKENS
from autotune.planner.launches import host_for
from autotune.planner.search.convergence import settings_to_go
from autotune.planner.search.sampler import tell
from autotune.planner.search.space import SearchSpace
from autotune.planner.search.surrogate import Surrogate
from autotune.verdict.judge import judge

WIDE = {SEQS: (2, 4, 8, 16, 32, 64), TOKENS: (64, 128, 256, 512, 1024)}
LIMITS = Scenario(
    "limits",
    Engine(step_s=0.02, token_s=2e-4),
    Traffic(256, 60, 25, 0.2, 0.2),
    {SEQS: 2, TOKENS: 64},
    options={"space": WIDE, "loads": (4, 16, 64), "requests": 128, "rounds": 0},
)


def searching(space, **options):
    return with_worth({}, engine=QUIET, options={"space": space, "rounds": 0, "requests": 32} | options)


def test_a_small_space_is_covered_once_after_the_baseline():
    study = Simulation(searching({SEQS: (4, 256), TOKENS: (128, 512)}, loads=(1, 8))).run()
    assert [(trial.baseline, trial.load) for trial in study.trials[:2]] == [(True, 1), (True, 8)]
    points = Counter((*each.settings.values(), each.load) for each in study.trials[2:] if each.launch is not None)
    assert points.keys() >= {(*each, load) for each in [(4, 128), (4, 512), (256, 512)] for load in (1, 8)}
    assert set(points.values()) == {1}
    assert [trial.settings for trial in study.trials if trial.state == "invalid"] == [{SEQS: 256, TOKENS: 128}]


def test_the_seed_decides_the_order():
    def order(seed):
        scenario = searching({FLAG: (16, 32, 64, 128), "stream-interval": (1, 2, 3)})
        return [trial.settings for trial in Simulation(scenario, seed).run().trials]

    assert order(1) == order(1) != order(2)


def test_a_flat_space_is_left_early():
    assert len(Simulation(searching({FLAG: range(1, 20), "stream-interval": range(1, 20)})).run().trials) < 25


def test_convergence_follows_the_goal():
    """Latency that falls by 2.5% a setting is progress, though the throughput stands still."""
    space = {FLAG: tuple(range(100))}
    study = made_up_study(space, load_kind="speed", objective=limited(goal="latency"))
    for step in range(30):
        study = with_trial(study, measured(100, 0.975**step), block_size=step)
    assert settings_to_go(study, space)
    assert not settings_to_go(study.judged_by(limited()), space)


def test_every_setting_of_a_large_space_can_be_reached():
    space, seen = {f"flag-{number}": tuple(range(6)) for number in range(6)}, set()
    study = made_up_study(space)
    for step in range(8):
        seen |= {tuple(each.values()) for each in SearchSpace(study, SITE).fresh()}
        study = with_trial(study, measured(1, 1), flag_0=step)
    assert len(seen) > 7000


def test_optuna_sees_a_trial_that_leaves_a_tuned_number_unset():
    study = with_trial(made_up_study(WIDE), measured(100, 1))
    told, _ = tell(study, WIDE, (1,))
    assert told.trials[0].params.keys() == {SEQS, TOKENS, "load"}


def test_the_model_leads_to_the_best_settings_in_steps():
    study = Simulation(LIMITS).run(trials=9)
    assert Surrogate().is_trusted(study, study.spec.baseline)
    assert (judge(study).winner.settings[SEQS], judge(study).winner.load) == (64, 64)
    sequences = [min(trial.load, trial.settings[SEQS]) for trial in study.trials]
    assert all(now <= 4 * max(sequences[:at]) for at, now in enumerate(sequences) if at)


def test_a_model_that_keeps_missing_is_distrusted_also_after_a_resume():
    wild = itertools.cycle([1, 20, 0.1, 6])
    simulation = Simulation(
        LIMITS.but(options={"loads": (4,), "requests": 16}), 0, lambda _: Mishap(slowness=next(wild))
    )
    for _ in range(2):
        study = simulation.run(trials=10)
        assert "predicts these trials badly" in simulation.planner.remarks(study)[0]


def test_under_a_limit_the_trials_go_to_the_loads_that_can_change_the_verdict():
    scenario = searching({FLAG: tuple(range(10))}, loads=(1, 4, 16), trials=16)
    loads = Counter(trial.load for trial in Simulation(scenario).run().trials if not trial.baseline)
    assert loads[16] == 10


def test_after_a_trip_no_launch_is_made_larger_than_its_trial_needs():
    study = made_up_study(WIDE)
    trial = attempt_of(study, max_num_seqs=4, max_num_batched_tokens=128)
    assert host_for(SearchSpace(study, SITE), trial).settings == {SEQS: 64, TOKENS: 1024}
    trip = Failure("unsafe", "host memory", "Floor.", True)
    study = with_trial(study, trip, max_num_seqs=64, max_num_batched_tokens=1024)
    assert host_for(SearchSpace(study, SITE), trial) == trial


def test_a_borrowed_engine_with_a_small_cache_does_not_hide_a_gain():
    options = {"space": {SEQS: (32,), TOKENS: (1024, 16384)}, "loads": (32,), "rounds": 0}
    study = Simulation(CONSUMER.but(engine=QUIET, options=options)).run()
    assert judge(study).winner.settings == {SEQS: 32, TOKENS: 1024}
    assert not judge(study).winner.live


def test_an_engine_that_ignores_the_cache_salt_gets_a_launch_for_each_measurement():
    study = Simulation(searching({SEQS: (16, 32)}).but(engine={"ignores_salt": True})).run()
    assert len({trial.launch for trial in study.trials}) == len(study.trials) == 3
    assert max(each.result.throughput for each in study.trials) == pytest.approx(study.trials[0].result.throughput)


def test_what_stricter_limits_skipped_is_open_under_looser_ones():
    scenario = with_worth({16: 0.5}, engine=QUIET, options={"rounds": 0, "requests": 256})
    limit_s = 1.1 * Simulation(scenario).run().trials[0].result.metrics.e2e.p50
    simulation = Simulation(scenario)
    assert simulation.run(objective=limited(f"e2e.p50<={limit_s:.2f}s")).trials[-1].state == "stopped"
    assert len(simulation.run(objective=limited("e2e.p50<=1h", goal="latency", latency="ttft.p50")).trials) == 3
