"""The notebooks, executed on studies with each kind of verdict, and on one of the real engine."""

import re

import nbformat
import pytest
from harness import ROOT
from nbclient import NotebookClient
from report_studies import add_launch, cut_short, empty_study, measured, searched_study, simulated_study
from simulated.scenarios import Traffic, seeking_capacity, with_worth

import autotune

EXPECTED = {
    "review": (1, ["vllm serve", "knee: ", ", trial ", "autotune-report.html"]),
    "batching": (2, ["times the throughput", "End-to-end time: the median went from", "Batch "]),
}


def read(name):
    return nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)


@pytest.mark.parametrize("name", EXPECTED)
def test_no_output_is_committed(name):
    assert not any(cell.get("outputs") for cell in read(name).cells)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_uses_only_the_public_api(name):
    code = "\n".join(cell.source for cell in read(name).cells if cell.cell_type == "code")
    assert set(re.findall(r"(?<![\w\"/])autotune\.(\w+)", code)) <= set(autotune.__all__)
    assert not re.search(r"from autotune|\._", code)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a notebook's cells in this process, on the study in the test's folder, and returns what they print."""
    monkeypatch.setenv("AUTOTUNE_DB", str(tmp_path / "autotune.db"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda figure: print("A plot"))

    def run(name):
        exec("\n".join(cell.source for cell in read(name).cells if cell.cell_type == "code"), {})
        return capsys.readouterr().out

    return run


def test_an_unconfirmed_verdict(tmp_path, run):
    cut_short(searched_study(tmp_path), {"max-num-seqs": 32})
    printed = run("review")
    assert all(words in printed for words in ("was interrupted", "Answer: use, unconfirmed", "autotune confirm --db"))
    assert all("the bottleneck is decode" in text for text in (printed, run("batching")))


def test_no_answer_yet(tmp_path, run):
    add_launch(empty_study(tmp_path), {"max-num-seqs": 2}, {16: measured(16, 2)}, baseline=True)
    printed = run("review")
    assert "Answer: no answer yet" in printed
    assert "vllm serve" not in printed
    assert "A plot" not in printed


def test_no_verdict(tmp_path, run):
    searched_study(tmp_path, slo="ttft.p95<=1ms")
    assert "came closest to the limits" in run("review")


def test_keep(tmp_path, run):
    simulated_study(tmp_path, with_worth({16: 0.7}))
    assert "Answer: keep, confirmed" in run("review")


@pytest.mark.full
def test_capacity(tmp_path, run):
    scenario = with_worth({16: 1.6}, traffic=Traffic(600, 200, 60, per_second=1), slo=("ttft.p95<=0.5s",))
    simulated_study(tmp_path, seeking_capacity(scenario, loads=(), requests=None))
    printed = run("review")
    assert all(words in printed for words in ("The verdict sustains", "Your command sustains", "Servers for 100"))
    assert "times the throughput" in run("batching")


@pytest.mark.real
@pytest.mark.parametrize("name", EXPECTED)
def test_it_runs(name, real_study, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_DB", str(real_study))
    monkeypatch.setenv("PLOTLY_RENDERER", "plotly_mimetype")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = NotebookClient(read(name), timeout=300).execute(cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    plots, phrases = EXPECTED[name]
    assert sum("application/vnd.plotly.v1+json" in output.get("data", ()) for output in outputs) == plots
    assert [phrase for phrase in phrases if phrase not in printed] == []
