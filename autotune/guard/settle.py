"""Waits between launches, until the last one's memory is back and the GPUs are cool."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from autotune.errors import AutotuneError
from autotune.guard.gpu import Gpu, read_gpus
from autotune.guard.guarded import available_memory
from autotune.units import GIB, format_duration, format_size

# On a DGX Spark, memory can come back minutes after an engine has exited.
PATIENCE_S = 600
_SLACK = GIB // 2
# An idle GPU that is this hot, or within ten degrees of slowing down, would throttle in the next trial.
_HOT_CELSIUS = 80

Reading = tuple[int, tuple[Gpu, ...]]


@dataclass(frozen=True)
class Footprint:
    """What the last launch found, and how low it took the host's memory."""

    available: int
    lowest: int
    gpus: tuple[Gpu, ...]


def obstacle(last: Footprint | None, floor: int, available: int, gpus: tuple[Gpu, ...], share: float = 1) -> str | None:
    """Why the next launch, which takes this share of each GPU, must wait."""
    wanted = floor
    if last:
        # Memory that other programs took since is no reason to wait, if a like launch still fits.
        taken = last.available - last.lowest
        wanted = max(floor, min(last.available - max(_SLACK, taken // 50), floor + taken + taken // 10))
    if available < wanted:
        return f"{format_size(available)} of memory is available, and the next launch needs {format_size(wanted)}"
    for gpu, before in zip(gpus, last.gpus if last else gpus, strict=False):
        fits = gpu.total and share * gpu.total + _SLACK <= (gpu.free or 0)
        if gpu.free is not None and before.free is not None and gpu.free < before.free - 2 * _SLACK and not fits:
            return f"{gpu.name} has {format_size(gpu.free)} free, against {format_size(before.free)} before"
        if gpu.temperature and gpu.temperature >= min(_HOT_CELSIUS, (gpu.slowdown_temperature or 200) - 10):
            return f"{gpu.name} is at {gpu.temperature} °C"
    return None


def look(visible: str | None) -> Reading:
    return available_memory(), read_gpus(visible)


def settle(
    last: Footprint | None, floor: int, read: Callable[[], Reading], waiting: Callable[[str], None], share: float = 1
) -> Reading:
    """Returns the available memory and the GPUs once both are fit for a launch."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        available, gpus = read()
        if not (reason := obstacle(last, floor, available, gpus, share)):
            return available, gpus
        if time.monotonic() > deadline:
            raise AutotuneError(
                f"After {format_duration(PATIENCE_S)} of waiting, {reason}.",
                "Free the memory or let the machine cool, then run the same command to resume.",
            )
        waiting(reason)
        time.sleep(0.5)
