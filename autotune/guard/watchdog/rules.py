"""When to stop the command, and when to look again. Pure functions of samples, oldest first."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter

from .samples import Sample

MIB = 2**20
GIB = 2**30

# On a DGX Spark this is 8.5 GiB: 0.6 s of the fastest fall reported there, 14 GiB/s.
FLOOR_SHARE = 0.07
# The kernel and sshd need about the same room on any host, so the floor stops scaling at both ends.
SMALLEST_FLOOR = GIB
LARGEST_FLOOR = 16 * GIB
# A cgroup that fills up costs a process, not the host, so its floor need only cover one look at 1.5 GiB/s.
SMALLEST_CGROUP_FLOOR = 64 * MIB

# Nobody can tell where a fall will end, so speed alone is no fault. It is one when the floor is too thin to
# absorb it: all memory would be gone within this time, about three times what a kill takes on a busy host.
KILL_TIME = 0.15
# A fall counts only if it lasts for two spans of this length. One large allocation is a single step.
FALL_SPAN = 0.02

# Stalls and swapping are judged over this long, as a burst of reclaim while weights load is shorter.
WINDOW = 2.0
# A host on which nothing runs for half of the time is thrashing. systemd-oomd acts at a similar share.
STALL_SHARE = 0.5
# Less than this in a window is the kernel putting idle pages away.
SWAP_NOISE = 128 * MIB

# The promise is a sample every 50 ms; the rest is left for a late wake-up.
CALM_INTERVAL = 0.045
# A fall at 14 GiB/s covers this much between two calm samples. A server may rest there for months, at under
# 1% of a core, so the pace quickens only if the headroom has also shrunk by more than noise in the window.
NEAR = 640 * MIB
NEAR_NOISE = 32 * MIB
NEAR_INTERVAL = 0.02
# While a floor is under half a second away at the present speed, the overshoot matters more than the cost.
APPROACH_TIME = 0.5
APPROACH_INTERVAL = 0.005

_TIME = attrgetter("time")


def default_floor(total: int) -> int:
    """The bytes to keep available on a host with `total` bytes of RAM."""
    return min(max(int(total * FLOOR_SHARE), SMALLEST_FLOOR), LARGEST_FLOOR)


def cgroup_floor(limit: int, floor: int) -> int:
    """The bytes to keep free under a cgroup's limit, for which the host's floor may be far too large."""
    return min(floor, max(int(limit * FLOOR_SHARE), SMALLEST_CGROUP_FLOOR))


def decide(samples: Sequence[Sample], floor: int) -> str | None:
    """The reason to stop the command now, or None."""
    now = samples[-1]
    if now.available < floor:
        return f"Available memory was down to {_gib(now.available)}, under the floor of {_gib(floor, up=True)}."
    for limit in now.limits:
        if limit.room < (kept := cgroup_floor(limit.size, floor)):
            return (
                f"Only {_gib(limit.room)} was left of the cgroup's limit of {_gib(limit.size)}, "
                f"under its floor of {_gib(kept, up=True)}."
            )
    if not _is_low(now, floor):
        return None
    return _falling(samples) or _stalling(samples, floor) or _swapping(samples, floor)


def interval(samples: Sequence[Sample], floor: int) -> float:
    """Seconds until the next sample."""
    headroom = _headroom(samples[-1], floor)
    shrunk = _headroom(samples[0], floor) - headroom if headroom < NEAR else 0
    # MemAvailable moves in steps, so two close samples can be equal in the middle of a fall.
    before = _earlier(samples, samples[-1], FALL_SPAN)
    if before:
        speed = (_headroom(before, floor) - headroom) / (samples[-1].time - before.time)
        if headroom < speed * APPROACH_TIME:
            return APPROACH_INTERVAL
    return NEAR_INTERVAL if shrunk > NEAR_NOISE else CALM_INTERVAL


def recent(samples: list[Sample]) -> list[Sample]:
    """The samples that the rules can still use."""
    return samples[max(0, _index(samples, samples[-1].time - WINDOW)) :]


def _is_low(sample: Sample, floor: int) -> bool:
    # With a whole floor to spare, speed, stalls and swapping are a healthy load or somebody else's trouble.
    return sample.available < 2 * floor


def _falling(samples: Sequence[Sample]) -> str | None:
    now = samples[-1]
    middle = _earlier(samples, now, FALL_SPAN)
    first = middle and _earlier(samples, middle, FALL_SPAN)
    if not first or not middle:
        return None
    speed = min((a.available - b.available) / (b.time - a.time) for a, b in ((first, middle), (middle, now)))
    if now.available >= speed * KILL_TIME:
        return None
    return f"Available memory was falling by {_gib(speed)} a second with only {_gib(now.available)} left."


def _stalling(samples: Sequence[Sample], floor: int) -> str | None:
    now = samples[-1]
    first = _earlier(samples, now, WINDOW)
    # A stall from before memory ran low says nothing about the present.
    if not first or not _is_low(first, floor):
        return None
    share = (now.stalled - first.stalled) / (now.time - first.time)
    if share < STALL_SHARE:
        return None
    return (
        f"The host spent {min(share, 1):.0%} of {now.time - first.time:.0f} s stalled on memory, "
        f"with {_gib(now.available)} available and a floor of {_gib(floor, up=True)}."
    )


def _swapping(samples: Sequence[Sample], floor: int) -> str | None:
    now = samples[-1]
    swapped = now.swapped - (_earlier(samples, now, WINDOW) or samples[0]).swapped
    # Swap is not headroom: this trips when only swapping has kept the host above the floor.
    if swapped < SWAP_NOISE or now.available - swapped >= floor:
        return None
    return (
        f"The host swapped out {_gib(swapped)} to keep {_gib(now.available)} available, "
        f"with a floor of {_gib(floor, up=True)}."
    )


def _headroom(sample: Sample, floor: int) -> int:
    headroom = sample.available - floor
    for limit in sample.limits:
        headroom = min(headroom, limit.room - cgroup_floor(limit.size, floor))
    return headroom


def _earlier(samples: Sequence[Sample], later: Sample, span: float) -> Sample | None:
    """The last sample taken at least `span` seconds before `later`."""
    index = _index(samples, later.time - span)
    return samples[index] if index >= 0 else None


def _index(samples: Sequence[Sample], time: float) -> int:
    return bisect_right(samples, time, key=_TIME) - 1


def _gib(size: float, up: bool = False) -> str:
    """Floors round up and the rest down, so that a size just under a floor never prints as equal to it."""
    hundredths = (math.ceil if up else math.floor)(size * 100 / GIB)
    return f"{hundredths / 100:,.2f} GiB"
