"""The assigned GPUs, through NVML. A query can block for minutes on a sick host, so only threads ask."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import pynvml

# NVML's reasons for slow clocks that mean heat or a power fault. The ordinary power cap (0x4) is left out,
# because a busy GPU sits at it by design.
_THROTTLED = 0x8 | 0x20 | 0x40 | 0x80
_QUERY_TIMEOUT_S = 20


@dataclass(frozen=True)
class Gpu:
    """One reading. A field is None where the device does not support the query, as GB10 does for memory."""

    name: str
    total: int | None = None
    free: int | None = None
    temperature: int | None = None
    slowdown_temperature: int | None = None
    watts: float | None = None
    clock_mhz: int | None = None
    throttled: bool = False
    pids: tuple[int, ...] = ()


def read_gpus(visible: str | None) -> tuple[Gpu, ...]:
    """The GPUs that `visible`, a CUDA_VISIBLE_DEVICES list, names. Empty if NVML is absent or silent."""
    found: list[tuple[Gpu, ...]] = []

    def ask() -> None:
        with _devices(visible) as devices:
            found.append(tuple(_read(device) for device in devices))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_QUERY_TIMEOUT_S)
    return found[0] if found else ()


@contextlib.contextmanager
def _devices(visible: str | None) -> Iterator[list[object]]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield []
        return
    try:
        every = range(_ask(pynvml.nvmlDeviceGetCount) or 0)
        names = [str(index) for index in every] if visible is None else visible.replace(" ", "").split(",")
        handles = [
            _ask(pynvml.nvmlDeviceGetHandleByIndex, int(name))
            if name.isdecimal()
            else _ask(pynvml.nvmlDeviceGetHandleByUUID, name)
            for name in names
        ]
        yield [handle for handle in handles if handle is not None]
    finally:
        _ask(pynvml.nvmlShutdown)


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _read(device: object) -> Gpu:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, device)
    milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, device)
    slowdown = pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
    return Gpu(
        name=str(_ask(pynvml.nvmlDeviceGetName, device) or "GPU"),
        total=memory.total if memory else None,
        free=memory.free if memory else None,
        temperature=_ask(pynvml.nvmlDeviceGetTemperature, device, pynvml.NVML_TEMPERATURE_GPU),
        slowdown_temperature=_ask(pynvml.nvmlDeviceGetTemperatureThreshold, device, slowdown),
        watts=None if milliwatts is None else milliwatts / 1000,
        clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, device, pynvml.NVML_CLOCK_SM),
        throttled=bool((_ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, device) or 0) & _THROTTLED),
        pids=tuple(each.pid for each in _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, device) or ()),
    )


@dataclass(frozen=True)
class GpuUse:
    """The extremes over a trial, and over its GPUs."""

    peak_bytes: int | None
    peak_temperature: int | None
    peak_watts: float | None
    lowest_clock_mhz: int | None
    throttled: bool
    shared: bool
    mean_watts: float | None = None
    """Of all its GPUs together."""


class GpuWatch:
    """Reads the GPUs once a second while a trial runs."""

    def __init__(self, visible: str | None) -> None:
        self._visible = visible
        self._readings: list[list[Gpu]] = []
        self._over = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def _watch(self) -> None:
        with _devices(self._visible) as devices:
            while devices and not self._over.is_set():
                self._readings.append([_read(device) for device in devices])
                self._over.wait(1)

    def use(self, ours: Collection[int]) -> GpuUse | None:
        readings = list(self._readings)
        if not (seen := [gpu for gpus in readings for gpu in gpus]):
            return None
        watts = [sum(gpu.watts or 0 for gpu in gpus) for gpus in readings if all(gpu.watts for gpu in gpus)]
        return GpuUse(
            max((gpu.total - gpu.free for gpu in seen if gpu.total and gpu.free is not None), default=None),
            max((gpu.temperature for gpu in seen if gpu.temperature), default=None),
            max((gpu.watts for gpu in seen if gpu.watts), default=None),
            min((gpu.clock_mhz for gpu in seen if gpu.clock_mhz), default=None),
            throttled=any(gpu.throttled for gpu in seen),
            # Inside a container NVML gives the host's process ids, so one unknown id is the engine itself.
            shared=any(len(gpu.pids) > 1 and not set(gpu.pids) <= set(ours) for gpu in seen),
            mean_watts=fmean(watts) if watts else None,
        )
