"""The watchdog's decisions, on made-up samples."""

from collections.abc import Callable

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.guard.watchdog import rules
from autotune.guard.watchdog.cgroups import Limit
from autotune.guard.watchdog.history import CAPACITY, History
from autotune.guard.watchdog.samples import Sample
from autotune.units import GIB, MIB

Host = Callable[[float], Sample]


def at(time: float, available: float, swapped: float = 0, stalled: float = 0, limit=None) -> Sample:
    """A sample with sizes in GiB. `limit` is a cgroup's size and room."""
    limits = (Limit(int(limit[0] * GIB), int(limit[1] * GIB)),) if limit else ()
    return Sample(time, int(available * GIB), int(swapped * GIB), stalled, limits)


def watch(host: Host, floor: float) -> tuple[str | None, Sample]:
    """Samples `host` for 20 s at the watchdog's own pace. Returns the reason to trip and the last sample."""
    samples = [host(0.0)]
    while not (reason := rules.decide(samples, int(floor * GIB))) and samples[-1].time < 20:
        samples = [*rules.recent(samples), host(samples[-1].time + rules.interval(samples, int(floor * GIB)))]
    return reason, samples[-1]


HEALTHY: dict[str, tuple[float, Host]] = {
    "exactly at the floor": (8, lambda t: at(t, 8)),
    "100 GiB at 14 GiB/s, ending just above the floor": (8.5, lambda t: at(t, max(8.6, 110 - 14 * t))),
    "one large step, ending just above a thin floor": (1, lambda t: at(t, 14 if t < 1 else 1.1)),
    "a fast fall that ends at twice a thin floor": (1, lambda t: at(t, max(2, 14 - 14 * t))),
    "a sawtooth above the floor": (2, lambda t: at(t, 4 - 1.9 * (t % 1))),
    "stalls with memory to spare": (8, lambda t: at(t, 60, stalled=0.9 * t)),
    "mild stalls near the floor": (8, lambda t: at(t, 9, stalled=0.3 * t)),
    "a short burst of stalls near the floor": (8, lambda t: at(t, 9, stalled=min(max(t - 5, 0), 0.8))),
    "stalls that ended as memory ran low": (8, lambda t: at(t, 60 if t < 5 else 9, stalled=min(t, 5))),
    "swapping with memory to spare": (8, lambda t: at(t, 60, swapped=t)),
    "swapping less than the headroom": (8, lambda t: at(t, 12, swapped=0.5 * t)),
    "a trickle of swap at the floor": (8, lambda t: at(t, 8.01, swapped=0.02 * t)),
    "swap that was full already": (8, lambda t: at(t, 9, swapped=16)),
    "a container smaller than the host's floor": (8, lambda t: at(t, 100, limit=(2, max(0.2, 2 - 4 * t)))),
    "no floor at all": (0, lambda t: at(t, max(0, 9 - 9 * t), t, t, limit=(2, 0))),
}

UNSAFE: dict[str, tuple[float, Host, str]] = {
    "just under the floor": (8, lambda t: at(t, 7.9999), "down to 7.99 GiB, under the floor of 8.00 GiB"),
    "a slow leak": (8, lambda t: at(t, 8.1 - 0.01 * t), "under the floor"),
    "a fall too fast for the floor": (1, lambda t: at(t, 14 - 14 * t), "GiB a second"),
    "a full cgroup": (
        8,
        lambda t: at(t, 100, limit=(4, 0.25)),
        "0.25 GiB was left of the cgroup's limit of 4",
    ),
    "thrashing near the floor": (8, lambda t: at(t, 9, stalled=0.8 * t), "80% of 2 s stalled"),
    "held above the floor by swap": (8, lambda t: at(t, 8.5, swapped=t), "swapped out 0.5"),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_host_is_left_alone(case):
    floor, host = HEALTHY[case]
    assert watch(host, floor)[0] is None


@pytest.mark.parametrize("case", UNSAFE)
def test_an_unsafe_host_trips_with_its_figures(case):
    floor, host, words = UNSAFE[case]
    assert words in watch(host, floor)[0]


def test_a_fall_too_fast_for_the_floor_is_stopped_above_it():
    assert GIB < watch(lambda t: at(t, 14 - 14 * t), floor=1)[1].available < 2 * GIB


@given(speed=st.floats(0.5, 14), floor=st.floats(1, 16), headroom=st.floats(2, 9))
def test_a_steady_fall_is_seen_within_one_short_interval(speed, floor, headroom):
    reason, last = watch(lambda t: at(t, floor + headroom - speed * t), floor)
    assert reason
    assert last.time <= headroom / speed + rules.APPROACH_INTERVAL + 1e-6


def test_sampling_quickens_as_a_floor_comes_closer():
    def pace(before: Sample, after: Sample) -> float:
        return rules.interval([before, after], 8 * GIB)

    calm, near = pace(at(0, 50), at(0.05, 50)), pace(at(0, 8.4), at(1, 8.2))
    assert 0.05 > calm > near > pace(at(0, 10.5), at(0.05, 10))
    assert pace(at(0, 50, limit=(4, 2)), at(0.05, 50, limit=(4, 1.5))) == rules.APPROACH_INTERVAL
    assert pace(at(0, 9), at(0.05, 20)) == pace(at(0, 8.2), at(1, 8.2)) == calm


def test_each_cgroup_is_held_to_its_own_floor():
    inner, outer = Limit(GIB, 100 * MIB), Limit(64 * GIB, GIB)
    assert rules.decide([Sample(0, 100 * GIB, limits=(inner,))], 8 * GIB) is None
    assert "limit of 64.00 GiB" in rules.decide([Sample(0, 100 * GIB, limits=(inner, outer))], 8 * GIB)


@pytest.mark.parametrize(("total", "floor"), [(4, 1), (24, 1.68), (121.7, 8.519), (2048, 16)])
def test_default_floor(total, floor):
    assert rules.default_floor(int(total * GIB)) / GIB == pytest.approx(floor)


@pytest.mark.parametrize(("limit", "floor", "kept"), [(0.5, 8, 1 / 16), (10, 8, 0.7), (100, 2, 2)])
def test_cgroup_floor(limit, floor, kept):
    assert rules.cgroup_floor(int(limit * GIB), floor * GIB) / GIB == pytest.approx(kept)


def test_a_long_history_stays_small_and_keeps_its_dips():
    history, ticks = History(), 10 * CAPACITY
    for tick in range(ticks):
        history.add(tick / 4, {100: 1, ticks - 10: 2}.get(tick, 9))
    assert len(history.points) < CAPACITY
    assert history.points == sorted(history.points)
    dips = [time for time, lowest in history.points if lowest < 9]
    assert dips == [pytest.approx(25, abs=ticks / 4 / 1000), (ticks - 10) / 4]
    assert [min(history.since(time)) for time in (0, 1000, (ticks - 9) / 4)] == [1, 2, 9]
