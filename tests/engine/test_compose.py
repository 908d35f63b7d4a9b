"""The baseline from a service in a Compose file."""

import pytest
from containers import compose_program

from autotune.engine.container import memory_limit
from autotune.engine.devices import visible_devices
from autotune.engine.docker import mounts
from autotune.engine.parse import parse_command
from autotune.engine.secrets import hide_secrets
from autotune.errors import InputError

STACK = """
x-gpu: &gpu
  ipc: host
  deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ['1', '2'], capabilities: [gpu]}]}}}
services:
  ui: {image: open-webui, ports: ["22:22"]}
  llm:
    <<: *gpu
    image: vllm/vllm-openai:${TAG:-latest}
    command: >
      --model ${MODEL} --gpu-memory-utilization 0.90
      --hf-overrides '{"a": "$$b"}' ${AUTOTUNE_UNSET}
    environment: [HF_TOKEN=$HF_TOKEN, LEVEL=no, AUTOTUNE_UNSET]
    ports: ["127.0.0.1:8001:8000"]
    volumes: [./models:/m:ro, "cache:/root/.cache", {type: tmpfs, target: /tmp}]
    ulimits: {memlock: -1}
    healthcheck: {test: curl localhost}
    oom_kill_disable: true
volumes: {cache: }
"""


@pytest.fixture(params=["first", "current"], autouse=True)
def generation(request, monkeypatch, tmp_path_factory):
    """`docker compose` means this generation's program, and no plugin of the machine's."""
    if not (program := compose_program(request.param)):
        pytest.skip(f"the machine has no Compose of the {request.param} generation")
    folder = tmp_path_factory.mktemp("bin")
    (folder / "docker-compose").symlink_to(program)
    monkeypatch.setenv("PATH", str(folder))


def service(folder, text, command="docker compose up -d"):
    (folder / "compose.yaml").write_text(text)
    return parse_command(command, folder)


def test_the_service_that_runs_vllm_becomes_the_run_that_does_the_same(tmp_path):
    (tmp_path / ".env").write_text('MODEL="/m/qwen" # the small one\nHF_TOKEN=SEKRET-token\n')
    command, warnings = service(tmp_path, STACK, "docker compose -p chat up -d")
    assert hide_secrets(command)[0].shell() == (
        'HF_TOKEN="${HF_TOKEN:?}" docker run --ipc host --publish 127.0.0.1:8001:8000 '
        f"--volume {tmp_path}/models:/m:ro --volume chat_cache:/root/.cache --tmpfs /tmp --ulimit memlock=-1 "
        """--gpus '"device=1,2"' -e HF_TOKEN -e LEVEL=no vllm/vllm-openai:latest /m/qwen """
        """--gpu-memory-utilization 0.90 --hf-overrides '{"a": "$b"}'"""
    )
    assert visible_devices(command) == "1,2"
    assert warnings == ["The service's `oom_kill_disable` is not read, so trials run without it."]
    assert command.container.service.left_out == ("oom_kill_disable",)


def test_files_are_found_and_merged_as_compose_does_it(tmp_path):
    (tmp_path / "stack").mkdir()
    (tmp_path / "stack/.env").write_text("SEQS=4\nCOUNT=${SEQS}0\n")
    (tmp_path / "base.yml").write_text("services: {b: {image: img, volumes: ['/old:/m', '/kept:/k']}}")
    (tmp_path / "own.yml").write_text(
        f"services:\n  a:\n    extends: {{file: {tmp_path}/base.yml, service: b}}\n    command: m --max-num-seqs $COUNT"
    )
    (tmp_path / "more.yml").write_text(
        "services: {a: {volumes: ['/new:/m'], deploy: {resources: {limits: {memory: '1073741824'}}}}}"
    )
    command, _ = parse_command("COMPOSE_FILE=own.yml:more.yml docker compose --project-directory stack up", tmp_path)
    assert mounts(command.container) == {"/m": "/new", "/k": "/kept"}
    assert (memory_limit(command), command.get("max-num-seqs")) == (2**30, 40)


@pytest.mark.parametrize(
    "key",
    [
        "healthcheck: {test: 'curl -H \"Authorization: Bearer ${KEY}\" localhost'}",
        "healthcheck: {test: 'curl -H \"Authorization: Bearer hunter-two\" localhost'}",
        "healthcheck: {test: check hunter-two}, environment: {VLLM_API_KEY: hunter-two}",
        "logging: {driver: splunk, options: {splunk-token: hunter-two}}",
    ],
)
def test_no_secret_is_kept_among_the_other_keys(tmp_path, key):
    (tmp_path / ".env").write_text("KEY=hunter-two\n")
    command, _ = service(tmp_path, f"services: {{a: {{image: img, command: m, {key}}}}}")
    assert "hunter" not in repr(hide_secrets(command)[0])


def test_an_exported_secret_keeps_its_own_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_TOKEN", "sk-0123456789")
    command, _ = service(tmp_path, "services: {a: {image: img, command: m --api-key $TEAM_TOKEN}}")
    assert hide_secrets(command)[0].needed == ["TEAM_TOKEN"]


@pytest.mark.parametrize(
    "start",
    [
        "command: [vllm, serve, m, --max-num-seqs, '4']",
        "entrypoint: [vllm, serve], command: m --max-num-seqs 4",
        "entrypoint: /bin/bash -c, command: ['vllm serve m --max-num-seqs $$N'], environment: {N: 4}",
        "entrypoint: [], command: bash -c 'vllm serve m --max-num-seqs 4'",
    ],
)
def test_each_way_to_start_vllm(tmp_path, start):
    command, _ = service(tmp_path, f"services: {{a: {{image: img, {start}}}}}")
    assert (command.model, command.argv[-4:]) == ("m", ["serve", "m", "--max-num-seqs", "4"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_override_from_windows_replaces_the_command_and_adds_variables(tmp_path, encoding):
    override = "services:\r\n  a:\r\n    command: n\r\n    environment: [B=2]\r\n"
    (tmp_path / "compose.override.yaml").write_bytes(override.encode(encoding))
    command, _ = service(
        tmp_path, "services: {a: {image: img, command: m, environment: {A: 1}}}", "docker-compose up a"
    )
    assert command.shell() == "docker run -e A=1 -e B=2 img n"


@pytest.mark.parametrize(
    ("text", "command", "words"),
    [
        ("services: {a: {image: vllm}, b: {image: vllm}}", "up", "has: a, b"),
        ("services: {a: {image: vllm}}", "up c", "has: a"),
        ("services: {a: {build: .}}", "up", "names no image"),
        ("services: {a: {image: i, command: m, ports: [[1]]}}", "up", "cannot read the project: .*ports"),
        ("services: {a: {image: i, command: m, env_file: absent.env}}", "up", "absent.env"),
        ("services: {a: {image: i, command: '${AUTOTUNE_UNSET:?}'}}", "up", "AUTOTUNE_UNSET|mandatory"),
        ("services: {a: {image: i, command: sh -c 'pip install x; vllm serve m'}}", "up", "only a shell"),
        ("port: 1", "up", "cannot read the project"),
        ("services:\n\ta: 1", "up", "line 2|L2"),
        ("", "-f absent.yaml up", "o such file"),
        ("", "down", "is not `up`"),
    ],
)
def test_what_cannot_be_read_is_explained(tmp_path, text, command, words):
    with pytest.raises(InputError, match=words):
        service(tmp_path, text, f"docker compose {command}")
