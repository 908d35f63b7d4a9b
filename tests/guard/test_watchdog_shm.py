"""The tree's files in /dev/shm go with it, and nobody else's do."""

import errno
import mmap
import os
import secrets
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from test_watchdog import FLOOR, owner, until, watchdog_of
from test_watchdog_samples import FakeHost

from autotune.guard.guarded import Guarded, new_identity
from autotune.guard.watchdog import shm
from autotune.units import GIB

# The first argument names the files, and the second says what to do with them.
ENGINE = """
import _multiprocessing, mmap, os, sys, time
from multiprocessing.shared_memory import SharedMemory
name, mode, ready = sys.argv[1:]
if mode == "own":
    kept = SharedMemory(f"psm_{name}", create=True, size=4096), _multiprocessing.SemLock(1, 1, 1, name, False)
else:
    file = open(f"/dev/shm/psm_{name}", "a+b")
    file.truncate(4096)
    access = {"write": mmap.ACCESS_WRITE, "read": mmap.ACCESS_READ}.get(mode)
    kept = access and mmap.mmap(file.fileno(), 4096, access=access)
open(ready, "w").close()
time.sleep(60)
"""
# Long enough for the watchdog to have noticed a file, on a busy machine.
NOTICE = shm.LIST_INTERVAL + 0.8


@pytest.fixture
def name():
    name = f"test-{secrets.token_hex(6)}"
    yield name
    for path in files(name):
        path.unlink()


def files(name: str) -> list[Path]:
    return sorted(shm.FOLDER.glob(f"*{name}*"))


def engine(name: str, mode: str, tmp_path: Path) -> list[str]:
    return [sys.executable, "-I", "-S", "-c", ENGINE, name, mode, str(tmp_path / "ready")]


@contextmanager
def running(name: str, mode: str, tmp_path: Path, **options):
    with Guarded(engine(name, mode, tmp_path), floor=options.pop("floor", 0), **options) as command:
        assert until((tmp_path / "ready").exists)
        time.sleep(NOTICE)
        yield command


@contextmanager
def mapped(path: Path):
    with path.open("r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    with memory:
        yield


@pytest.mark.parametrize("how", ["trip", "stop", "watchdog killed"])
def test_segments_and_semaphores_are_removed(how, name, tmp_path):
    host = FakeHost(tmp_path)
    with running(name, "own", tmp_path, floor=FLOOR, root=host.root) as command:
        assert [path.name for path in files(name)] == [f"psm_{name}", f"sem.{name}"]
        bystanders = shm.FOLDER / f"psm_{name}_other"
        bystanders.write_bytes(b"x")
        if how == "trip":
            host.set_memory(GIB)
        elif how == "stop":
            command.stop(0)
        else:
            watchdog_of(command).kill()
        assert command.wait(20)
        assert files(name) == [bystanders]


def test_they_are_removed_when_the_owner_is_killed(name, tmp_path):
    with owner(engine(name, "own", tmp_path), new_identity()) as (process, _):
        assert until((tmp_path / "ready").exists)
        time.sleep(NOTICE)
        assert len(files(name)) == 2
        process.kill()
        assert until(lambda: not files(name))


def test_a_file_from_before_the_launch_stays(name, tmp_path):
    (shm.FOLDER / f"psm_{name}").touch()
    with running(name, "write", tmp_path):
        pass
    assert len(files(name)) == 1


@pytest.mark.parametrize("mode", ["open", "read"])
def test_a_log_or_a_model_kept_there_stays(mode, name, tmp_path):
    with running(name, mode, tmp_path):
        pass
    assert len(files(name)) == 1


def test_a_segment_that_another_process_uses_stays(name, tmp_path):
    # Not a SharedMemory: its resource tracker may remove the file itself as the tree dies.
    with running(name, "write", tmp_path) as command, mapped(shm.FOLDER / f"psm_{name}"):
        command.stop(0)
    assert [path.name for path in files(name)] == [f"psm_{name}"]


def test_another_file_of_the_same_name_stays(name):
    path = shm.FOLDER / name
    path.touch()
    shm.remove([shm.Segment(name, path.stat().st_ino + 1), shm.Segment(f"{name}-gone", 1)])
    assert path.exists()


def test_without_leases_the_maps_tell_whether_a_file_is_in_use(name, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(shm.fcntl, "fcntl", refuse)
    path = shm.FOLDER / name
    path.write_bytes(b"x")
    segments = [shm.Segment(name, path.stat().st_ino)]
    with mapped(path):
        shm.remove(segments)
    assert path.exists()
    shm.remove(segments)
    assert not path.exists()
