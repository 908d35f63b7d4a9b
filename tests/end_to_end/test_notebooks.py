"""The notebooks, executed on a study of the real engine."""

import nbformat
import pytest
from harness import ROOT
from nbclient import NotebookClient

EXPECTED = {
    "review": (1, ["vllm serve", "knee: trial", "autotune-report.html"]),
    "batching": (2, ["times the throughput", "End-to-end time: the median went from", "Batch "]),
}


def read(name):
    return nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)


@pytest.mark.parametrize("name", EXPECTED)
def test_no_output_is_committed(name):
    assert not any(cell.get("outputs") for cell in read(name).cells)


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
