"""The files that a killed engine leaves in /dev/shm, where they go on holding memory.

A file is the tree's if it appeared after the launch and one of the tree's processes was seen to map it
shared and writable. That covers Python's psm_* segments and sem.* semaphores whatever their names, and
spares a log or a model that is merely kept there.
"""

import fcntl
import os
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import tree

FOLDER = Path("/dev/shm")

# An engine sets up its segments long before it fills the memory, and a fall brings the next look forward.
LIST_INTERVAL = 0.5
# A file is mapped soon after it is made. One that the tree has not mapped at these ages is somebody else's.
LOOK_AGES = (0.0, 0.02, 0.5, 2.0, 10.0)
# Reading an engine's maps takes milliseconds. However many files others make, that gets this share of a
# core, and may save up this many seconds for the burst at start-up.
CPU_SHARE = 0.002
CPU_BURST = 0.25


class Segment(NamedTuple):
    name: str
    inode: int


class Surveyor:
    """Learns which files are the tree's, in a thread: reading maps can block, and a kill erases them."""

    def __init__(self, mark: int) -> None:
        self._mark = mark
        self.found: frozenset[Segment] = frozenset()
        self._settled = _listing()
        self._looks: dict[Segment, list[float]] = {}
        self._finishing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def hurry(self) -> None:
        """Looks now, because a kill may be close and a new file may be what is filling the memory."""
        self._wake.set()

    def finish(self, timeout: float) -> None:
        """Takes a last look at any new files, waiting at most `timeout` seconds for it."""
        self._finishing = True
        self._wake.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        credit, earned_until = CPU_BURST, time.monotonic()
        while True:
            self._wake.wait(LIST_INTERVAL)
            self._wake.clear()
            if self._finishing:
                break
            now = time.monotonic()
            credit, earned_until = min(credit + (now - earned_until) * CPU_SHARE, CPU_BURST), now
            if credit > 0:
                before = time.thread_time()
                self._survey(last=False)
                credit -= time.thread_time() - before
        self._survey(last=True)

    def _survey(self, last: bool) -> None:
        now = time.monotonic()
        present = _listing()
        if present == self._settled:
            return
        self._settled &= present
        self.found &= present
        self._looks = {
            segment: self._looks.get(segment) or [now + age for age in LOOK_AGES] for segment in present - self._settled
        }
        if not any(last or times[0] <= now for times in self._looks.values()):
            return
        # A container's processes are no descendants, but have the mark.
        pids = {process.pid for process in (*tree.descendants(os.getpid()), *tree.marked(self._mark))}
        mapped = _mapped(pids, writable=True)
        for segment, times in self._looks.items():
            times[:] = [due for due in times if due > now]
            if segment.inode in mapped:
                self.found |= {segment}
            if segment.inode in mapped or not times:
                self._settled.add(segment)


def remove(segments: Iterable[Segment]) -> None:
    """Removes those of the files that are still the same file and that no process is using."""
    for segment in segments:
        path = FOLDER / segment.name
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                status = os.fstat(descriptor)
                if status.st_ino == segment.inode and os.geteuid() in (0, status.st_uid) and _unused(descriptor):
                    path.unlink()
            finally:
                os.close(descriptor)


def _unused(descriptor: int) -> bool:
    # The kernel grants a write lease only if nobody else has the file open or mapped, in any container.
    try:
        # Somebody who opens a leased file causes a signal. The default, SIGIO, would be fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        return False
    except OSError:
        # Leases are switched off, so the processes that can be seen have to do.
        return os.fstat(descriptor).st_ino not in _mapped(tree.all_pids(), writable=False)
    return True


def _listing() -> set[Segment]:
    try:
        with os.scandir(FOLDER) as entries:
            return {Segment(e.name, e.inode()) for e in entries if e.is_file(follow_symlinks=False)}
    except OSError:
        return set()


def _mapped(pids: Iterable[int], writable: bool) -> set[int]:
    """The inodes in the folder that the processes map. A semaphore is mapped under a name it has lost."""
    number = FOLDER.stat().st_dev
    device = b" %02x:%02x " % (os.major(number), os.minor(number))
    inodes = set()
    for pid in pids:
        with suppress(OSError), Path(f"/proc/{pid}/maps").open("rb") as maps:
            for line in maps:
                if device in line:
                    _, access, _, on, inode, *_ = line.split()
                    if on == device.strip() and (access == b"rw-s" or not writable):
                        inodes.add(int(inode))
    return inodes
