"""A patched manifest reads as the wanted command, and is otherwise the same bytes."""

import difflib
import json
import subprocess
from pathlib import Path

import pytest
import servers
import yaml
from harness import ROOT

from autotune.engine.command import CHECKPOINT, UNSET
from autotune.errors import InputError
from autotune.manifest.launching import differences
from autotune.manifest.patch import Patch
from autotune.manifest.service import Manifest
from autotune.report.export.patch import render

FILES = sorted(Path(__file__).with_name("files").iterdir())
DRAFTER = '{"method":"ngram","num_speculative_tokens":3}'
TUNED = {
    "max-num-seqs": 64,
    "max-num-batched-tokens": 4096,
    "enforce-eager": UNSET,
    "enable-prefix-caching": True,
    "speculative-config": DRAFTER,
    "VLLM_USE_FLASHINFER_SAMPLER": 0,
}
SAVED = {
    "as it is": lambda text: text,
    "CRLF and a mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no last line break": str.rstrip,
}


def patch_of(tmp_path, name, change=lambda text: text):
    (path := tmp_path / name).write_bytes(change(Path(__file__).with_name("files").joinpath(name).read_text()).encode())
    return Patch.of(Manifest(str(path)))


def changed_lines(patch):
    lines = difflib.ndiff(patch.before.text.splitlines(), patch.after.text.splitlines())
    return [line[0] + line[2:].strip() for line in lines if line[0] in "+-"]


def tuned(patch):
    patch.set_flags(TUNED)
    patch.set_replicas(5)
    patch.allow_start(900)
    return patch


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", [each.name for each in FILES])
def test_git_applies_it_and_it_reads_as_the_tuned_command(tmp_path, monkeypatch, name, saved):
    monkeypatch.chdir(tmp_path)
    patch = patch_of(tmp_path, name, SAVED[saved])
    wanted = patch.command.with_settings(TUNED)
    subprocess.run(["git", "apply"], input=render(tuned(patch)).encode(), check=True, capture_output=True)
    again = Patch.of(patch.manifest)
    assert again.before.text == patch.after.text
    assert again.command.key == wanted.key
    assert [
        line for line in patch.before.text.split("#")[1:] if line.split("\n")[0].strip() not in again.before.text
    ] == []
    assert ("\r\n" in again.before.text) == ("\n" not in again.before.text.replace("\r\n", ""))
    if name.endswith(".json"):
        assert json.loads(again.before.text.lstrip("\ufeff"))["kind"] == "List"


@pytest.mark.parametrize(
    "settings",
    [
        {"max-num-seqs": UNSET},
        {"max-num-seqs": UNSET, "max-model-len": UNSET, "enforce-eager": UNSET},
        {"enforce-eager": False},
        {CHECKPOINT: "Qwen/Qwen3-8B-FP8"},
        {"chat-template": "it's: #1 $HOME"},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", [each.name for each in FILES])
def test_other_changes(tmp_path, name, settings):
    patch = patch_of(tmp_path, name)
    wanted = patch.command.with_settings(settings)
    patch.set_flags(settings)
    assert patch.command.changes_from(wanted) == {}
    assert patch.after.text != patch.before.text


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("deployment.yaml", ["-- '8'   # was 4", "+- '64'   # was 4", "+- --max-loras", '+- "4"']),
        ("folded.yaml", ["---max-num-seqs 8", "+--max-num-seqs 64", "+--max-loras 4"]),
        ("inferenceservice.yaml", ["-- --max-num-seqs=8", "+- --max-num-seqs=64", "+- --max-loras=4"]),
        (
            "values.yaml",
            [
                "-maxNumSeqs: 8  # see the runbook",
                "+maxNumSeqs: 64  # see the runbook",
                '-extraArgs: ["--enforce-eager"]',
                '+extraArgs: ["--enforce-eager", "--max-loras", "4"]',
            ],
        ),
    ],
)
def test_it_writes_as_the_file_does(tmp_path, name, lines):
    (patch := patch_of(tmp_path, name)).set_flags({"max-num-seqs": 64, "max-loras": 4})
    assert changed_lines(patch) == lines


def test_a_charts_first_settings_leave_prefix_caching_on(tmp_path):
    (patch := patch_of(tmp_path, "values.yaml", lambda text: text.partition("    vllmConfig")[0])).set_flags(
        {"max-num-seqs": 64}
    )
    config = yaml.safe_load(patch.after.text)["servingEngineSpec"]["modelSpec"][0]["vllmConfig"]
    assert config == {"enablePrefixCaching": True, "extraArgs": ["--max-num-seqs", "64"]}


@pytest.mark.parametrize(
    ("name", "launch_s", "added"),
    [
        ("deployment.yaml", 100, []),
        (
            "deployment.yaml",
            200,
            ["startupProbe:", "httpGet:", "path: /health", "port: 8000", "periodSeconds: 10", "failureThreshold: 40"],
        ),
        ("statefulset.yaml", 200, []),
        ("statefulset.yaml", 400, ["failureThreshold: 80"]),
        ("values.yaml", 400, []),
        ("values.yaml", 700, ["startupProbe:", "failureThreshold: 139"]),
        ("pod.yaml", 5000, []),
    ],
)
def test_only_a_probe_that_a_launch_would_outlast_is_lengthened(tmp_path, name, launch_s, added):
    (patch := patch_of(tmp_path, name)).allow_start(launch_s)
    assert [line[1:] for line in changed_lines(patch) if line[0] == "+"] == added


def test_replicas(tmp_path):
    (patch := patch_of(tmp_path, "inferenceservice.yaml")).set_replicas(5)
    assert changed_lines(patch) == ["-maxReplicas: 3", "+maxReplicas: 5", "+minReplicas: 5"]
    scaler = "---\nkind: HorizontalPodAutoscaler\nspec: {scaleTargetRef: {name: chat}}\n"
    (patch := patch_of(tmp_path, "deployment.yaml", lambda text: text + scaler)).set_replicas(5)
    assert (changed_lines(patch), patch.notes[0][:13]) == ([], "An autoscaler")


def test_what_an_anchor_shares_is_not_patched(tmp_path):
    patch = patch_of(tmp_path, "pod.yaml", lambda text: text.replace("args: [", "args: &flags [") + "other: *flags\n")
    with pytest.raises(InputError, match=r"Line 9 .* shared through a YAML anchor"):
        patch.set_flags({"max-num-seqs": 64})


def test_no_secret_of_the_file_is_shown(tmp_path):
    (patch := patch_of(tmp_path, "values.yaml")).set_replicas(5)
    assert "+    replicaCount: 5\n     requestGPU: 1\n" in (text := render(patch))
    assert "hf_abc" not in text
    patch = patch_of(tmp_path, "pod.yaml", lambda text: text.replace('"--enforce-eager"', '"--api-key", "hunter2"'))
    patch.set_flags({"max-num-seqs": 64})
    with pytest.raises(InputError, match="would show it"):
        render(patch)


@pytest.mark.full
def test_kubernetes_and_helm_take_the_patched_files(tmp_path):
    if not (helm := servers.tool("helm", "kubernetes-helm")):
        pytest.skip("there is no micromamba to install Helm and Kubernetes with")
    patches = {each.name: tuned(patch_of(tmp_path, each.name)) for each in FILES if "inferenceservice" not in each.name}
    texts = {name: each.after.text for name, each in patches.items()}
    chart = [helm, "template", Path(__file__).with_name("chart"), "--values=-"]
    texts["values.yaml"] = subprocess.check_output(chart, input=texts["values.yaml"], text=True)
    (tmp_path / "rendered.yaml").write_text(texts["values.yaml"])
    rendered = Patch.of(Manifest(str(tmp_path / "rendered.yaml")))
    assert differences(rendered.command, patches["values.yaml"].command) == []
    assert (rendered.service.replicas.number(), rendered.service.probes["startupProbe failureThreshold"].number()) == (
        5,
        179,
    )
    texts["the study's Job"] = (ROOT / "studies/kubernetes-job.yaml").read_text()
    with servers.kubernetes(tmp_path) as kubectl:

        def refusal(text):
            asked = [*kubectl, "create", "--dry-run=server", "--validate=strict", "--filename=-"]
            done = subprocess.run(asked, input=text, capture_output=True, text=True)
            return done.returncode and done.stderr

        assert {name: why for name, text in texts.items() if (why := refusal(text))} == {}
        assert "cannot unmarshal number" in refusal(texts["deployment.yaml"].replace('"4096"', "4096"))
