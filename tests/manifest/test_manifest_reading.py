"""From a manifest to the command that runs here."""

import json
import subprocess
from pathlib import Path

import pytest
from fake_vllm import EXECUTABLE

from autotune.errors import InputError
from autotune.manifest import launching
from autotune.manifest.service import Manifest

FILES = Path(__file__).with_name("files")
KEY = "sk-cluster-0123456789"
LOCAL = """
kind: Deployment
metadata: {name: chat}
spec:
  replicas: 1
  template:
    spec:
      containers:
        - image: absent/vllm-openai:1
          args: [/models/tiny, --lora-modules, "a=/models/a", --chat-template, /models2/t]
          volumeMounts: [{name: weights, mountPath: /models}]
"""


@pytest.fixture(autouse=True)
def cluster_secrets(monkeypatch):
    monkeypatch.setenv("API_KEY", KEY)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(launching, "_is_pulled", lambda image: not image.startswith("absent/"))


def read(tmp_path, text, local=False, **options):
    (tmp_path / "m.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return launching.command_of(Manifest(str(tmp_path / "m.yaml"), **options), local)


@pytest.mark.parametrize("path", sorted(FILES.iterdir()), ids=lambda path: path.name)
def test_every_kind_gives_its_command(path):
    command, _ = launching.command_of(Manifest(str(path)), on_local_engine=False)
    assert command.model == "Qwen/Qwen3-8B"
    assert [command.get(name) for name in ("max-model-len", "max-num-seqs", "enforce-eager")] == [8192, 8, True]
    assert bool(command.container) == ("inferenceservice" not in path.name)
    assert command.served_name == ("chat" if "inferenceservice" in path.name else command.model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_deployment_keeps_its_image_variables_and_gpus(tmp_path, encoding):
    command, warnings = read(tmp_path, (FILES / "deployment.yaml").read_text().encode(encoding))
    assert command.container.image == "vllm/vllm-openai:v0.32.0"
    assert [command.container.option(name) for name in ("gpus", "memory")] == ["1", "65536m"]
    assert command.env == {"CONTEXT": "8192", "API_KEY": "${API_KEY}", "VLLM_LOGGING_LEVEL": "INFO"}
    assert command.values("api-key") == ("${API_KEY}",)
    assert warnings == [
        "Trials run without the volume cache (persistentVolumeClaim, at /cache). To supply it, add --volume cache=PATH."
    ]


def test_json_may_have_tabs_and_escapes(tmp_path):
    container = {"image": "vllm/vllm-openai", "args": ["m", "--served-model-name", "a\t\N{ROCKET}"]}
    command, _ = read(tmp_path, json.dumps({"kind": "Pod", "spec": {"containers": [container]}}, indent="\t"))
    assert command.served_name == "a\t\N{ROCKET}"


def test_a_charts_values_are_read_as_it_renders_them():
    command, warnings = launching.command_of(Manifest(str(FILES / "values.yaml")), on_local_engine=False)
    assert (command.get("enable-prefix-caching"), command.env) == (False, {})
    assert "export HF_TOKEN" in warnings[0]


def test_a_volume_is_mounted_or_on_the_local_engine_takes_its_paths_place(tmp_path):
    command, _ = read(tmp_path, LOCAL.replace("absent/", ""), volumes=(f"weights={tmp_path}",))
    assert (command.model, command.container.option("volume")) == ("/models/tiny", f"{tmp_path}:/models")
    command, _ = read(tmp_path, LOCAL, local=True, volumes=(f"weights={tmp_path}",))
    assert command.shell() == (
        f"vllm serve {tmp_path}/tiny --lora-modules a={tmp_path}/a --chat-template /models2/t "
        "--served-model-name /models/tiny"
    )


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (LOCAL, {}, "volume weights (persistentVolumeClaim, at /models), which is not on this machine"),
        (LOCAL, {"volumes": ("wrong=/tmp",)}, "one of: weights"),
        (LOCAL, {"service": "other"}, "one of: chat"),
        (LOCAL + "---" + LOCAL.replace("chat}", "code}"), {}, "--service one of: chat, code"),
        ((FILES / "deployment.yaml").read_text().replace("API_KEY", "OTHER_KEY"), {}, "Secret chat. Export OTHER_KEY"),
        ("kind: Service\n---\nkind: Ingress\n", {}, "It has: Service, Ingress"),
        ("services: {llm: {image: vllm/vllm-openai}}", {}, "docker compose -f"),
        ("resources: [deployment.yaml]", {}, "kubectl kustomize"),
        ("kind: Deployment\n{{- if .Values.x }}\nspec: {}\n{{- end }}", {}, "helm template"),
        ("image: {repository: vllm}", {}, "helm template"),
        (f"token: {KEY}: [", {}, "not valid YAML, at line 1"),
        ("&a [*a]", {}, "not valid YAML"),
        ("spec:\n\treplicas: 1", {}, "at line 2. Look there, and a line above, for a tab"),
        ("", {}, "no Kubernetes resource"),
        (b"\xff\xfd\x01\x02", {}, "not UTF-8"),
        ("kind: Pod\nspec: {containers: 3}", {}, "No container"),
    ],
    ids=range(16),
)
def test_what_is_wrong_gets_its_cause_and_remedy(tmp_path, text, options, words):
    with pytest.raises(InputError) as raised:
        read(tmp_path, text, **options)
    assert words in (said := f"{raised.value.message} {raised.value.remedy}")
    assert KEY not in said


def test_from_a_manifest_to_a_pull_request(project):
    text = LOCAL.replace(', --lora-modules, "a=/models/a", --chat-template, /models2/t', ", --max-num-seqs, '1'")
    text += "          env: [{name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: chat, key: api}}}]\n"
    (path := project.folder / "chat.yaml").write_text(text)
    project.env["VLLM_API_KEY"] = KEY
    project.fake(step_s=0.004)
    given = ("--manifest", "chat.yaml", "--volume", f"weights={project.folder}", "--vllm", EXECUTABLE)
    options = ("--requests", 8, "--output-tokens", 6, "--confirm", 0, "--concurrency", 8, "--tune", "max-num-seqs=8")
    project.run("study", "--workload", "work.jsonl", *options, *given)
    assert project.events("launch")[0]["env"]["VLLM_API_KEY"] == KEY
    assert KEY.encode() not in (project.folder / "autotune.db").read_bytes()

    done = project.run("export", "--format", "patch", "--target-rate", 1000)
    subprocess.run(["git", "apply"], input=done.stdout, text=True, cwd=project.folder, check=True)
    servers = int(done.stderr.partition("Replicas go from 1 to ")[2].partition(",")[0])
    assert path.read_text() == text.replace("'1'", "'8'").replace("replicas: 1", f"replicas: {servers}")
    assert not project.run("export", "--format", "patch").stdout

    project.run("report", "--out", "pr.md", "--target-rate", 1000, "--price", 2)
    request = (project.folder / "pr.md").read_text()
    for words in ("| --max-num-seqs | 1 → 8 |", f"{servers} servers |", "Cost of a million", "run: `autotune confirm`"):
        assert words in request
    assert str(project.folder) not in request

    path.write_text(text.replace("'1'", "'1', --dtype, half"))
    assert "it differs in --dtype" in project.run("export", "--format", "patch", status=2).stderr
    assert "see --dtype" in project.run("check", "--manifest", "chat.yaml", status=2).stderr


@pytest.mark.full
@pytest.mark.serial
def test_a_manifest_runs_in_its_own_image(project, image, images):
    container = {
        "image": image,
        "command": ["vllm", "serve", "/models/tiny"],
        "env": [{"name": "FAKE_VLLM_CONFIG", "value": project.env["FAKE_VLLM_CONFIG"]}],
        "volumeMounts": [{"name": "own", "mountPath": each} for each in ("/models", str(project.folder))],
    }
    pod = {"kind": "Pod", "metadata": {"name": "chat"}, "spec": {"containers": [container]}}
    (project.folder / "pod.json").write_text(json.dumps(pod))
    given = ("--manifest", "pod.json", "--volume", "own=.")
    assert image in project.run("doctor", *given, status=None).stdout
    project.run("run", "--workload", "work.jsonl", "--out", "out.jsonl", *given)
    options = ("--requests", 8, "--output-tokens", 6, "--confirm", 0, "--concurrency", 4, "--tune", "max-num-seqs=2")
    project.run("study", "--workload", "work.jsonl", *options, *given)
    pod["spec"]["containers"][0]["image"] = newer = images.derived(image, "LABEL newer=1")
    (project.folder / "pod.json").write_text(json.dumps(pod))
    assert newer in project.run("check", "--manifest", "pod.json", "--json").stdout
