"""Reading memory, from folders laid out like /proc and /sys."""

import os
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from autotune.guard import guarded
from autotune.guard.watchdog import samples
from autotune.guard.watchdog.cgroups import Limit
from autotune.guard.watchdog.samples import Sampler
from autotune.units import GIB, MIB

UNLIMITED_V1 = 9223372036854771712
MOUNTS_V1 = """\
37 36 0:33 / /sys/fs/cgroup/cpu rw,relatime - cgroup cgroup rw,cpu,cpuacct
46 36 0:42 / /sys/fs/cgroup/unified rw,relatime - cgroup2 cgroup2 rw
40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory
"""


class FakeHost:
    """A host with 128 GiB whose memory a test can change under a running watchdog."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.set_memory(100 * GIB)

    def write(self, name: str, text: object) -> None:
        """In place and padded, because a reader keeps the file open and must never find it empty."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
        os.write(descriptor, f"{text}\n".ljust(os.fstat(descriptor).st_size).encode())
        os.close(descriptor)

    def set_memory(self, available: int, swapped: int = 0) -> None:
        sizes = {"MemTotal": 128 * GIB, "MemFree": 200 * MIB, "MemAvailable": available}
        sizes |= {"SwapTotal": 16 * GIB, "SwapFree": 16 * GIB - swapped}
        self.write("proc/meminfo", "\n".join(f"{k}: {size // 1024:>12} kB" for k, size in sizes.items()))

    def set_stalled(self, seconds: float) -> None:
        line = "avg10=0.00 avg60=0.00 avg300=0.00 total="
        self.write("proc/pressure/memory", f"some {line}999000000\nfull {line}{seconds * 1e6:012.0f}")

    def join_v2(self, path: str, mount: str = "/sys/fs/cgroup") -> None:
        self.write("proc/self/cgroup", f"0::{path}")
        self.write("proc/self/mountinfo", f"30 24 0:26 / {mount} rw - cgroup2 cgroup2 rw,nsdelegate")

    def set_v2(self, folder: str, limit: object, anon: int, cache=0, shmem=0, high: object = "max") -> None:
        self.write(f"{folder}/memory.max", limit)
        self.write(f"{folder}/memory.high", high)
        self.write(f"{folder}/memory.current", anon + cache + shmem)
        stat = f"anon {anon}\nfile {cache + shmem}\nshmem {shmem}\n"
        self.write(f"{folder}/memory.stat", f"{stat}inactive_file {cache // 4}\nactive_file {cache * 3 // 4}")

    def join_v1(self, path: str, subtree: str = "/") -> None:
        self.write("proc/self/cgroup", f"5:cpu,cpuacct:/\n4:memory:{path}\n0::/")
        self.write("proc/self/mountinfo", MOUNTS_V1.format(subtree).strip())

    def set_v1(self, path: str, limit: int, anon: int, cache=0, inherited=UNLIMITED_V1) -> None:
        folder = f"sys/fs/cgroup/memory{path}"
        self.write(f"{folder}/memory.limit_in_bytes", limit)
        self.write(f"{folder}/memory.usage_in_bytes", anon + cache)
        stat = f"inactive_file 0\nactive_file 0\nhierarchical_memory_limit {min(limit, inherited)}\n"
        self.write(f"{folder}/memory.stat", f"{stat}total_inactive_file {cache}\ntotal_active_file 0")


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path)


def test_a_sample_counts_page_cache_as_available_and_reads_full_stalls(host):
    host.set_memory(90 * GIB, swapped=GIB)
    host.set_stalled(2.5)
    with closing(Sampler(host.root)) as sampler:
        assert sampler.take()[1:] == (90 * GIB, GIB, 2.5, ())


def test_a_kernel_without_pressure_or_cgroups_still_gives_samples(host):
    with closing(Sampler(host.root)) as sampler:
        assert sampler.take()[1:] == (100 * GIB, 0, 0, ())


def test_unreadable_memory_is_an_error_and_not_a_number(host):
    host.write("proc/meminfo", "MemTotal: 1024 kB")
    with pytest.raises(OSError, match="MemAvailable"):
        guarded.available_memory(host.root)


def test_v2_counts_tmpfs_as_used_but_not_page_cache(host):
    host.join_v2("/")
    host.set_v2("sys/fs/cgroup", 8 * GIB, anon=2 * GIB, cache=5 * GIB, shmem=GIB)
    assert guarded.cgroup_room(host.root) == 5 * GIB


def test_v2_includes_ancestors_and_the_throttling_limit(host):
    host.join_v2("/a.slice/b.slice/job")
    host.set_v2("sys/fs/cgroup/a.slice", 32 * GIB, anon=31 * GIB)
    host.set_v2("sys/fs/cgroup/a.slice/b.slice", "max", anon=GIB)
    host.set_v2("sys/fs/cgroup/a.slice/b.slice/job", 8 * GIB, anon=GIB, high=6 * GIB)
    assert guarded.cgroup_limits(host.root) == (Limit(6 * GIB, 5 * GIB), Limit(32 * GIB, GIB))
    assert guarded.cgroup_room(host.root) == GIB


def test_a_mount_point_may_hold_a_space(host):
    host.join_v2("/job", mount=r"/my\040cgroups")
    host.set_v2("my cgroups/job", 4 * GIB, anon=5 * GIB)
    assert guarded.cgroup_room(host.root) == 0


@pytest.mark.parametrize("limit", ["max", 256 * GIB])
def test_a_limit_that_cannot_be_reached_is_none(host, limit):
    host.join_v2("/")
    host.set_v2("sys/fs/cgroup", limit, anon=GIB)
    assert guarded.cgroup_room(host.root) is None


def test_a_cgroup_outside_the_namespace_is_not_mistaken_for_the_mounted_one(host):
    host.join_v2("/../other")
    host.set_v2("sys/fs/cgroup", 4 * GIB, anon=GIB)
    assert guarded.cgroup_room(host.root) is None


def test_v1_includes_ancestors_on_a_host_that_mounts_both_versions(host):
    host.join_v1("/user/job")
    host.set_v1("", UNLIMITED_V1, anon=20 * GIB)
    host.set_v1("/user", 16 * GIB, anon=10 * GIB, cache=6 * GIB)
    host.set_v1("/user/job", UNLIMITED_V1, anon=GIB, inherited=16 * GIB)
    assert guarded.cgroup_limits(host.root) == (Limit(16 * GIB, 6 * GIB),)


def test_v1_in_a_container_knows_the_limit_of_a_hidden_ancestor(host):
    host.join_v1("/docker/abc", subtree="/docker/abc")
    host.set_v1("", UNLIMITED_V1, anon=GIB, inherited=4 * GIB)
    assert guarded.cgroup_room(host.root) == 3 * GIB


def test_a_changed_limit_is_followed(host, monkeypatch):
    monkeypatch.setattr(samples, "LIMIT_INTERVAL", 0)
    host.join_v1("/")
    host.set_v1("", 4 * GIB, anon=GIB)
    with closing(Sampler(host.root)) as sampler:
        assert sampler.take().limits == (Limit(4 * GIB, 3 * GIB),)
        host.set_v1("", 8 * GIB, anon=GIB)
        assert sampler.take().limits == (Limit(8 * GIB, 7 * GIB),)


def test_this_machine():
    assert guarded.total_memory() == psutil.virtual_memory().total
    assert 0 < guarded.available_memory() < guarded.total_memory()
    assert (guarded.cgroup_room() or 0) < guarded.total_memory()
    assert len(guarded.boot_id()) == 36
