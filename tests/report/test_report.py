"""`autotune report`: its files, its CSV, and what it concludes."""

import csv
import io
from dataclasses import replace

import pytest
from harness import Project
from report_studies import MARKUP, add_launch, confirm, empty_study, measured, searched_study

import autotune
from autotune.report.html import page, tables
from autotune.report.html.effects import Effects
from autotune.report.output import write
from autotune.verdict.judge import judge


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return confirm(searched_study(tmp_path_factory.mktemp("study")))


@pytest.fixture
def study(stored):
    return autotune.open_study(stored.store.database.path)


@pytest.mark.full
def test_the_command_reports_a_study_that_it_ran(project: Project):
    project.study("--tune", "max-num-seqs=4", "--concurrency", "4")
    assert "autotune-report.html" in project.run("report", "--slo", "e2e.p95<=1ms").stdout
    assert "The nearest miss is trial" in (project.folder / "autotune-report.html").read_text()
    rows = list(csv.DictReader(io.StringIO(project.run("report", "--format", "csv", "--out", "-").stdout)))
    assert {row["settings.max-num-seqs"] for row in rows} == {"", "4"}
    assert "workload" in project.run("report", "--out", "work.jsonl", status=2).stderr


def test_csv_has_the_figures_of_complete_trials_only(study):
    rows = list(csv.DictReader(io.StringIO(study.to_csv())))
    assert [row["state"] for row in rows] == [trial.state for trial in study.trials]
    assert [int(row["trial"]) for row in rows if row["verdict"] == "true"] == [study.verdict.trial]
    assert float(rows[3]["e2e.p95"]) == study.trials[3].metrics["e2e"]["p95"]
    assert {row["output_tokens_per_s"] for row in rows if row["state"] != "complete"} == {""}


def test_csv_holds_no_formula(study):
    rows = list(csv.reader(io.StringIO(study.to_csv())))
    assert f"'=1+1 {MARKUP}" in rows[1 + 16]
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "-", "@"))]


@pytest.mark.parametrize(("name", "start"), [("a.html", "<!doctype"), ("a.CSV", "trial,"), ("a", "<!doctype")])
def test_the_ending_picks_the_format_and_a_report_can_be_replaced(study, tmp_path, name, start):
    study.report(tmp_path / name)
    assert study.report(tmp_path / name).read_text().startswith(start)


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
@pytest.mark.parametrize("name", ["autotune.db", "work.csv"])
def test_data_is_never_overwritten(stored, tmp_path, name, link):
    path = data = stored.store.database.path.with_name(name)
    before = data.read_bytes()
    if link:
        getattr(path := tmp_path / "report.html", link)(data)
    with pytest.raises(autotune.InputError, match="left alone"):
        write(stored.study, stored.store, path)
    assert data.read_bytes() == before


def test_bad_outputs_are_explained(stored, tmp_path):
    (tmp_path / "other.csv").write_text("prompt\nAnother workload\n")
    for out, format, message in [
        (tmp_path / "other.csv", None, "did not write"),
        (stored.store.log_path(0), None, "database"),
        (tmp_path / "missing/a.csv", None, "No such file"),
        (tmp_path, "csv", "Is a directory"),
        (tmp_path / "a.pdf", "pdf", "html, csv or markdown"),
    ]:
        with pytest.raises(autotune.InputError, match=message):
            write(stored.study, stored.store, out, format)


def test_effects_tell_a_real_flag_from_an_idle_one(stored):
    effects = Effects(stored.study, "throughput")
    noise, from_rounds = effects.noise()
    rows = tables.effects(effects, effects.around(judge(stored.study).winner), noise).rows
    assert from_rounds
    assert [(row[0], row[1], row[2], row[-1]) for row in rows] == [
        ("--max-num-seqs", "Mattered", "4 → 16", "2"),
        ("--max-num-batched-tokens", "Part of what won the rounds", "2048 → 512", "2"),
        ("concurrency", "Mattered", "1 → 16", "1"),
    ]
    unconfirmed = Effects(replace(stored.study, checks=(), confirmations=()), "throughput")
    rows = tables.effects(unconfirmed, unconfirmed.around(judge(stored.study).winner), noise).rows
    assert [row[1] for row in rows] == ["Mattered", "Within the noise", "Mattered"]


def test_flags_that_changed_together_get_no_credit(tmp_path):
    stored = empty_study(tmp_path)
    for seqs in (4, 16):
        add_launch(stored, {"max-num-seqs": seqs, "max-num-batched-tokens": 100 * seqs}, {16: measured(16, seqs)})
    effects = Effects(stored.study, "throughput")
    assert [effect.largest for effect in effects.around(stored.study.trials[1])] == [None, None]
    assert not effects.noise()[1]


def test_the_report_shows_the_mix_of_models(tmp_path):
    stored = empty_study(tmp_path)
    stored.resume_with(workload=replace(stored.study.spec.workload, models={"legal": 20, "<b>sales": 40}))
    assert '<dd id="models">&lt;b&gt;sales (40), legal (20), no name (4)</dd>' in page(stored.study, stored.store)
