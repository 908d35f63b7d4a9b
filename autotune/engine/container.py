"""Turns the user's container into one of our own: named, in the foreground and on loopback."""

import contextlib
import hashlib
import os
import subprocess
from dataclasses import replace
from pathlib import Path

from autotune.engine.command import Flag, ServeCommand
from autotune.engine.docker import after_run, host_path, mounts, split_options
from autotune.errors import InputError

_CACHE = "/root/.cache"
# These would detach it, outlive it, publish it, clash between launches or shield it from the kernel.
_NOT_FOR_TRIALS = (
    *("attach", "detach", "interactive", "tty", "sig-proxy", "name", "replace", "restart", "rm", "rmi", "cidfile"),
    *("publish", "publish-all", "ip", "ip6", "pull", "oom-kill-disable", "oom-score-adj"),
)


def container_name(identity: str) -> str:
    return f"autotune-{identity[:16]}"


def removal(client: str, name: str) -> list[list[str]]:
    """The commands that end a container. Podman's `rm --force` alone would wait ten seconds first."""
    return [[client, "kill", name], [client, "rm", "--force", name]]


def as_ours(command: ServeCommand, name: str) -> ServeCommand:
    assert command.container
    ours = (Flag("rm"), Flag("name", (name,)), Flag("oom-score-adj", ("1000",)))
    return replace(command, container=command.container.without(*_NOT_FOR_TRIALS).with_options(*ours))


def as_trial(command: ServeCommand, name: str, port: int) -> ServeCommand:
    """`command` serves on 127.0.0.1 at this port, and so does the result, seen from the host."""
    command = as_ours(command, name)
    container = command.container
    assert container
    if _CACHE not in mounts(container) and "/root" not in mounts(container):
        # A new volume starts with the image's own files, so images must not share one.
        digest = hashlib.sha256((container.image_id or container.image).encode()).hexdigest()[:12]
        container = container.with_options(Flag("volume", (f"autotune-cache-{digest}:{_CACHE}",)))
    if container.option("network") != "host":
        container = container.with_options(Flag("publish", (f"127.0.0.1:{port}:{port}",)))
        command = command.with_settings({"host": "0.0.0.0"})
    return replace(command, container=container, env={"VLLM_NO_USAGE_STATS": "1", **command.env})


def top_process(client: str, name: str) -> int | None:
    """The host's id of the container's first process, while it runs."""
    with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        asked = [client, "inspect", "--format", "{{.State.Pid}}", name]
        return int(subprocess.run(asked, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout) or None
    return None


def stoppable(argv: list[str], name: str) -> tuple[list[str], list[list[str]]]:
    """Any command, and what ends the container that it starts. `name` is for a container that has none."""
    if not (words := after_run(argv)):
        return argv, []
    options = {option.name: option.values for option in split_options(words)[0]}
    if options.keys() & {"detach", "interactive"}:
        raise InputError("A guarded container must run in the foreground, with no input.", "Remove -d and -i.")
    if "name" not in options:
        argv = [*argv[: -len(words)], "--name", name, *words]
    elif top_process(argv[0], name := options["name"][0]):
        raise InputError(f"A container named {name} is running already.", "Stop it, or choose another --name.")
    return argv, removal(argv[0], name)[:1]


def seen_from_host(command: ServeCommand) -> ServeCommand | None:
    """The command with the host's paths to the model. None if the model is a folder inside the image."""
    if not (container := command.container):
        return command
    if path := host_path(container, command.model):
        if command.model.startswith(("/", ".")) or os.path.exists(path):  # noqa: PTH110 (may be no path at all)
            return replace(command, model=str(path), container=None)
    elif command.model.startswith(("/", ".")):
        return None
    home = command.env.get("HF_HOME") or f"{_CACHE}/huggingface"
    inside = next(iter(command.values("download-dir")), command.env.get("HF_HUB_CACHE") or f"{home}/hub")
    env = {name: value for name, value in command.env.items() if name not in ("HF_HOME", "HF_HUB_CACHE")}
    cache = host_path(container, inside)
    if cache and os.path.isdir(Path(cache, f"models--{command.model.replace('/', '--')}")):  # noqa: PTH112
        env["HF_HUB_CACHE"] = str(cache)
    return replace(command.without("download-dir"), env=env, container=None)
