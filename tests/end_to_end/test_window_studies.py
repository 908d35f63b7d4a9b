"""Studies that measure in windows, against the fake engine's real streams."""

import csv
import io

import pytest
from fake_vllm import EXECUTABLE
from inprocess import invoke, show

from autotune.runner import sizing

SERVE = ("--", "vllm", "serve", "./tiny", "--max-num-seqs", "2")


@pytest.fixture(autouse=True)
def every_pass_is_dear(monkeypatch):
    for name in ("_DEAR_S", "_DEAR_TIMED_S"):
        monkeypatch.setattr(sizing, name, 0)
    monkeypatch.setattr(sizing, "_LONGEST_WINDOW_S", 1)


def study(project, *options):
    words = ("study", "--workload", "work.jsonl", "--vllm", EXECUTABLE, "--tune", "max-num-seqs=8", "--confirm", 0)
    return invoke(project, *words, *options, *SERVE)


def rows(**more):
    return (
        {"text": f"Passage {n}", "output_tokens": 100 + 37 * n % 400} | {k: v * n for k, v in more.items()}
        for n in range(200)
    )


def test_a_projected_latency_is_labelled_wherever_it_is_shown(project):
    project.write_workload(rows())
    done = study(project, "--concurrency", 8)
    shown = show(project)
    queued, roomy = shown["trials"]
    assert roomy["metrics"]["output_tokens_per_s"] > 2 * queued["metrics"]["output_tokens_per_s"]
    assert roomy["metrics"]["cut_off"] > 0
    assert (queued["projected"], shown["verdict"]["latency_projected"]) == (["ttft", "e2e"], True)
    assert "tokens/s, projected e2e.p95" in done.stdout
    assert "projected e2e.p95" in invoke(project, "show").stdout
    for name in ("report.html", "trials.csv"):
        invoke(project, "report", "--out", name)
    assert "projected p95 end-to-end time (s)" in (project.folder / "report.html").read_text()
    assert all(
        "e2e" in row["projected"] for row in csv.DictReader(io.StringIO((project.folder / "trials.csv").read_text()))
    )


@pytest.mark.full
def test_timed_traffic_starts_after_its_first_wave_and_shows_a_backlog(project):
    project.write_workload(rows(timestamp=0.15))
    study(project, "--speed", 1, "--time-unit", "s")
    complete = [trial for trial in show(project)["trials"] if trial["state"] == "complete"]
    assert [(trial["baseline"], trial["metrics"]["kept_up"]) for trial in complete] == [(True, False), (False, True)]
