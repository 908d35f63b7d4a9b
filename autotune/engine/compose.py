"""Reads the service that `docker compose up` starts, as the `docker run` that does the same."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.engine.command import ComposeService
from autotune.engine.compose_file import ComposeCommand, Service
from autotune.engine.credentials import is_secret
from autotune.engine.secrets import may_hold_secret
from autotune.errors import InputError

# Compose's names for the options of `run`.
LISTS = {
    "publish": "ports",
    "volume": "volumes",
    "device": "devices",
    "cap-add": "cap_add",
    "cap-drop": "cap_drop",
    "label": "labels",
    "security-opt": "security_opt",
    "group-add": "group_add",
    "add-host": "extra_hosts",
    "dns": "dns",
    "sysctl": "sysctls",
    "tmpfs": "tmpfs",
}
SINGLE = {
    "name": "container_name",
    "hostname": "hostname",
    "ipc": "ipc",
    "shm-size": "shm_size",
    "network": "network_mode",
    "user": "user",
    "workdir": "working_dir",
    "runtime": "runtime",
    "platform": "platform",
    "restart": "restart",
    "memory": "mem_limit",
    "memory-swap": "memswap_limit",
    "oom-score-adj": "oom_score_adj",
    "cpuset-cpus": "cpuset",
    "cpus": "cpus",
    "pids-limit": "pids_limit",
    "pid": "pid",
}
SWITCHES = ("privileged", "init", "read-only")
_LIMITS = {"memory": "mem_limit", "cpus": "cpus", "pids": "pids_limit"}
_READ = {
    *(*LISTS.values(), *SINGLE.values(), "privileged", "init", "read_only", "image", "command", "entrypoint"),
    *("environment", "env_file", "extends", "ulimits", "gpus", "deploy"),
}
# These bear on when the server runs and on who reaches it, and not on how it runs. An export has the first kind.
_CARRIED = (
    "expose",
    "healthcheck",
    "logging",
    "networks",
    "pull_policy",
    "stdin_open",
    "stop_grace_period",
    "stop_signal",
    "tty",
)
_OF_THE_PROJECT = ("build", "depends_on", "profiles")
_SHORTEST_SECRET = 8


def service_as_run(
    words: list[str], variables: Mapping[str, str], folder: Path
) -> tuple[list[str], ComposeService, list[str]]:
    """The words of the `run` command, what only Compose has of the service, and warnings."""
    command = ComposeCommand.parse(words, folder, variables)
    if command.rest[:1] != ["up"]:
        raise InputError("The Compose command is not `up`.", "Write it like `docker compose -f FILE up SERVICE`.")
    project = command.config()
    name = command.service_in(project)
    service: Service = _plain(project["services"][name])
    if not service.get("image"):
        raise InputError(f"The service {name} names no image.", "Give it an `image:`, and build that.")
    limits = service.get("deploy", {}).get("resources", {}).get("limits", {})
    service |= {key: limits[limit] for limit, key in _LIMITS.items() if limit in limits}
    service |= _short_forms(service, project, command)
    entry, env = words_of(service.get("entrypoint")), service.get("environment", {})
    run = [command.client, "run", *_options(service)]
    run += [f"--env={key}={_referred_to(value, key)}" for key, value in env.items() if value is not None]
    run += [f"--entrypoint={''.join(entry[:1])}"] if service.get("entrypoint") is not None else []
    run += [service["image"], *entry[1:], *map(_referred_to, words_of(service.get("command")))]
    unread = sorted(key for key in service.keys() - {*_READ, *_CARRIED, *_OF_THE_PROJECT} if not key.startswith("x-"))
    warnings = [f"The service's `{key}` is not read, so trials run without it." for key in unread]
    return run, _beside_run(command, project, name, [*filter(None, env.values()), *run], unread), warnings


def words_of(command: str | list[str] | None) -> list[str]:
    try:
        return shlex.split(command) if isinstance(command, str) else list(command or ())
    except ValueError:
        raise InputError("The service's command has a quote that is never closed.", "Check its quotes.") from None


def _plain(value: Any) -> Any:
    """With numbers as text, and no escapes."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value if value is None or isinstance(value, bool) else str(value).replace("$$", "$")


def _referred_to(word: str, own_name: str = "") -> str:
    """An exported secret goes by its variable, so that an export names the user's own."""
    names = (name for name in (own_name, *os.environ) if os.environ.get(name) == word and is_secret(name, word))
    return next((f"${{{name}}}" for name in names if len(word) >= _SHORTEST_SECRET), word)


def _short_forms(service: Service, project: Mapping[str, Any], command: ComposeCommand) -> Service:
    def source(name: str) -> str:
        if name.startswith(("/", ".", "~")):
            return os.path.normpath(command.home / Path(name).expanduser())
        declared = project.get("volumes", {}).get(name) or {}
        return str(declared.get("name") or (name if declared.get("external") else f"{command.name_of(project)}_{name}"))

    def volume(mount: Any) -> str:
        if isinstance(mount, dict):
            modes = ",".join(filter(None, ["ro" * mount.get("read_only", False), mount.get("bind", {}).get("selinux")]))
            mount = ":".join(filter(None, [mount.get("source"), mount["target"], modes]))
        name, colon, rest = mount.removesuffix(":rw").partition(":")
        return f"{source(name)}:{rest}" if colon else str(name)

    def port(each: Any) -> str:
        if isinstance(each, str):
            return each.removesuffix("/tcp")
        outer = f"{each.get('host_ip', '')}:{each.get('published', '')}".removeprefix(":")
        return f"{outer}:{each['target']}/{each.get('protocol', 'tcp')}".removeprefix(":").removesuffix("/tcp")

    mounts, hosts = service.get("volumes", ()), _listed(service.get("extra_hosts"))
    in_memory = [each for each in mounts if isinstance(each, dict) and each.get("type") == "tmpfs"]
    devices = (
        each if isinstance(each, str) else ":".join(dict.fromkeys([each["source"], each["target"]]))
        for each in service.get("devices", ())
    )
    return {
        "volumes": [volume(each) for each in mounts if each not in in_memory],
        "tmpfs": [*_listed(service.get("tmpfs")), *(each["target"] for each in in_memory)],
        "ports": list(map(port, service.get("ports", ()))),
        "devices": list(devices),
        "extra_hosts": [each.replace("=", ":", 1) for each in hosts],
    }


def _options(service: Service) -> Iterator[str]:
    for option, key in SINGLE.items():
        if service.get(key):
            yield from (f"--{option}", str(service[key]))
    for option, key in LISTS.items():
        for value in _listed(service.get(key)):
            yield from (f"--{option}", value)
    yield from (f"--{option}" for option in SWITCHES if service.get(option.replace("-", "_")))
    for name, limit in service.get("ulimits", {}).items():
        yield from (
            "--ulimit",
            f"{name}={limit}" if isinstance(limit, str) else f"{name}={limit['soft']}:{limit['hard']}",
        )
    yield from _gpus(service)


def _listed(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{name}={each}" for name, each in value.items()]
    return [value] if isinstance(value, str) else value or []


def _gpus(service: Service) -> Iterator[str]:
    reserved = service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices", [])
    for request in [{}] if service.get("gpus") == "all" else service.get("gpus") or reserved:
        ids, count = request.get("device_ids"), request.get("count", "all")
        if request.get("driver") == "cdi":
            yield from (f"--device={each}" for each in ids)
        else:
            yield from ("--gpus", f'"device={",".join(ids)}"' if ids else "all" if count == "-1" else count)


def _beside_run(
    command: ComposeCommand, project: Mapping[str, Any], name: str, values: list[str], unread: list[str]
) -> ComposeService:
    """These keys are stored, so they keep their variables unfilled, and any that may hold a secret is only named."""
    service = project["services"][name]
    wanted = [key for key in _CARRIED if key in service and service[key] != {"default": None}]
    try:
        written = command.config("--no-interpolate")["services"][name] if wanted else {}
    except InputError:
        written = {}
    # Whatever else the service is given may be a credential.
    doubtful = [
        each for each in values if len(each) >= _SHORTEST_SECRET and each not in (service["image"], "127.0.0.1")
    ]

    def is_harmless(key: str) -> bool:
        text = json.dumps(written.get(key), default=str)
        own = key != "logging" or written[key].get("options", {}).keys() <= {"max-size", "max-file", "compress", "tag"}
        return own and not may_hold_secret(text) and not any(each in text for each in doubtful)

    kept = {key: written[key] for key in wanted if key in written and is_harmless(key)}
    declared = {each: project.get("networks", {}).get(each) or {} for each in kept.get("networks", ())}
    networks = {each: {key: own[key] for key in ("name", "external") if key in own} for each, own in declared.items()}
    left_out = [key for key in (*wanted, *unread, "depends_on") if key in service and key not in kept]
    return ComposeService(name, json.dumps(kept, default=str), json.dumps(networks), tuple(left_out))
