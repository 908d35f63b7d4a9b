"""A study on a real vLLM, and its exports started as a user would start them."""

import json

import pytest
from harness import REAL_KEY, REAL_MODEL, fetch, serving

import autotune

pytestmark = pytest.mark.real


def test_every_trial_did_the_same_work_by_the_engines_own_count(real_study):
    trials = autotune.open_study(real_study).to_dict()["trials"]
    complete = [trial for trial in trials if trial["state"] == "complete"]
    assert [(trial["baseline"], trial["load"]) for trial in complete[:2]] == [(True, 2), (True, 16)]
    assert {trial["state"] for trial in trials} <= {"complete", "stopped"}
    assert len({(trial["metrics"]["prompt_tokens"], trial["metrics"]["output_tokens"]) for trial in complete}) == 1
    for trial in complete:
        assert trial["engine"]["output_tokens"] == trial["metrics"]["output_tokens"]
        assert trial["engine"]["prompt_tokens"] == trial["metrics"]["prompt_tokens"]


def test_the_scheduler_subclass_lowered_the_limit_in_the_one_launch(real_study):
    shown = autotune.open_study(real_study).to_dict()
    live = [trial for trial in shown["trials"] if trial["mode"] == "live"]
    assert shown["launches"] == 1
    assert max(trial["engine"]["peak_running"] for trial in live) == 2


def test_the_key_is_nowhere(real_study):
    files = [path for path in real_study.parent.glob("autotune.db*/**/*") if path.is_file()]
    assert files
    assert not [path for path in (real_study, *files) if REAL_KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize("format", ["shell", "yaml"])
@pytest.mark.full
def test_an_export_starts_a_server_with_those_settings(real_study, tmp_path, format):
    study = autotune.open_study(real_study)
    tuned = next(trial for trial in study.trials if not trial.baseline and trial.state == "complete")
    command = text = study.export(format, trial=tuned.number)
    if format == "yaml":
        (tmp_path / "serve.yaml").write_text(text)
        command = next(line for line in text.splitlines() if "--config serve.yaml" in line).removeprefix("#")
    env = {"VLLM_API_KEY": REAL_KEY, "VLLM_SERVER_DEV_MODE": "1"}
    with serving(command, tmp_path / "log", env, cwd=tmp_path) as url:
        body = {"model": REAL_MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
        assert json.loads(fetch(f"{url}/chat/completions", body))["choices"][0]["message"]["content"]
        resolved = json.loads(fetch(url.removesuffix("/v1") + "/server_info?config_format=json"))["vllm_config"]
    assert resolved["scheduler_config"]["max_num_seqs"] == 2
    assert resolved["model_config"]["max_model_len"] == 2048
    assert resolved["cache_config"]["enable_prefix_caching"] is False
