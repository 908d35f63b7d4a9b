"""Turns the user's container into one of our own: named, in the foreground and on loopback."""

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from autotune.engine.command import Flag, ServeCommand
from autotune.engine.docker import host_path, mounts

_CACHE, _ANYBODYS, _CACHE_ROOT = "/root/.cache", "/var/tmp", "VLLM_CACHE_ROOT"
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
    command = _with_own_shared_memory(_with_cache(as_ours(command, name)))
    container = command.container
    assert container
    if container.option("network") != "host":
        container = container.with_options(Flag("publish", (f"127.0.0.1:{port}:{port}",)))
        command = command.with_settings({"host": "0.0.0.0"})
    return replace(command, container=container, env={"VLLM_NO_USAGE_STATS": "1", **command.env})


def cache_volume(image: str, user: str) -> str:
    """A new volume starts with the image's own files, so images must not share one."""
    return f"autotune-cache-{hashlib.sha256((image + user).encode()).hexdigest()[:12]}"


def _with_cache(command: ServeCommand) -> ServeCommand:
    """A volume keeps what the engine compiles. For another user than root, it lies where anybody may write."""
    container = command.container
    assert container
    user = (container.option("user") or container.image_user).partition(":")[0]
    is_root, mounted = user in ("", "root", "0"), mounts(container)
    if mounted.keys() & ({_CACHE, "/root"} if is_root else {_ANYBODYS}) or (not is_root and _CACHE_ROOT in command.env):
        return command
    name = cache_volume(container.image_id or container.image, "" if is_root else user)
    volume = Flag("volume", (f"{name}:{_CACHE if is_root else _ANYBODYS}",))
    command = replace(command, container=container.with_options(volume))
    return command if is_root else command.with_env({_CACHE_ROOT: f"{_ANYBODYS}/vllm"})


def _with_own_shared_memory(command: ServeCommand) -> ServeCommand:
    """As large as the host's, where a killed engine's files would stay, belong to root, and hold memory."""
    container = command.container
    assert container
    shares = command.get("kv-transfer-config") or any(name.startswith(("CUDA_MPS", "LMCACHE")) for name in command.env)
    if container.option("ipc") != "host" or shares or "/dev/shm" in mounts(container):
        return command
    size = Flag("shm-size", (str(shutil.disk_usage("/dev/shm").total),))
    return replace(command, container=container.without("ipc", "shm-size").with_options(size))


def memory_limit(command: ServeCommand) -> int | None:
    """The container's own, in bytes."""
    written = command.container.option("memory") if command.container else None
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", (written or "").lower())
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " ")) or None if size else None


def met_its_limit(client: str, name: str, since: float) -> bool:
    """Whether the kernel has killed one of its processes for memory. The others often exit with no word of that."""
    period = ["--since", f"{since:.0f}", "--until", f"{time.time():.3f}"]
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        asked = [client, "events", *period, "--filter", f"container={name}", "--filter", "event=oom"]
        return bool(subprocess.run(asked, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout)
    return False


def top_process(client: str, name: str) -> int | None:
    """The host's id of the container's first process, while it runs."""
    with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        asked = [client, "inspect", "--format", "{{.State.Pid}}", name]
        return int(subprocess.run(asked, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout) or None
    return None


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
