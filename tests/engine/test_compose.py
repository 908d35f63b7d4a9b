"""The baseline from a service in a Compose file."""

import pytest

from autotune.engine.devices import visible_devices
from autotune.engine.parse import parse_command
from autotune.engine.secrets import hide_secrets
from autotune.errors import InputError

STACK = """
name: Chat
x-gpu: &gpu
  ipc: host
  deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ['1', '2'], capabilities: [gpu]}]}}}
services:
  ui: {image: open-webui, ports: [22:22]}
  llm:
    <<: *gpu
    image: vllm/vllm-openai:${TAG:-latest}
    command: >
      --model ${MODEL} --gpu-memory-utilization 0.90
      --hf-overrides '{"a": "$$b"}' ${AUTOTUNE_UNSET}
    environment: [HF_TOKEN=$HF_TOKEN, LEVEL=no, AUTOTUNE_UNSET]
    ports: [{target: 8000, published: 8001, host_ip: 127.0.0.1}]
    volumes: [./models:/m:ro, cache:/root/.cache, {type: tmpfs, target: /tmp}]
    ulimits: {memlock: -1}
    healthcheck: {test: curl localhost}
    sysctls: {net.core.somaxconn: 1024}
volumes: {cache: }
"""


def service(folder, text, command="docker compose up -d"):
    (folder / "compose.yaml").write_text(text)
    return parse_command(command, folder)


def test_the_service_that_runs_vllm_becomes_the_run_that_does_the_same(tmp_path):
    (tmp_path / ".env").write_text('MODEL="/m/qwen" # the small one\nHF_TOKEN=SEKRET-token\n')
    command, warnings = service(tmp_path, STACK)
    assert hide_secrets(command)[0].shell() == (
        'HF_TOKEN="${HF_TOKEN:?}" docker run --ipc host --publish 127.0.0.1:8001:8000 '
        f"--volume {tmp_path}/models:/m:ro --volume chat_cache:/root/.cache --tmpfs /tmp --ulimit memlock=-1 "
        """--gpus '"device=1,2"' -e HF_TOKEN -e LEVEL=no vllm/vllm-openai:latest /m/qwen """
        """--gpu-memory-utilization 0.90 --hf-overrides '{"a": "$b"}'"""
    )
    assert visible_devices(command) == "1,2"
    assert warnings == ["The service's `sysctls` is not read, so trials run without it."]


@pytest.mark.parametrize(
    "start",
    [
        "command: [vllm, serve, m, --max-num-seqs, 4]",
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
        tmp_path, "services: {a: {image: img, command: m, environment: {A: 1}}}", "podman-compose up a"
    )
    assert command.shell() == "podman run -e A=1 -e B=2 img n"


@pytest.mark.parametrize(
    ("text", "command", "words"),
    [
        ("services: {a: {image: vllm}, b: {image: vllm}}", "up", "has: a, b"),
        ("services: {a: {image: vllm}}", "up c", "has: a"),
        ("services: {a: {build: .}}", "up", "names no image"),
        ("services: {a: {image: i, extends: b}}", "up", "extends another"),
        ("services: {a: {image: i, command: m, ports: [[1]]}}", "up", "not written as Compose wants"),
        ("services: {a: {image: i, command: m, env_file: absent.env}}", "up", "absent.env"),
        ("services: {a: {image: i, command: '${AUTOTUNE_UNSET:?}'}}", "up", "Export AUTOTUNE_UNSET"),
        ("services: {a: {image: i, command: sh -c 'pip install x; vllm serve m'}}", "up", "only a shell"),
        ("port: 1", "up", "no services"),
        ("services:\n\ta: 1", "up", "line 2"),
        ("", "-f absent.yaml up", "No such file"),
        ("", "down", "is not `up`"),
    ],
)
def test_what_cannot_be_read_is_explained(tmp_path, text, command, words):
    with pytest.raises(InputError, match=words):
        service(tmp_path, text, f"docker compose {command}")
