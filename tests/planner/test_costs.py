"""The plan's time."""

import re
from dataclasses import replace

import pytest
from made_up import made_up_study
from simulated.pool import Simulation
from simulated.scenarios import NOISE, QUIET, Traffic, with_worth

from autotune.core.launch import LaunchRecord
from autotune.engine.live import SEQS
from autotune.engine.logs import read_facts
from autotune.estimates.costs import Costs
from autotune.narration.plan import detail
from autotune.verdict.judge import judge

CASES = {
    "launches": with_worth({16: 1.5, 32: 1, 64: 1}, options={"loads": (4, 16)}),
    "live": with_worth({}, baseline={SEQS: 2}, options={"space": {SEQS: (4, 8, 16)}, "loads": (4, 16)}),
    "timed": with_worth({16: 1.5}, traffic=Traffic(900, 200, 60, per_second=2), options={"loads": (1, 2)}),
    "slow passes": with_worth({16: 1.3, 32: 1.1}, engine={"step_s": 0.3}, options={"requests": 256}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_after_the_pilot_is_within_a_quarter(case):
    scenario = CASES[case].but(engine=QUIET | {"launch_noise": NOISE["launch_noise"], "cold_s": 40})
    whole = Simulation(scenario).run()
    for steps in range(1, 100):
        if (study := (simulation := Simulation(scenario)).run(kill_after=steps)).work:
            break
    # What a flag other than the batch limits gains cannot be foreseen, so the plan also has a time for a large gain.
    rounds = 2 if case in ("timed", "slow passes") else None
    assert simulation.planner.budget(study).remaining_s(rounds) == pytest.approx(
        whole.spent_s - study.spent_s, rel=0.25
    )


def test_a_launch_with_other_graphs_compiles_again():
    study = made_up_study()
    own, facts = study.spec.baseline, read_facts("torch.compile took 100.0 s in total")
    study = study.with_entries([LaunchRecord(number=0, command=own, start_s=300, facts=facts)])
    changes = ({}, {"gpu-memory-utilization": 0.8}, {SEQS: 7})
    assert [round(Costs(None).launch_s(study, own.with_settings(each)), -1) for each in changes] == [220, 220, 320]


@pytest.mark.parametrize(
    ("log", "seconds"),
    [
        ("Time spent downloading weights for org/m: 3000.5 seconds\ntorch.compile took 99.5 s in total", 500),
        ("init engine (profile, create kv cache, warmup model) took 3220.00 seconds", 500),
        ("", 3600),
    ],
)
def test_what_only_the_first_launch_does_is_not_counted_for_later_ones(log, seconds):
    study = made_up_study()
    study = study.with_entries(
        [LaunchRecord(number=0, command=study.spec.baseline, start_s=3600, facts=read_facts(log))]
    )
    assert Costs(None).launch_s(study) == pytest.approx(1.1 * seconds, abs=1)


def test_the_plan_predicts_the_gain_before_the_search():
    scenario = with_worth({}, engine=QUIET, baseline={SEQS: 2}, options={"space": {}, "loads": (), "requests": 64})
    study = (simulation := Simulation(scenario)).run(trials=1)
    said = dict(detail(study.with_entries([replace(study.spec, trials=None)]), study.work, simulation.planner))["Gain"]
    verdict = judge(simulation.run(trials=None))
    assert int(re.search(r"about (\d+) times", said)[1]) == pytest.approx(verdict.decision.gain.ratio, rel=0.25)


@pytest.mark.parametrize(("rows", "points_to_run"), [(100, True), (10_000_000, False)])
def test_a_plan_that_cannot_pay_on_its_file_points_to_run(rows, points_to_run):
    scenario = with_worth({}, engine=QUIET, baseline={SEQS: 2}, options={"space": {}, "loads": (), "requests": 64})
    study = (simulation := Simulation(scenario)).run(trials=1)
    file = replace(study.spec.workload, synthetic=False, requests=rows)
    study = study.with_entries([replace(study.spec, trials=None, workload=file)])
    said = dict(detail(study, study.work, simulation.planner))
    assert ("`autotune run`" in said.get("Payback", "")) == points_to_run
