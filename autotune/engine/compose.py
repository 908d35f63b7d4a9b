"""Reads the service that `docker compose up` starts, as the `docker run` that does the same."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autotune.engine.compose_file import Service, read_project, read_variables
from autotune.errors import InputError

# Compose's names for the options of `run`.
LISTS = {
    "publish": "ports",
    "volume": "volumes",
    "device": "devices",
    "cap-add": "cap_add",
    "label": "labels",
    "security-opt": "security_opt",
    "group-add": "group_add",
    "add-host": "extra_hosts",
    "tmpfs": "tmpfs",
}
SINGLE = {
    "name": "container_name",
    "ipc": "ipc",
    "shm-size": "shm_size",
    "network": "network_mode",
    "user": "user",
    "workdir": "working_dir",
    "runtime": "runtime",
    "restart": "restart",
    "memory": "mem_limit",
    "oom-score-adj": "oom_score_adj",
    "cpuset-cpus": "cpuset",
    "cpus": "cpus",
    "pid": "pid",
}
SWITCHES = ("privileged", "init", "read-only")
_READ = {
    *(*LISTS.values(), *SINGLE.values(), "privileged", "init", "read_only", "image", "command", "entrypoint"),
    *("environment", "env_file", "ulimits", "gpus", "deploy"),
}
# These bear on when the server runs and on who reaches it, and not on how it runs.
_BESIDE_THE_POINT = {
    *("build", "depends_on", "expose", "healthcheck", "hostname", "logging", "networks", "profiles", "pull_policy"),
    *("stdin_open", "stop_grace_period", "tty"),
}
_WITH_VALUE = ("-f", "--file", "-p", "--project-name", "--env-file", "--profile", "--pull", "-t", "--timeout")


def is_compose(words: list[str]) -> bool:
    return bool(re.match(r"(\S*/)?(docker|podman)[- ]compose( |$)", " ".join(words[:2])))


def service_as_run(words: list[str], variables: Mapping[str, str], folder: Path) -> tuple[list[str], list[str]]:
    """The words of the `run` command, and warnings."""
    options, (verb, *names) = _split_options(words[1 + (words[1:2] == ["compose"]) :])
    if verb != "up":
        raise InputError("The Compose command is not `up`.", "Write it like `docker compose -f FILE up SERVICE`.")
    project = read_project(
        folder,
        files=[value for name, value in options if name in ("-f", "--file")],
        env_files=[value for name, value in options if name == "--env-file"],
        name=next((value for name, value in options if name in ("-p", "--project-name")), None),
        variables=variables,
    )
    name = _choose(project.services, names)
    try:
        service = project.service(name)
        if "image" not in service or "extends" in service:
            raise InputError(
                f"The service {name} {'extends another' if 'extends' in service else 'names no image'}.",
                "Give it an `image:`, and all its settings. `docker compose config` prints such a file.",
            )
        entry = _split(service.get("entrypoint"))
        env = read_variables(service.get("env_file"), project.folder) | service.get("environment", {})
        run = [words[0].removesuffix("-compose"), "run", *_options(service)]
        run += [f"--env={key}" if value is None else f"--env={key}={value}" for key, value in env.items()]
        run += [f"--entrypoint={''.join(entry[:1])}"] if service.get("entrypoint") is not None else []
        run += [str(service["image"]), *entry[1:], *_split(service.get("command"))]
    except (TypeError, LookupError, AttributeError, ValueError):
        raise InputError(
            f"The service {name} is not written as Compose wants it.", "`docker compose config` shows what is wrong."
        ) from None
    unread = sorted(key for key in service.keys() - _READ - _BESIDE_THE_POINT if not key.startswith("x-"))
    return run, [f"The service's `{key}` is not read, so trials run without it." for key in unread]


def _split_options(words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    options, rest, remaining = [], [], iter(words)
    for word in remaining:
        name, assigns, value = word.partition("=")
        if name in _WITH_VALUE:
            options.append((name, value if assigns else next(remaining, "")))
        elif not word.startswith("-"):
            rest.append(word)
    return options, rest or [""]


def _choose(services: Mapping[str, Service], named: list[str]) -> str:
    """The one that is named, or else the one that runs vLLM."""

    def runs_vllm(name: str) -> bool:
        return any("vllm" in str(services[name].get(key)) for key in ("image", "entrypoint", "command"))

    candidates = named or list(services)
    if all(name in services for name in candidates):
        chosen = candidates if len(candidates) == 1 else list(filter(runs_vllm, candidates))
        if len(chosen) == 1:
            return chosen[0]
    raise InputError(
        f"It is not clear which service to tune. The Compose file has: {', '.join(services)}.",
        "Name one of them after `up`.",
    )


def _split(command: Any) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else list(map(_text, command or ()))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _options(service: Service) -> Iterator[str]:
    for option, key in SINGLE.items():
        if service.get(key):
            yield from (f"--{option}", _text(service[key]))
    for option, key in LISTS.items():
        for value in _listed(service.get(key)):
            yield from (f"--{option}", _text(value))
    yield from (f"--{option}" for option in SWITCHES if service.get(option.replace("-", "_")) == "true")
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
