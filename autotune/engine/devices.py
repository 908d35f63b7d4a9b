"""Which of the host's GPUs a command sees."""

import re
from dataclasses import replace

from autotune.engine.command import Container, Flag, ServeCommand

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
_ROCM_VISIBLE = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_RUNTIME_VISIBLE = "NVIDIA_VISIBLE_DEVICES"
_CDI = "nvidia.com/gpu="


def visible_devices(command: ServeCommand) -> str | None:
    """A list of the host's GPUs, or None for all of them."""
    inner = next((command.env[name] for name in (VISIBLE, *_ROCM_VISIBLE) if name in command.env), None)
    passed = _passed_in(command, command.container) if command.container else None
    if not passed:
        return inner
    if inner is None:
        return ",".join(passed)
    # A container numbers the GPUs that it is given from zero.
    renumbered = {str(at): name for at, name in enumerate(passed)}
    return ",".join(renumbered.get(name, name) for name in inner.split(","))


def on_devices(command: ServeCommand, devices: str) -> ServeCommand:
    """The command on these GPUs of the host, by the numbers that NVML and `nvidia-smi` give them."""
    if not (container := command.container) or not _passed_in(command, container):
        # Left to itself, CUDA numbers the fastest GPU first. ROCm reads the same list, unless its own disagrees.
        env = {name: value for name, value in command.env.items() if name not in _ROCM_VISIBLE}
        return replace(command, env=env | {VISIBLE: devices, ORDER: "PCI_BUS_ID"})
    bare = on_any_devices(command)
    assert bare.container
    if container.option("gpus"):
        return replace(bare, container=bare.container.with_options(Flag("gpus", (f'"device={devices}"',))))
    if any(map(_passes_a_gpu, container.options)):
        named = (Flag("device", (_CDI + name,)) for name in devices.split(","))
        return replace(bare, container=bare.container.with_options(*named))
    return bare.with_env({_RUNTIME_VISIBLE: devices})


def on_any_devices(command: ServeCommand) -> ServeCommand:
    """Without all that chooses its GPUs."""
    choosing = (VISIBLE, ORDER, _RUNTIME_VISIBLE, *_ROCM_VISIBLE)
    env = {name: value for name, value in command.env.items() if name not in choosing}
    if container := command.container:
        container = replace(container, options=tuple(each for each in container.options if not _passes_a_gpu(each)))
    return replace(command, env=env, container=container)


def asks_for_gpus(command: ServeCommand) -> bool:
    """Whether its container is given any."""
    container = command.container
    assert container
    return any(map(_passes_a_gpu, container.options)) or container.option("runtime") == "nvidia"


def _passes_a_gpu(option: Flag) -> bool:
    return option.name == "gpus" or (option.name == "device" and option.values[0].startswith(_CDI))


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
