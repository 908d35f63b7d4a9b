"""Lets one process run a study. The kernel frees the lock however that process dies."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import psutil

from autotune.errors import InputError

# Locks of an open file, rather than of a process, can be asked about without being taken or lost.
_LAYOUT = "hhqqi4x"
_WHOLE_FILE = struct.pack(_LAYOUT, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


@contextlib.contextmanager
def hold(path: Path, name: str) -> Iterator[None]:
    if process := _holder_of_deleted(path):
        raise already_running(name, process)
    with path.open("a") as file:
        try:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        except (BlockingIOError, PermissionError):
            raise already_running(name, holder(path)) from None
        with path.open("r+") as signed:
            signed.write(f"{os.getpid():<12}")
        yield


def already_running(name: str, process: object) -> InputError:
    return InputError(
        f"The study {name} is already running, in process {process}.",
        "Follow it with `autotune show`, or end it with `autotune stop`.",
    )


def holder(path: Path) -> int | None:
    """The id of the process that holds the lock: 0 if it has not signed yet, None if nobody holds it."""
    try:
        with path.open() as file:
            kind = struct.unpack(_LAYOUT, fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE))[0]
            return None if kind == fcntl.F_UNLCK else int(file.read().strip() or 0)
    except OSError:
        return _holder_of_deleted(path)


def is_open_in(path: Path, pid: int) -> bool:
    return not _open_files(pid).isdisjoint({str(path.resolve()), _as_deleted(path)})


def _holder_of_deleted(path: Path) -> int | None:
    """A run goes on when its lock's file is deleted, and keeps it open."""
    if os.path.exists(path):  # noqa: PTH110 (Path raises without permission)
        return None
    deleted = _as_deleted(path)
    return next((pid for pid in psutil.pids() if deleted in _open_files(pid)), None)


def _as_deleted(path: Path) -> str:
    return f"{path.resolve()} (deleted)"


def _open_files(pid: int) -> set[str]:
    """psutil leaves out those that were deleted."""
    found = set()
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found.add(str(descriptor.readlink()))
    return found
