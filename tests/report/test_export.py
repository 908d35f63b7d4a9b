"""Each export starts the engine with the arguments that were measured."""

import json
import os
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest
import yaml
from fake_vllm import EXECUTABLE
from harness import Project, fetch, serving
from inprocess import invoke, study

from autotune.cli.stored import read_study
from autotune.engine.command import Flag, ServeCommand
from autotune.engine.parse import parse_command
from autotune.engine.secrets import hide_secrets
from autotune.report.export import recommend, render

HOSTILE = [
    *("a b", "it's", '"q"', "$(touch hit)", "`touch hit`", "${HOME}", "; touch hit", ";", "*", "~", "#", "", "!!"),
    *("line\n[Service]\nExecStart=x", "back\\", "100%h", "日本語", "no", "010", "1:30", "null", "a: b", "\t"),
]
SERVE = shlex.split(
    "--host 127.0.0.1 --port 8123 --served_model_name a b --no-enable-prefix-caching -tp 1 -O1 --max-model-len=4K "
    """--limit-mm-per-prompt.image 0 --hf-overrides '{"a": "b c"}' --enforce-eager --revision 010 --tokenizer 名"""
)


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("export"))
    project.env["VLLM_USE_SOMETHING"] = "a b"
    study(project, serve=SERVE)
    del project.env["VLLM_USE_SOMETHING"]
    return project


@pytest.fixture(scope="module")
def chosen(studied):
    return recommend(read_study(str(studied.folder / "autotune.db"), None)[0], None)


def exported(chosen, command, format):
    if isinstance(command, str):
        command = hide_secrets(parse_command(command)[0])[0]
    return render(replace(chosen, command=command), format)


def hostile(executable="vllm"):
    flags = tuple(Flag(f"flag{n}", (text,)) for n, text in enumerate(HOSTILE))
    return ServeCommand("my model", flags, {f"V{n}": text for n, text in enumerate(HOSTILE)}, executable)


@pytest.mark.parametrize("format", ["shell", "yaml"])
def test_the_export_starts_a_server_with_the_measured_flags(studied, format):
    command = text = invoke(studied, "export", "--format", format).stdout
    if format == "yaml":
        (studied.folder / "serve.yaml").write_text(text)
        command = next(line for line in text.splitlines() if "--config serve.yaml" in line).lstrip("# ")
    with serving(command, studied.folder / "log", studied.env, studied.folder) as url:
        assert json.loads(fetch(f"{url}/models"))["data"][0]["id"] == "a"
    measured, *_, started = studied.events("launch")
    assert started["flags"]["enable-prefix-caching"] is False
    how = {"port": None, "config": None}
    assert started["flags"] | how == measured["flags"] | how
    assert started["env"]["VLLM_USE_SOMETHING"] == "a b"


def test_the_shell_export_is_only_the_command_with_the_users_words_and_port(studied):
    result = invoke(studied, "export")
    assert result.stdout.count("\n") == 1
    assert shlex.join([str(EXECUTABLE), "serve", "./tiny", *SERVE]) in result.stdout
    assert studied.events("launch")[0]["flags"]["port"] != 8123
    assert "Unconfirmed" in result.stderr


def test_an_export_is_utf8_in_any_locale(studied, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "'名'" in studied.run("export").stdout


def test_the_json_export_has_the_client_too(studied):
    content = json.loads(invoke(studied, "export", "--format", "json", "--trial", 0).stdout)
    assert content["command"][: 3 + len(SERVE)] == [str(EXECUTABLE), "serve", "./tiny", *SERVE]
    assert (content["client"]["concurrency"], content["confirmed"]) == (2, False)
    assert min(content["client"]["timeout_s"], content["job_s"]) > 0


@pytest.mark.parametrize(
    ("options", "words", "status"),
    [
        (("--format", "xml"), "shell, yaml, json, compose, systemd", 2),
        (("--trial", 99), "no trial 99", 2),
        (("--trial", -1), "no trial -1", 2),
        (("--db", "absent.db"), "no study", 2),
        (("--slo", "e2e.p95<=0.001ms"), "nothing to export", 1),
    ],
)
def test_a_refusal_leaves_stdout_empty(studied, options, words, status):
    result = invoke(studied, "export", *options, status=status)
    assert (result.stdout, words in result.stderr) == ("", True)


@pytest.fixture
def echo(tmp_path):
    """An executable with an awkward path, which prints its arguments and variables."""
    script = tmp_path / "it's my=vllm"
    script.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"; env -0 >&2\n")
    script.chmod(0o755)
    return script


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize("wrap", [False, True])
def test_hostile_text_survives_the_shell(echo, shell, wrap):
    command = hostile(str(echo))
    result = subprocess.run([shell, "-c", command.shell(wrap=wrap)], capture_output=True, text=True, cwd=echo.parent)
    assert result.stdout.split("\0")[:-1] == command.argv[1:]
    assert {f"{name}={value}" for name, value in command.env.items()} <= set(result.stderr.split("\0"))
    assert list(echo.parent.iterdir()) == [echo]


@pytest.mark.parametrize(("key", "printed"), [("a 'b' $c", "serve\0m\0--api-key\0a 'b' $c\0"), ("", "")])
def test_the_shell_export_takes_its_key_from_the_environment_or_does_not_start(chosen, echo, key, printed):
    text = exported(chosen, f"{shlex.quote(str(echo))} serve m --api-key hunter2", "shell")
    result = subprocess.run(["sh", "-c", text], capture_output=True, text=True, env=os.environ | {"VLLM_API_KEY": key})
    assert result.stdout == printed


def test_hostile_text_survives_yaml(chosen):
    content = yaml.safe_load(exported(chosen, hostile(), "yaml"))
    assert list(content.values()) == ["my model", *HOSTILE]


def test_what_yaml_cannot_hold_stays_on_the_command_line(chosen):
    text = exported(chosen, "vllm serve m --api-key hunter2 --x --no-x --x --y=-z --max-model-len -1", "yaml")
    assert yaml.safe_load(text) == {"model": "m", "max-model-len": -1}
    assert '--config serve.yaml --api-key "${VLLM_API_KEY:?}" --x --no-x --x --y=-z\n' in text


def service(chosen, command):
    return yaml.safe_load(exported(chosen, command, "compose"))["services"]["vllm"]


def test_compose_publishes_only_the_users_address_and_mounts_what_the_command_names(chosen):
    found = service(
        chosen,
        "CUDA_VISIBLE_DEVICES=1,2 HF_HOME=/hf HF_TOKEN=hunter2 vllm serve tiny --host 127.0.0.1 --port 81 -tp 2 "
        f"--lora-modules sql=/loras/sql --tokenizer org/name --chat-template {'語' * 100}",
    )
    assert (found["image"], found["ports"]) == ("vllm/vllm-openai:v0.32.0", ["127.0.0.1:81:81"])
    assert found["command"][-2:] == ["--host", "0.0.0.0"]
    assert found["environment"] == {"HF_TOKEN": "${HF_TOKEN:?}"}
    assert [each["source"] for each in found["volumes"]] == ["/hf/hub", f"{chosen.spec.folder}/tiny", "/loras/sql"]
    assert found["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["1", "2"]


def test_compose_interpolates_no_hostile_text_and_asks_for_no_gpu_on_the_cpu(chosen):
    found = service(replace(chosen, spec=replace(chosen.spec, engine_version="0.32.0+cpu")), hostile())
    escaped = [text.replace("$", "$$") for text in HOSTILE]
    assert found["command"][2:-2:2] == list(found["environment"].values()) == escaped
    assert "deploy" not in found


def directives(unit, name):
    return [line.partition("=")[2] for line in unit.splitlines() if line.startswith(f"{name}=")]


def test_the_units_command_serves_under_the_guard(studied):
    unit = invoke(studied, "export", "--format", "systemd").stdout
    (command,), (folder,) = directives(unit, "ExecStart"), directives(unit, "WorkingDirectory")
    assert " guard --memory-floor " in command
    env = dict(shlex.split(each)[0].split("=", 1) for each in directives(unit, "Environment"))
    with serving(f"exec {command}", studied.folder / "log", studied.env | env, folder):
        started = studied.events("launch")[-1]
    assert started["argv"][: 2 + len(SERVE)] == ["serve", "./tiny", *SERVE]
    assert started["env"]["VLLM_USE_SOMETHING"] == "a b"


def test_the_unit_does_not_start_without_each_secret_that_the_engine_reads(chosen):
    unit = exported(chosen, "HF_TOKEN=$MINE vllm serve m --api-key hunter2", "systemd")
    assert "# Set HF_TOKEN, VLLM_API_KEY in " in unit
    checks = " && ".join(directives(unit, "ExecStartPre")).replace("$$", "$")
    envs = [{"HF_TOKEN": "a", "VLLM_API_KEY": "b"}, {"HF_TOKEN": "a"}, {"VLLM_API_KEY": "b"}]
    assert [subprocess.run(checks, shell=True, env=env).returncode for env in envs] == [0, 1, 1]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
@pytest.mark.parametrize("command", [hostile(), "vllm serve m --api-key hunter2"], ids=["hostile", "secret"])
def test_systemd_accepts_the_unit(chosen, tmp_path, command):
    unit = exported(replace(chosen, caveats=["a\\\nExecStart=x\\"]), command, "systemd")
    (tmp_path / "served.service").write_text(unit)
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / "served.service"], capture_output=True, text=True)
    assert (result.returncode, "served.service" in result.stderr) == (0, False), result.stderr
    assert len(directives(unit, "ExecStart")) == 1
