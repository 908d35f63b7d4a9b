"""Sessions and capacity, from the command line."""

import json

import pytest
from emulator import MODELS, emulated_vllm, environment, weightless_model
from fake_vllm import EXECUTABLE
from inprocess import invoke, show

SERVE = ("--vllm", EXECUTABLE, "--", "vllm", "serve", "./tiny")


def agents(sessions, turns, first_tokens, think_s):
    """Traces of agents whose every turn adds a little to a long history."""
    for number in range(sessions):
        sizes = [first_tokens + 64 * turn for turn in range(turns)]
        requests = [
            {"t": at * (1 + think_s), "type": "n", "in": size, "out": 8, "hash_ids": list(range(1, size // 64 + 1))}
            | {"api_time": 1, "think_time": think_s * bool(at)}
            for at, size in enumerate(sizes)
        ]
        yield {"id": f"trace_{number}", "block_size": 64, "hash_id_scope": "local", "requests": requests}


def test_a_study_of_sessions_reports_their_time_and_their_cache_hits(project):
    project.write_workload(agents(6, 4, 256, think_s=0.02))
    options = ("--requests", 12, "--concurrency", 2, "--tune", "max-num-seqs=1", "--confirm", 0, "--price", 2)
    said = invoke(project, "study", "--workload", "work.jsonl", *options, *SERVE).stdout
    study = show(project)
    assert study["workload"]["sessions"] == 6
    assert all(trial["metrics"]["sessions"]["count"] == 3 for trial in study["trials"])
    assert study["verdict"]["sessions"]["seconds"]["p50"] > 3 * 0.02
    assert 0.6 < study["verdict"]["cache_hit_rate"] < 0.75
    assert study["verdict"]["fleet"]["after"]["cost_per_million_tokens"] > 0
    assert "2 sessions at once" in said
    assert "of prompt tokens come from the prefix cache" in said
    assert "no sessions" in invoke(project, "predict", status=2).stderr


def test_capacity_without_a_limit_is_refused_before_any_launch(project):
    done = invoke(project, "study", "--workload", "work.jsonl", "--goal", "capacity", *SERVE, status=2)
    assert "--slo" in done.stderr
    assert not project.events("launch")


@pytest.mark.full
def test_the_capacity_in_sessions_at_once_is_found_and_exported(project):
    project.write_workload(agents(12, 6, 256, think_s=0.3))
    project.fake(step_s=0.01)
    options = ("--goal", "capacity", "--slo", "ttft.p95<=150ms", "--tune", "max-num-seqs=2", "--target-rate", 100)
    options += ("--confirm", 2, "--requests", 48)
    project.run("study", "--workload", "work.jsonl", *options, *SERVE, "--max-num-seqs", 1)
    verdict = project.show()["verdict"]
    assert verdict["load"] == verdict["edge"]["sustained"] == verdict["edge"]["missed"] - 1
    assert verdict["fleet"]["after"]["servers"] > 1
    assert json.loads(project.run("export", "--format", "json").stdout)["client"]["concurrency"] == verdict["load"]
    assert "For 100 requests/s" in project.run("report", "--out", "-").stdout


@pytest.mark.real
@pytest.mark.full
def test_a_larger_cache_wins_where_sessions_evict_one_another(project):
    project.write_workload(agents(32, 30, 6000, think_s=1))
    project.env = environment(project.folder)
    model = weightless_model(project.folder / "model", MODELS["dense"])
    project.run(
        *("study", "--workload", "work.jsonl", "--vllm", emulated_vllm(), "--concurrency", 16),
        *("--trials", 2, "--confirm", 0),
        *("--", "vllm", "serve", model, "--max-model-len", 16384, "--kv-cache-memory-bytes", "8G"),
    )
    project.run("confirm", "--rounds", 2)
    study = project.show()
    assert study["verdict"]["gain_claimed"]
    assert study["verdict"]["settings"].keys() == {"kv-cache-memory-bytes"}
    assert study["trials"][0]["engine"]["cache_hit_rate"] < 0.6
    assert study["verdict"]["cache_hit_rate"] > 0.9
