"""What a review says first: how the study ended, what changed, what was ruled out, and where the time went."""

import itertools
import json
from dataclasses import replace

import pytest
from report_studies import add_launch, confirm, cut_short, empty_study, measured, searched_study, simulated_study
from simulated.pool import Simulation
from simulated.scenarios import with_worth

from autotune.core.launch import LaunchRecord
from autotune.core.outcome import Failure
from autotune.core.study import Activity
from autotune.engine.command import describe_settings, same, spelt
from autotune.engine.space import describe_space
from autotune.report.engine_time import engine_time
from autotune.report.export import recommend, render
from autotune.report.html import opening, tables
from autotune.report.html.effects import Effects
from autotune.report.text.ending import ending
from autotune.report.text.lines import briefly
from autotune.report.text.verdict import explain
from autotune.runner.workers.local import Worker
from autotune.tuner.resuming import closing_entries
from autotune.verdict.judge import judge

SMALL = with_worth({16: 2, 32: 0.8, 64: 1})
KV = "kv-cache-memory-bytes"


def unsafe(left):
    return Failure("unsafe", "host memory", f"Available memory fell to {left} GiB.")


def state(study):
    return ending(study, running=False).state


@pytest.mark.parametrize(("killed", "words"), [(True, "was cut short"), (False, "was interrupted")])
def test_an_interruption_is_said_with_the_space_that_is_left(tmp_path, killed, words):
    stored = empty_study(tmp_path)
    add_launch(stored, {"max-num-seqs": 2}, {16: measured(16, 2)}, baseline=True)
    add_launch(stored, {"max-num-seqs": 4, "max-num-batched-tokens": 512}, {16: measured(16, 4)})
    text = ending(cut_short(stored, {"max-num-seqs": 16}, killed).study, running=False).text
    assert text.startswith(f"The study {words} during the search")
    assert "tried 1 setting beside your command, and has 3 untried in its space" in text
    assert text.endswith("run the same `autotune study` command.")
    assert ending(stored.study, running=True).state == "running"


def test_wherever_a_run_is_ended_that_shows_until_it_is_resumed():
    whole, stages = Simulation(SMALL), []
    assert state(whole.run(watch=stages.append)) == "finished"
    # The last stage only closes the engine.
    for study in stages[:-1]:
        assert state(study.with_entries([Activity("Stopping the engine")])) == "killed"
        closed = study.with_entries(closing_entries(study, "Ctrl-C.", {"host": Worker().boot_id}))
        assert state(closed) == "interrupted" or judge(study).confirmed
    for steps in (3, whole.steps // 2, whole.steps - 1):
        simulation = Simulation(SMALL)
        assert state(simulation.run(kill_after=steps)) != "finished"
        assert state(simulation.run()) == "finished"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"trials": 2}, "out of trials"), ({"budget_s": 200}, "out of budget"), ({"rounds": 0}, "finished")],
)
def test_a_study_that_ends_by_its_options_was_not_interrupted(changes, expected):
    assert state(Simulation(SMALL).run(**changes)) == expected


def test_nor_was_one_that_is_viewed_under_other_limits(tmp_path):
    assert state(confirm(searched_study(tmp_path)).limited_to("e2e.p95<=2s").study) == "finished"


@pytest.mark.parametrize("order", [(512, 64, 128), (64, 512, 128)])
@pytest.mark.parametrize("has_verdict", [True, False])
def test_the_lowest_unsafe_value_comes_first(tmp_path, order, has_verdict):
    stored = empty_study(tmp_path)
    if has_verdict:
        add_launch(stored, {"max-num-seqs": 4}, {4: measured(4)})
    for seqs in order:
        add_launch(stored, {"max-num-seqs": seqs}, {16: unsafe(100 / seqs), 4: unsafe(100 / seqs)})
    (line,) = (line for line in explain(stored.study).details if line.startswith("Unsafe"))
    ((_, settings, reason),) = tables.aborted(stored.study).rows
    for text in (line, settings):
        places = [text.index(f"--max-num-seqs {seqs} at 4 in flight") for seqs in (64, 128, 512)]
        assert places == sorted(places)
    assert reason == unsafe(100 / 64).reason


def test_an_unsafe_trial_without_a_restart_names_what_was_launched(tmp_path):
    stored = empty_study(tmp_path)
    add_launch(stored, {"max-num-seqs": 4}, {4: measured(4)})
    add_launch(stored, {"max-num-seqs": 8}, {4: unsafe(1)}, live=True)
    stored.append(replace(stored.study.launches[1], command=stored.study.command_for({"max-num-seqs": 64})))
    assert "Unsafe: --max-num-seqs 64 at 4 in flight (trial 1)." in explain(stored.study).details


def test_each_value_has_its_fate(tmp_path):
    stored = confirm(searched_study(tmp_path, slo="ttft.p95<=500ms"))
    rows = dict(opening.tried(stored.study, judge(stored.study)).rows)
    assert "unsafe" not in rows["--max-num-batched-tokens"]
    fates = dict(line.split(": ") for line in rows["--max-num-seqs"].splitlines())
    assert fates.pop("2 (yours)") == "throughput -92% in trial 0 (with other flags, at 1 in flight)"
    assert fates.pop("4") == "throughput -71% in trial 4 (at 4 in flight)"
    assert fates == {
        "3": "stopped early, since it could not win",
        "16": "recommended",
        "64": "failed",
        "512": "unsafe",
        "8192": "ruled out before a launch",
    }


def test_each_change_has_its_worth_and_a_cap_for_safety_is_a_change_too(tmp_path):
    stored = simulated_study(tmp_path, SMALL)
    stored.resume_with(given=stored.study.spec.given.with_settings({"gpu-memory-utilization": 0.99}))
    verdict = judge(stored.study)
    tuned, cap = opening.changed(stored.study, verdict).rows
    assert tuned[:2] == ["--block-size", "default → 16"]
    assert tuned[2].startswith(f"throughput +{verdict.decision.gain.ratio - 1:.0%} (95% interval")
    assert cap[0] == "--gpu-memory-utilization"
    assert cap[2].startswith("for safety")


def test_a_change_whose_absence_was_never_measured_is_set_against_another_value(tmp_path):
    study = searched_study(tmp_path).study
    seqs, _, load = opening.changed(study, judge(study)).rows
    assert seqs == ["--max-num-seqs", "2 → 16", "throughput +243% over --max-num-seqs 4, by single trials"]
    assert load == ["the client's load", "4 → 16 in flight", "throughput +0.0% by single trials"]


def test_rounds_outrank_a_trial_in_which_the_flag_seemed_idle(tmp_path):
    stored = empty_study(tmp_path)
    add_launch(stored, {"max-num-seqs": 2}, {16: measured(16, 2)}, baseline=True)
    add_launch(stored, {"max-num-seqs": 16}, {16: measured(16, 2, slower=0.98)})
    study = confirm(stored).study
    effects = Effects(study, "throughput")
    (row,) = tables.effects(effects, effects.around(judge(study).winner), effects.noise()[0]).rows
    assert row[:2] == ["--max-num-seqs", "Mattered, as the rounds showed"]


def test_the_uses_of_the_engines_time_add_up():
    study = Simulation(SMALL).run()
    study = study.with_entries([LaunchRecord(number=len(study.launches), command=study.spec.baseline, seconds=7)])
    spent = engine_time(study)
    assert sum(spent.values()) == pytest.approx(study.engine_s)
    assert spent["starting the engine"] == pytest.approx(sum(launch.start_s or 0 for launch in study.launches))
    assert spent["trials"] == pytest.approx(sum(trial.result.metrics.duration_s for trial in study.measured))
    assert spent["launches that never got ready"] == 7
    assert all(more >= less for more, less in itertools.pairwise(spent.values()))


@pytest.mark.parametrize(
    ("size", "exact", "brief"),
    [
        (2**35, "32G", "32G"),
        (5 * 2**28, "1280M", "1280M"),
        (125 * 10**7, "1250m", "1250m"),
        (2**31 + 1, 2**31 + 1, "(2.0 GiB)"),
    ],
)
def test_bytes_are_written_as_people_write_them(size, exact, brief):
    assert same(spelt(KV, size), size)
    assert (
        describe_settings({KV: size, "max-num-batched-tokens": 2**20})
        == f"--{KV} {exact} --max-num-batched-tokens 1048576"
    )
    assert describe_space({KV: (size,)}) == [f"{KV} = {exact}"]
    assert briefly({KV: size}) == f"--{KV} {brief}"


@pytest.mark.parametrize("flag", ["speculative-config", "compilation-config"])
def test_long_values_are_short_and_still_differ(flag):
    configs = ({"method": "ngram", "num_speculative_tokens": 3, "sizes": [*range(40), last, 0]} for last in (1, 2))
    texts = {briefly({flag: json.dumps(config)}) for config in configs}
    assert len(texts) == 2
    assert max(map(len, texts)) < 80


def test_an_export_has_the_very_words_that_were_measured(tmp_path):
    stored = empty_study(tmp_path)
    add_launch(stored, {KV: 2**35}, {2: measured(2)})
    assert f"--{KV} 32G" in explain(stored.study).headline
    assert render(recommend(stored.study, None), "shell").endswith(f"--{KV} 34359738368\n")
