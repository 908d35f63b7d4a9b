"""Which of the host's GPUs a command sees."""

import re
from dataclasses import replace

from autotune.engine.command import Container, Flag, ServeCommand

VISIBLE = "CUDA_VISIBLE_DEVICES"
_RUNTIME_VISIBLE = "NVIDIA_VISIBLE_DEVICES"
_CDI = "nvidia.com/gpu="


def visible_devices(command: ServeCommand) -> str | None:
    """A list of the host's GPUs, or None for all of them."""
    inner = command.env.get(VISIBLE)
    passed = _passed_in(command, command.container) if command.container else None
    if not passed:
        return inner
    if inner is None:
        return ",".join(passed)
    # A container numbers the GPUs that it is given from zero.
    renumbered = {str(at): name for at, name in enumerate(passed)}
    return ",".join(renumbered.get(name, name) for name in inner.split(","))


def on_devices(command: ServeCommand, devices: str) -> ServeCommand:
    """The command on these GPUs of the host. A container is given all, so that their numbers stay the host's."""
    if (container := command.container) and _passed_in(command, container):
        options = dict.fromkeys(map(_widened, container.options))
        command = replace(command, container=replace(container, options=tuple(options)))
        if _RUNTIME_VISIBLE in command.env:
            command = command.with_env({_RUNTIME_VISIBLE: "all"})
    return command.with_env({VISIBLE: devices})


def _widened(option: Flag) -> Flag:
    if option.name == "gpus":
        return Flag("gpus", ("all",))
    return Flag("device", (f"{_CDI}all",)) if option.name == "device" and _CDI in option.values[0] else option


def _passed_in(command: ServeCommand, container: Container) -> list[str] | None:
    gpus = container.option("gpus") or ""
    if named := re.search(r"device=((?:(?:\d+|GPU-[\w-]+|MIG-[\w-]+),?)+)", gpus):
        return named[1].rstrip(",").split(",")
    if counted := re.fullmatch(r"(?:count=)?(\d{1,3})", gpus):
        return [str(index) for index in range(int(counted[1]))]
    devices = [each.values[0] for each in container.options if each.name == "device"]
    names = [each.removeprefix(_CDI) for each in devices if each.startswith(_CDI)]
    names = names or command.env.get(_RUNTIME_VISIBLE, "all").split(",")
    return None if gpus or "all" in names else names
