"""A Compose file: for the user's own container, or else for vLLM's image."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import yaml

from autotune.engine.command import ComposeService, Container, ServeCommand, parse_value
from autotune.engine.compose import LISTS, SINGLE, SWITCHES
from autotune.engine.compose_file import Service
from autotune.engine.devices import VISIBLE, visible_devices
from autotune.engine.installation import is_cpu_build
from autotune.engine.rules import gpus_used
from autotune.report.export.recommendation import Recommendation

# These name things on the host, which the container does not see.
_HOST_ONLY = re.compile(r"PATH|LD_\w+|CUDA_HOME|CUDA_VISIBLE_DEVICES|HF_HOME|HF_HUB_CACHE|VLLM_CACHE_ROOT")

_NUMBERS = ("oom-score-adj", "cpus", "pids-limit", "memory", "memory-swap", "shm-size")
_FILE_FLAGS = (
    *("tokenizer", "chat-template", "generation-config", "hf-config-path", "lora-modules", "speculative-config.model"),
    *("tool-parser-plugin", "reasoning-parser-plugin", "ssl-keyfile", "ssl-certfile", "ssl-ca-certs"),
)


def render(chosen: Recommendation) -> str:
    container = chosen.command.container
    service, remarks = _own_container(chosen, container) if container else _vllm_image(chosen)
    own = (container and container.service) or ComposeService("vllm")
    sources = (_source(each) for each in service.get("volumes", ()))
    project = {
        "services": {own.name: service | json.loads(own.keys)},
        "volumes": {name: {"name": name} for name in sources if name and not name.startswith(("/", ".", "~", "$"))},
        "networks": json.loads(own.networks),
    }
    if network := service.get("network_mode", "host") not in ("host", "bridge") and service.pop("network_mode"):
        project["services"][own.name] = service | {"networks": [network]}
        project["networks"] = {network: {"name": network, "external": True}}
    if own.left_out:
        remarks.insert(
            0, f"Copy these keys from your own service, since they are not stored: {', '.join(own.left_out)}"
        )
    kept = {key: each for key, each in project.items() if each}
    return chosen.comments(*remarks) + yaml.safe_dump(kept, sort_keys=False, width=10_000)


def _source(volume: str | Service) -> str:
    if isinstance(volume, dict):
        return str(volume.get("source", ""))
    return volume.partition(":")[0] if ":" in volume else ""


def _mounted(mount: str) -> Service:
    keys = dict(part.partition("=")[::2] for part in mount.split(","))
    source, target = (
        keys.get("source") or keys.get("src"),
        keys.get("target") or keys.get("destination") or keys.get("dst"),
    )
    is_read_only = any(keys.get(each, "false") not in ("false", "0") for each in ("readonly", "ro"))
    return {
        "type": keys.get("type", "volume"),
        **({"source": source} if source else {}),
        "target": target,
        "read_only": is_read_only,
    }


def _own_container(chosen: Recommendation, container: Container) -> tuple[Service, list[str]]:
    command = chosen.command
    lost: list[str] = []
    words = [*container.entry, command.model, *(word for flag in command.flags for word in flag.words)]
    service: Service = {
        "image": _text(container.image),
        "command": [_word(command, word) for word in words],
        "environment": {name: _word(command, value) for name, value in command.env.items()},
    }
    for option in container.options:
        name, value = option.name, _word(command, option.values[0]) if option.values else None
        if name in LISTS:
            service.setdefault(LISTS[name], []).append(value)
        elif name in SINGLE:
            service[SINGLE[name]] = parse_value(value or "") if name in _NUMBERS else value
        elif name == "mount":
            service.setdefault("volumes", []).append(_mounted(value or ""))
        elif name in SWITCHES:
            service[name.replace("-", "_")] = value != "false"
        elif name == "entrypoint":
            service[name] = [value] if value else []
        elif name == "ulimit" and (limit := re.fullmatch(r"(\w+)=(-?\d+)(?::(-?\d+))?", value or "")):
            service.setdefault("ulimits", {})[limit[1]] = {"soft": int(limit[2]), "hard": int(limit[3] or limit[2])}
        elif name == "gpus":
            # The container's own CUDA_VISIBLE_DEVICES goes on choosing among them.
            service["deploy"] = _gpus(visible_devices(replace(command, env={})), "all")
        elif name not in ("detach", "interactive", "tty", "rm"):
            lost += option.words
    remarks = [f"Add what these options do, which is not written here: {command.quote(lost)}"] if lost else []
    return service, [*remarks, "To have it guarded, start it with `autotune guard -- docker compose up`."]


def _gpus(devices: str | None, count: int | str) -> Service:
    which = {"device_ids": devices.split(",")} if devices else {"count": count}
    return {"resources": {"reservations": {"devices": [{"driver": "nvidia", **which, "capabilities": ["gpu"]}]}}}


def _vllm_image(chosen: Recommendation) -> tuple[Service, list[str]]:
    command, spec = chosen.command, chosen.spec
    release, on_cpu = spec.engine_version.partition("+")[0], is_cpu_build(spec.engine_version)
    on_rocm = "rocm" in spec.engine_version
    tag = f"v{release}" if re.fullmatch(r"[\d.]+", release) else "latest"
    port = command.get("port") or 8000
    host = next(iter(command.values("host")), "0.0.0.0").replace("localhost", "127.0.0.1")
    inside = command.with_settings({"host": "0.0.0.0"})
    service: Service = {
        "image": f"vllm/vllm-openai{'-cpu' if on_cpu else '-rocm' if on_rocm else ''}:{tag}",
        "entrypoint": ["vllm", "serve"],
        "command": [_word(command, word) for word in inside.argv[2:]],
        "environment": {
            name: _word(command, value) for name, value in command.env.items() if not _HOST_ONLY.fullmatch(name)
        },
        "ports": [_text(f"[{host}]:{port}:{port}" if ":" in host else f"{host}:{port}:{port}")],
        "working_dir": _text(spec.folder),
        "volumes": _volumes(chosen.on_this_host, Path(spec.folder)),
        "ipc": "host",
        "oom_score_adj": 1000,
    }
    if on_rocm:
        service |= {"devices": ["/dev/kfd", "/dev/dri"], "group_add": ["video"], "security_opt": ["seccomp=unconfined"]}
        service["environment"] |= {name: _text(command.env[name]) for name in (VISIBLE,) if name in command.env}
    elif not on_cpu:
        service["deploy"] = _gpus(visible_devices(command), gpus_used(command))
    return service, ["The study measured the engine outside this image, and no watchdog guards the container."]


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
