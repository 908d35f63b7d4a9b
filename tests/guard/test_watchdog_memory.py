"""The watchdog against real memory. The floor is set just under what is free, so the host is never short."""

import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import hog
import pytest
from test_watchdog import watchdog_of

from autotune.guard.guarded import Ending, Guarded, available_memory, cgroup_room
from autotune.units import GIB, MIB

pytestmark = pytest.mark.serial

HEADROOM_MIB = 512
# MemAvailable leaves out the free pages on per-CPU lists, so a hog needs more than the headroom.
CAP_MIB = 2048


@pytest.fixture(autouse=True)
def _enough_memory():
    if min(available_memory(), cgroup_room() or available_memory()) < 4 * GIB:
        pytest.skip("needs 4 GiB of free memory")


def run(argv: Callable[[Path], list[str]], tmp_path: Path, headroom: int = HEADROOM_MIB):
    """Guards a hog that logs to the given path, again if other processes moved the memory meanwhile."""
    for attempt in range(10):
        log = tmp_path / f"{attempt}.log"
        before = hog.observe()
        floor = before.available - headroom * MIB
        with Guarded(argv(log), floor=floor) as command:
            ending: Ending = command.wait(120)
        records = hog.read_log(log)
        if records and all(abs(record.others - before.others) < 128 * MIB for record in records):
            return ending, floor, records
    return pytest.skip("other processes kept moving the host's memory")


@pytest.mark.parametrize("speed", [pytest.param(200, marks=pytest.mark.full), 1000, "inf"])
def test_a_hog_is_stopped_at_the_floor(speed, tmp_path):
    ending, floor, records = run(lambda log: hog.command(CAP_MIB, speed=speed, log=log), tmp_path)
    assert (ending.cause, ending.status) == ("tripped", -9)
    last_above = max(record.time for record in records if record.available >= floor)
    assert records[-1].time - last_above < 0.25


def test_a_hog_that_left_the_session_is_stopped(tmp_path):
    script = '(setsid "$@" &); sleep 10'
    ending, _, records = run(lambda log: ["sh", "-c", script, "sh", *hog.command(CAP_MIB, log=log)], tmp_path)
    assert ending.cause == "tripped"
    time.sleep(0.1)
    assert hog.read_log(max(tmp_path.glob("*.log"))) == records


def test_a_hog_in_shared_memory_is_stopped_and_its_file_removed(tmp_path):
    if shutil.disk_usage("/dev/shm").free < CAP_MIB * MIB:
        pytest.skip("/dev/shm is too small")
    path = Path("/dev/shm") / f"test-{secrets.token_hex(6)}"

    def argv(log: Path) -> list[str]:
        path.unlink(missing_ok=True)
        return hog.command(CAP_MIB, shared=path, log=log)

    try:
        assert run(argv, tmp_path)[0].cause == "tripped"
        assert not path.exists()
    finally:
        path.unlink(missing_ok=True)


def test_a_large_fast_allocation_that_ends_above_the_floor_is_healthy(tmp_path):
    ending, *_ = run(lambda log: hog.command(1024, hold=0.2, log=log), tmp_path, headroom=1024 + 384)
    assert (ending.cause, ending.status) == ("exited", 0)


@pytest.mark.full
def test_page_cache_larger_than_the_headroom_is_healthy(tmp_path):
    def argv(log: Path) -> list[str]:
        return hog.command(CAP_MIB, hold=0.2, cached=log.with_suffix(".sparse"), log=log)

    ending, *_ = run(argv, tmp_path)
    for path in tmp_path.glob("*.sparse"):
        path.unlink()
    assert (ending.cause, ending.status) == ("exited", 0)


@pytest.mark.full
def test_the_watchdog_is_cheap():
    with Guarded(["sleep", "60"], floor=GIB) as command:
        watchdog = watchdog_of(command)
        before = sum(watchdog.cpu_times()[:2])
        assert command.wait(10) is None
        assert (sum(watchdog.cpu_times()[:2]) - before) / 10 < 0.01
        assert watchdog.memory_info().rss < 25e6
