"""A Compose file for vLLM's own image."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from autotune.engine.command import ServeCommand
from autotune.engine.rules import gpus_used
from autotune.report.export.recommendation import Recommendation

# These name things on the host, which the container does not see.
_HOST_ONLY = re.compile(r"PATH|LD_\w+|CUDA_HOME|CUDA_VISIBLE_DEVICES|HF_HOME|HF_HUB_CACHE|VLLM_CACHE_ROOT")

_FILE_FLAGS = (
    *("tokenizer", "chat-template", "generation-config", "hf-config-path", "lora-modules", "speculative-config.model"),
    *("tool-parser-plugin", "reasoning-parser-plugin", "ssl-keyfile", "ssl-certfile", "ssl-ca-certs"),
)


def render(chosen: Recommendation) -> str:
    command, spec = chosen.command, chosen.spec
    release, _, build = spec.engine_version.partition("+")
    on_cpu = "cpu" in build
    tag = f"v{release}" if re.fullmatch(r"[\d.]+", release) else "latest"
    port = command.get("port") or 8000
    host = next(iter(command.values("host")), "0.0.0.0").replace("localhost", "127.0.0.1")
    inside = command.with_settings({"host": "0.0.0.0"})
    service: dict[str, Any] = {
        "image": f"vllm/vllm-openai{'-cpu' if on_cpu else ''}:{tag}",
        "entrypoint": ["vllm", "serve"],
        "command": [_word(command, word) for word in inside.argv[2:]],
        "environment": {
            name: _word(command, value) for name, value in command.env.items() if not _HOST_ONLY.fullmatch(name)
        },
        "ports": [_text(f"[{host}]:{port}:{port}" if ":" in host else f"{host}:{port}:{port}")],
        "working_dir": _text(spec.folder),
        "volumes": _volumes(command, Path(spec.folder)),
        "ipc": "host",
        "oom_score_adj": 1000,
    }
    if not on_cpu:
        visible = command.env.get("CUDA_VISIBLE_DEVICES")
        which = {"device_ids": visible.split(",")} if visible else {"count": gpus_used(command)}
        service["deploy"] = {
            "resources": {"reservations": {"devices": [{"driver": "nvidia", **which, "capabilities": ["gpu"]}]}}
        }
    header = chosen.comments("The study measured the engine outside this image, and no watchdog guards the container.")
    return header + yaml.safe_dump({"services": {"vllm": service}}, sort_keys=False, width=10_000)


def _volumes(command: ServeCommand, folder: Path) -> list[dict[str, object]]:
    """The model cache, and each local file that the command names, at the path that it has on the host."""
    home = command.env.get("HF_HOME")
    cache = command.env.get("HF_HUB_CACHE") or (f"{home}/hub" if home else "~/.cache/huggingface/hub")
    volumes: list[dict[str, object]] = [
        {
            "type": "bind",
            "source": _text(cache),
            "target": "/root/.cache/huggingface/hub",
            "bind": {"create_host_path": True},
        }
    ]
    named = [command.model]
    for name in _FILE_FLAGS:
        named += [value.partition("=")[2] if name == "lora-modules" else value for value in command.values(name)]
    for word in dict.fromkeys(filter(None, named)):
        if word.startswith(("/", "./", "../")) or os.path.exists(folder / word):  # noqa: PTH110 (may be no path at all)
            path = _text(str(folder / word))
            volumes.append({"type": "bind", "source": path, "target": path, "read_only": True})
    return volumes


def _word(command: ServeCommand, word: str) -> str:
    name = command.secret_in(word)
    return f"${{{name}:?}}" if name else _text(word)


def _text(text: str) -> str:
    return text.replace("$", "$$")
