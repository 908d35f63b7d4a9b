"""GPU probes and the wait between launches, on a mock of NVML."""

import threading
from types import SimpleNamespace

import pynvml
import pytest
from harness import wait_for

from autotune.errors import AutotuneError
from autotune.guard import gpu, machine, settle
from autotune.guard.gpu import Gpu, GpuUse, GpuWatch, read_gpus
from autotune.guard.machine import this_machine
from autotune.guard.settle import Footprint, obstacle
from autotune.units import GIB

H100 = {
    "Name": "NVIDIA H100",
    "MemoryInfo": SimpleNamespace(total=80 * GIB, free=70 * GIB),
    "Temperature": 40,
    "TemperatureThreshold": 89,
    "PowerUsage": 300_000,
    "ClockInfo": 1980,
    "CurrentClocksThrottleReasons": 0,
    "ComputeRunningProcesses": [],
}
GB10 = {"Name": "NVIDIA GB10", "Temperature": 45, "PowerUsage": 12_500}


@pytest.fixture
def devices(monkeypatch):
    """A list of devices, each the answers to its queries. Any other query is unsupported."""
    found = []

    def answer(query):
        def ask(device, *_):
            if query not in device:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return device[query]

        return ask

    def handle(index):
        if index >= len(found):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return found[index]

    for query in H100:
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{query}", answer(query))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(found))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda name: handle(int(name[4:] or 99)))
    return found


def test_readings_tolerate_unsupported_queries(devices):
    devices += [H100, GB10, {}]
    assert read_gpus(None) == (
        Gpu("NVIDIA H100", 80 * GIB, 70 * GIB, 40, 89, 300, 1980),
        Gpu("NVIDIA GB10", temperature=45, watts=12.5),
        Gpu("GPU"),
    )


@pytest.mark.parametrize(("visible", "names"), [("2, 0", "ca"), ("GPU-1", "b"), ("7", ""), ("", "")])
def test_only_the_assigned_gpus_are_read(devices, visible, names):
    devices += [{"Name": name} for name in "abc"]
    assert [each.name for each in read_gpus(visible)] == list(names)


def test_a_missing_or_hung_driver_means_no_gpus(devices, monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    devices.append(H100)
    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    assert read_gpus(None) == ()
    released = threading.Event()
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: released.wait() and missing())
    monkeypatch.setattr(gpu, "_QUERY_TIMEOUT_S", 0.05)
    assert read_gpus(None) == ()
    released.set()


@pytest.mark.parametrize(
    ("device", "version", "override", "unified"),
    [
        (GB10, "0.32.0", None, True),
        ({"Name": "Orin (nvgpu)"}, "0.32.0", None, True),
        (H100, "0.32.0", None, False),
        (H100, "0.32.0+cpu", None, True),
        (H100, "0.32.0", True, True),
        (GB10, "0.32.0", False, False),
    ],
)
def test_unified_memory_is_detected_and_can_be_overridden(devices, device, version, override, unified):
    devices.append(device)
    assert this_machine(version, None, override).unified == unified


@pytest.mark.parametrize(("name", "unified"), [("GB10", True), ("H100", False)])
def test_without_nvml_the_driver_names_the_gpu(devices, tmp_path, monkeypatch, name, unified):
    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0/information").write_text(f"Model: \t\t NVIDIA {name}\nIRQ: 1\n")
    monkeypatch.setattr(machine, "_DRIVER", tmp_path)
    monkeypatch.setattr(machine, "_ACCELERATORS", ("null",))
    assert this_machine("0.32.0", None).unified == unified


def watched(ours):
    with GpuWatch(None) as watch:
        return wait_for(lambda: watch.use(ours))


def test_a_trial_on_gb10_has_heat_and_power_but_no_memory(devices):
    devices.append(GB10)
    assert watched([1]) == GpuUse(None, 45, 12.5, None, throttled=False, shared=False, mean_watts=12.5)


@pytest.mark.parametrize(
    ("reasons", "pids", "throttled", "shared"),
    [(0x4, [1, 2], False, False), (0x40, [1], True, False), (0, [1, 99], False, True), (0, [99], False, False)],
)
def test_throttling_and_sharing_are_marked(devices, reasons, pids, throttled, shared):
    processes = [SimpleNamespace(pid=pid) for pid in pids]
    devices.append(H100 | {"CurrentClocksThrottleReasons": reasons, "ComputeRunningProcesses": processes})
    assert watched([1, 2]) == GpuUse(10 * GIB, 40, 300, 1980, throttled, shared, mean_watts=300)


@pytest.mark.parametrize(
    ("lowest", "available", "now", "words"),
    [
        (10, 100, Gpu("G", free=70 * GIB, temperature=60), None),
        (10, 60, Gpu("G"), "60.0 GiB of memory is available"),
        (90, 60, Gpu("G"), None),
        (100, 7, Gpu("G"), "needs 8.0 GiB"),
        (90, 100, Gpu("G", free=20 * GIB), "20.0 GiB free, against 70.0 GiB before"),
        (90, 100, Gpu("G", temperature=85), "85 °C"),
        (90, 100, Gpu("G", temperature=76, slowdown_temperature=83), "76 °C"),
    ],
)
def test_what_holds_up_the_next_launch(lowest, available, now, words):
    last = Footprint(100 * GIB, lowest * GIB, (Gpu("G", free=70 * GIB),))
    reason = obstacle(last, 8 * GIB, available * GIB, (now,))
    assert words in reason if words else reason is None


def test_memory_that_a_desktop_took_is_no_reason_to_wait_while_the_launch_fits():
    last, now = Footprint(GIB, GIB, (Gpu("G", 24 * GIB, 23 * GIB),)), (Gpu("G", 24 * GIB, 21 * GIB),)
    assert obstacle(last, 0, GIB, now, share=0.85) is None
    assert "21.0 GiB free" in obstacle(last, 0, GIB, now, share=0.9)


@pytest.mark.parametrize(
    ("targets", "unified"), [((0, 110501), True), ((0, 110501, 110000), False), ((0, 90402), False)]
)
def test_an_amd_apu_has_unified_memory(devices, monkeypatch, tmp_path, targets, unified):
    for number, target in enumerate(targets):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/properties").write_text(f"simd_count 80\ngfx_target_version {target}\n")
    monkeypatch.setattr("autotune.guard.machine._KFD", tmp_path)
    monkeypatch.setattr("autotune.guard.machine.other_accelerator", lambda: "/dev/kfd")
    assert this_machine("0.35.0+rocm72", None).unified is unified


def test_settling_waits_for_a_hot_gpu_to_cool(devices):
    devices.append(GB10 | {"Temperature": 90})
    reasons = []

    def cool(reason):
        reasons.append(reason)
        devices[0]["Temperature"] = 60

    _, (cooled,) = settle.settle(None, 0, lambda: settle.look(None), cool)
    assert (reasons, cooled.temperature) == (["NVIDIA GB10 is at 90 °C"], 60)


def test_memory_that_never_returns_stops_the_study_with_the_reason(devices, monkeypatch):
    monkeypatch.setattr(settle, "PATIENCE_S", -1)
    monkeypatch.setattr(settle, "available_memory", lambda: 20 * GIB)
    with pytest.raises(AutotuneError, match=r"20\.0 GiB of memory is available.*resume"):
        settle.settle(Footprint(100 * GIB, 10 * GIB, ()), 8 * GIB, lambda: settle.look(None), print)
