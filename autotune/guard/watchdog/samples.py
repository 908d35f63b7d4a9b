"""Readings of the host's memory. `root` is `/`, or a folder that stands in for it."""

import time
from pathlib import Path
from typing import NamedTuple

from .cgroups import Cgroup, Limit, open_cgroups
from .files import KernelFile, field

ROOT = Path("/")

# Each file read costs about 0.1% of a core at the calm pace, so what changes slowly is read less often.
# `docker update` and `systemctl set-property` can change a limit under a running command.
LIMIT_INTERVAL = 1.0
# Stalls are judged over 2 s, so a reading this old moves their share by a tenth at most.
PRESSURE_INTERVAL = 0.15


class Sample(NamedTuple):
    """One reading. Sizes are bytes and times are seconds."""

    time: float
    # MemAvailable counts GPU allocations on unified memory, which cgroups miss, and leaves out page cache.
    available: int
    swapped: int = 0
    # Time since boot in which every runnable task was waiting for memory.
    stalled: float = 0.0
    limits: tuple[Limit, ...] = ()


class Sampler:
    """Takes samples from files that the kernel fills from counters, without waiting on any process."""

    def __init__(self, root: Path = ROOT) -> None:
        self._cgroups = open_cgroups(root, total_memory(root))
        self._meminfo = KernelFile(root / "proc/meminfo")
        self._pressure = KernelFile(root / "proc/pressure/memory")
        self._limited: list[tuple[Cgroup, int]] = []
        self._stalled = 0.0
        self._limits_due = self._pressure_due = 0.0

    def take(self) -> Sample:
        meminfo = self._meminfo.read()
        now = time.monotonic()
        if now >= self._limits_due:
            self._limits_due = now + LIMIT_INTERVAL
            self._limited = [(cgroup, size) for cgroup in self._cgroups if (size := cgroup.size())]
        if now >= self._pressure_due:
            self._pressure_due = now + PRESSURE_INTERVAL
            self._stalled = int(self._pressure.read().partition(b"full ")[2].partition(b"total=")[2] or 0) / 1e6
        swapped = (field(meminfo, b"SwapTotal:") or 0) - (field(meminfo, b"SwapFree:") or 0)
        limits = tuple([cgroup.measure(size) for cgroup, size in self._limited]) if self._limited else ()
        return Sample(now, _size(meminfo, b"MemAvailable:"), swapped * 1024, self._stalled, limits)

    def close(self) -> None:
        self._meminfo.close()
        self._pressure.close()
        for cgroup in self._cgroups:
            cgroup.close()


def available_memory(root: Path = ROOT) -> int:
    """Bytes that the host can hand out without swapping."""
    return _size((root / "proc/meminfo").read_bytes(), b"MemAvailable:")


def total_memory(root: Path = ROOT) -> int:
    return _size((root / "proc/meminfo").read_bytes(), b"MemTotal:")


def cgroup_limits(root: Path = ROOT) -> tuple[Limit, ...]:
    """Every cgroup limit on this process that is below the host's RAM, innermost first."""
    sampler = Sampler(root)
    try:
        return sampler.take().limits
    finally:
        sampler.close()


def cgroup_room(root: Path = ROOT) -> int | None:
    """Bytes left under the tightest cgroup limit, or None if there is no limit."""
    return min((limit.room for limit in cgroup_limits(root)), default=None)


def boot_id() -> str:
    """A value that changes when the host restarts."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _size(meminfo: bytes, name: bytes) -> int:
    kibibytes = field(meminfo, name)
    if kibibytes is None:
        raise OSError(f"/proc/meminfo has no line {name.decode()}")
    return kibibytes * 1024
