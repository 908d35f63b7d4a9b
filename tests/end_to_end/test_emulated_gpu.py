"""Whole studies on vLLM's own wheels, with an emulated GPU under them."""

import json

import pytest
from emulator import LATEST, MODELS, OLDER, emulated_vllm, environment, weightless_model
from harness import fetch, serving
from models import INCIDENT

pytestmark = [pytest.mark.real, pytest.mark.full]
SCHEMA = {"type": "object", "properties": {"summary": {"type": "string"}}, "required": ["summary"]}
STRUCTURED = {"response_format": {"type": "json_schema", "json_schema": {"name": "summary", "schema": SCHEMA}}}


def prepare(project, model, **device):
    project.env = environment(project.folder, **device)
    weightless_model(project.folder / "model", MODELS[model])


def study(project, version, *options, serve):
    words = ("study", "--workload", "work.jsonl", "--vllm", emulated_vllm(version), "--requests", 32, *options)
    done = project.run(*words, "--", "vllm", "serve", "./model", *serve.split())
    return done, project.show()


@pytest.mark.parametrize("model", ["dense", "experts", "hybrid", "sliding"])
@pytest.mark.parametrize("version", [LATEST, OLDER])
def test_a_study_of_each_kind_of_model_under_asynchronous_scheduling(project, version, model):
    prepare(project, model)
    # Half of the answers have a grammar, under which the older engine fails if their length is forced.
    messages = ([{"role": "user", "content": f"Summarise passage {n}."}] for n in range(64))
    project.write_workload({"messages": each, **(STRUCTURED if n % 2 else {})} for n, each in enumerate(messages))
    serve = "--async-scheduling --language-model-only --max-model-len 32768 --max-num-seqs 32"
    done, shown = study(project, version, "--concurrency", 16, "--tune", "max-num-seqs=8", "--confirm", 0, serve=serve)
    baseline, lowered = shown["trials"]
    assert "answers end by themselves" in done.stdout + done.stderr
    assert (shown["launches"], baseline["state"], lowered["state"], lowered["mode"]) == (
        1,
        "complete",
        "complete",
        "live",
    )
    # So short a pass gets two looks at the gauges, and both may fall just after a request has ended.
    assert 4 < lowered["engine"]["peak_running"] <= 8 < baseline["engine"]["peak_running"]
    assert lowered["engine"]["peak_waiting"]
    assert baseline["metrics"]["output_tokens"] == lowered["metrics"]["output_tokens"]
    assert baseline["gpu"]["peak_bytes"] > 0.9 * 79 * 2**30


def test_limits_that_are_too_low_for_the_model_do_not_end_live_trials(project):
    prepare(project, "hybrid")
    serve = "--language-model-only --max-model-len 32768 --max-num-seqs 32 --enable-prefix-caching"
    tune = ("--tune", "max-num-batched-tokens=256,1024,2048")
    _, shown = study(project, OLDER, "--concurrency", 16, *tune, "--output-tokens", 8, "--confirm", 0, serve=serve)
    by_budget = {trial["settings"].get("max-num-batched-tokens"): trial for trial in shown["trials"]}
    assert by_budget[256]["state"] == "failed"
    assert {by_budget[budget]["mode"] for budget in (1024, 2048)} == {"live"}


def test_the_quality_gate_reads_log_probabilities(project):
    prepare(project, "dense")
    options = ("--concurrency", 16, "--tune", "kv-cache-dtype=fp8", "--allow-lossy", "--confirm", 0)
    _, shown = study(project, LATEST, *options, serve="--max-model-len 4096")
    assert shown["trials"][-1]["drift"]["agreement"] == 1


def test_the_command_that_froze_a_spark_goes_from_doctor_to_an_export_that_starts(project):
    prepare(project, "hybrid")
    doctor = project.run("doctor", "--vllm", emulated_vllm(), "--", "vllm", "serve", "./model", *INCIDENT.split())
    assert "65,536 bytes a token" in doctor.stdout
    _, shown = study(project, LATEST, "--concurrency", 16, "--tune", "max-num-seqs=64", "--confirm", 3, serve=INCIDENT)
    assert shown["verdict"]["confirmed"]
    exported = project.run("export").stdout
    with serving(f"{exported.strip()} --host 127.0.0.1", project.folder / "log", project.env, project.folder) as url:
        body = {"model": "qwen3.5", "messages": [{"role": "user", "content": "Hello"}]}
        assert json.loads(fetch(f"{url}/chat/completions", body))["choices"][0]["finish_reason"] == "stop"
