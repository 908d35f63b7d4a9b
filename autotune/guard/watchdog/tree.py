"""Finding a launch's processes and killing them, and never any other."""

import os
import resource
import signal
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

# A launch is marked by a random value in a resource limit that Linux has not enforced since 2.4:
# RLIMIT_LOCKS or, where an administrator has capped that, RLIMIT_RSS. Every descendant inherits it. An
# environment variable would not do: vLLM's workers overwrite theirs when they set their process title.
_MARK_LIMITS = (10, resource.RLIMIT_RSS)


class Process(NamedTuple):
    """A pid can be reused, but not with the same start time."""

    pid: int
    parent: int
    started: int
    alive: bool


def descendants(ancestor: int) -> list[Process]:
    """Everything below `ancestor`, parents first."""
    return _family(lambda process: process.pid == ancestor)[1:]


def marked(mark: int) -> list[Process]:
    """The processes that carry `mark`, and their descendants, except the caller."""
    return [process for process in _family(lambda p: _has_mark(p.pid, mark)) if process.pid != os.getpid()]


def set_mark(mark: int) -> None:
    """Marks this process and all that it will start."""
    for limit in _MARK_LIMITS:
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (mark, resource.getrlimit(limit)[1]))
            return


def kill(process: Process) -> bool:
    """Sends SIGKILL, unless the pid has passed to another process. True if it was sent."""
    try:
        # The folder stays tied to one process, so the signal reaches the one that is checked here.
        folder = os.open(f"/proc/{process.pid}", os.O_RDONLY)
    except OSError:
        return False
    try:
        current = _read(process.pid)
        if current is None or current.started != process.started:
            return False
        try:
            signal.pidfd_send_signal(folder, signal.SIGKILL)
        except ProcessLookupError:
            return False
        except (AttributeError, OSError):
            # Linux before 5.1, some sandboxes and some builds of Python lack the call.
            os.kill(process.pid, signal.SIGKILL)
    except OSError:
        return False
    finally:
        os.close(folder)
    return True


def all_pids() -> list[int]:
    with os.scandir("/proc") as entries:
        return [int(entry.name) for entry in entries if entry.name.isdigit()]


def _family(is_root: Callable[[Process], bool]) -> list[Process]:
    table = [process for pid in all_pids() if (process := _read(pid))]
    children = defaultdict(list)
    for process in table:
        children[process.parent].append(process)
    family = [process for process in table if is_root(process)]
    roots = set(family)
    for parent in family:
        # The table is not read in one instant. A child older than its parent had another with that pid.
        family += [c for c in children.pop(parent.pid, ()) if c.started >= parent.started and c not in roots]
    return family


def _read(pid: int) -> Process | None:
    # Unlike maps, cmdline and environ, stat does not wait for the process's memory lock.
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            fields = os.read(descriptor, 2048).rpartition(b")")[2].split()
        finally:
            os.close(descriptor)
    except OSError:
        return None
    if len(fields) < 20:
        return None
    state, parent, threads, started = fields[0], fields[1], fields[17], fields[19]
    # A process whose first thread has exited shows as a zombie while the others run.
    return Process(pid, int(parent), int(started), state not in b"ZX" or int(threads) > 1)


def _has_mark(pid: int, mark: int) -> bool:
    try:
        return any(resource.prlimit(pid, limit)[0] == mark for limit in _MARK_LIMITS)
    except OSError:
        return False
