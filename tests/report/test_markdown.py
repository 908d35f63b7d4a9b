"""The text of a pull request."""

from made_up import limited, made_up_study, measured, with_trial

from autotune.report.markdown import pull_request


def capacity_study(baselines_latencies):
    study = made_up_study(load_kind="speed", loads=(1, 2, 4), objective=limited("e2e.p95<=5s", goal="capacity"))
    for load, latency in baselines_latencies.items():
        study = with_trial(study, measured(10 * load, latency, kept_up=True), load)
    return with_trial(study, measured(40, 1, kept_up=True), 4, max_num_seqs=8)


def test_an_unconfirmed_capacity_stands_beside_the_highest_load_that_the_baseline_held():
    text = pull_request(capacity_study({1: 2, 2: 3, 4: 9}))
    assert "| Throughput | 20.0 tokens/s | 40.0 tokens/s |" in text
    assert "| Load | 2x the recorded speed | 4x the recorded speed |" in text
    assert "From trial 3; yours from trial 1." in text


def test_a_baseline_that_held_no_load_has_no_figures_to_set_beside_it():
    text = pull_request(capacity_study({1: 9}))
    assert "| Throughput |  | 40.0 tokens/s |" in text
    assert "From trial 1." in text
