"""The guarded command, as the watchdog's child."""

import ctypes
import fcntl
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from . import tree

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_MCL_CURRENT = 1
_MCL_ONFAULT = 4

_libc = ctypes.CDLL(None, use_errno=True)


class Command:
    """Runs in a session of its own. Whatever it starts stays below this process, even when orphaned."""

    def __init__(self, argv: list[bytes], env: dict[bytes, bytes], mark: int) -> None:
        self.status: int | None = None
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        # Never closed and never used: see `_arm`.
        switch = os.pipe()

        def prepare() -> None:
            tree.set_mark(mark)
            _set_oom_score(1000)
            _arm(switch)

        # Kept, because a Popen that is collected may reap its process.
        self._process = subprocess.Popen(argv, env=env, start_new_session=True, preexec_fn=prepare)
        self.pid = self._process.pid

    def signal(self, number: int) -> None:
        if self.status is None:
            with suppress(OSError):
                os.kill(self.pid, number)

    def has_exited(self) -> bool:
        """Reaps orphans, but not the top process: while it is a zombie, its group id cannot be reused."""
        while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if child.si_pid == self.pid:
                return True
            os.waitpid(child.si_pid, 0)
        return False

    def kill(self) -> None:
        """Kills the process group in one call, then whatever has left it."""
        if self.status is None:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        for process in tree.descendants(os.getpid()):
            tree.kill(process)

    def is_gone(self) -> bool:
        """Reaps what has died. True once no descendant is left."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self.pid and self.status is None:
                    self.status = self._process.returncode = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            return True
        return False


def protect_self() -> None:
    """Helps this process to keep running when memory is short, as far as its privileges allow.

    Call it after starting the command, which must not inherit any of this.
    """
    # earlyoom is often set to prefer processes named python.
    _libc.prctl(_PR_SET_NAME, b"autotune-guard", 0, 0, 0)
    _set_oom_score(-1000)
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, -20)
    # Pages of code are evicted just when they are needed. This keeps those that have been used.
    _libc.mlockall(_MCL_CURRENT | _MCL_ONFAULT)


def _arm(switch: tuple[int, int]) -> None:
    """Has the kernel kill the caller's process group when the watchdog dies, however it dies.

    Only the watchdog keeps the pipe's ends. As it dies, the first end to close makes the other one ready,
    and each is set to announce that with SIGKILL. The parent-death signal is for kernels that do not.
    """
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(OSError):
        for end in switch:
            fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def _set_oom_score(score: int) -> None:
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_bytes(b"%d" % score)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
