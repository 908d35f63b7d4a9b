"""Takes the place of NVIDIA's `pynvml` when its folder is on PYTHONPATH, and reports the one emulated GPU."""

import runpy
from pathlib import Path
from types import SimpleNamespace

DEVICE = runpy.run_path(str(Path(__file__).parents[1] / "device.py"))["DEVICE"]
UUID = "GPU-emulated"
NVML_TEMPERATURE_GPU, NVML_TEMPERATURE_THRESHOLD_SLOWDOWN, NVML_CLOCK_SM = 0, 1, 1


class NVMLError(Exception):
    pass


def _constant(value):
    return lambda *_: value


nvmlInit = nvmlShutdown = _constant(None)
nvmlDeviceGetCount = _constant(1)
nvmlDeviceGetName = _constant(DEVICE.name)
nvmlDeviceGetTemperatureThreshold = _constant(89)
nvmlDeviceGetCurrentClocksThrottleReasons = _constant(0)
nvmlDeviceGetClockInfo = _constant(1980)


def nvmlDeviceGetHandleByIndex(index):
    if index not in (0, UUID):
        raise NVMLError("not found")
    return UUID


nvmlDeviceGetHandleByUUID = nvmlDeviceGetHandleByIndex


def nvmlDeviceGetMemoryInfo(_):
    return SimpleNamespace(total=DEVICE.total, free=DEVICE.free)


def nvmlDeviceGetComputeRunningProcesses(_):
    return [SimpleNamespace(pid=pid) for pid in DEVICE.holders()]


def nvmlDeviceGetTemperature(*_):
    return 60 if DEVICE.holders() else 35


def nvmlDeviceGetPowerUsage(_):
    return 400_000 if DEVICE.holders() else 70_000
