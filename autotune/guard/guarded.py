"""A command that runs under the watchdog, as its owner sees it."""

import fcntl
import hashlib
import json
import os
import secrets
import select
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM, strsignal
from typing import Any, Literal, Self

from autotune.guard.watchdog import farewell, shm, tree
from autotune.guard.watchdog.channel import KILL_ALL
from autotune.guard.watchdog.history import History
from autotune.guard.watchdog.main import DEATH_TIMEOUT
from autotune.guard.watchdog.rules import cgroup_floor, default_floor
from autotune.guard.watchdog.samples import (
    ROOT,
    available_memory,
    boot_id,
    cgroup_limits,
    cgroup_room,
    total_memory,
)
from autotune.units import GIB

__all__ = [
    "Ending",
    "Guarded",
    "available_memory",
    "boot_id",
    "cgroup_floor",
    "cgroup_limits",
    "cgroup_room",
    "default_floor",
    "end_leftovers",
    "is_watchdog",
    "mark_of",
    "new_identity",
    "total_memory",
]

# The watchdog reports four times a second. After this many silent seconds it is no longer guarding. They
# are counted one by one, so that pausing the whole container or machine counts as one.
SILENT_SECONDS = 10
# Before the command starts nothing is at risk, and Python may be loading from a slow disk.
STARTING_SECONDS = 120

_BOOTSTRAP = "import sys; sys.path.append(sys.argv[1]); from watchdog.main import main; main(int(sys.argv[2]))"

Cause = Literal["exited", "stopped", "tripped", "lost"]


@dataclass(frozen=True)
class Ending:
    """How a command ended: by itself, at its owner's wish, by a rule, or with the watchdog's death.

    `status` is negative for a signal, and None if the command never started or nobody saw it die.
    """

    cause: Cause
    status: int | None
    reason: str


class Guarded:
    """Entering starts `argv` under the watchdog, and leaving ends its whole process tree.

    `output` is a descriptor for its merged stdout and stderr; with None it inherits all three streams.
    `errors` takes its stderr instead.
    `farewells` are commands that end what is no descendant, such as a container. They run once the tree is gone.
    `root` is where memory is read, for tests. Entering raises OSError if the command cannot be executed.
    Every method can be called from any thread.
    """

    def __init__(
        self,
        argv: Sequence[str],
        *,
        floor: int,
        env: Mapping[str, str] | None = None,
        output: int | None = None,
        errors: int | None = None,
        identity: str | None = None,
        farewells: Sequence[Sequence[str]] = (),
        root: Path = ROOT,
    ) -> None:
        if not argv:
            raise ValueError("There is no command to guard.")
        self.identity = identity or new_identity()
        self._argv = list(argv)
        self._farewells = farewells
        self._floor = floor
        self._env = env
        self._output = output
        self._errors = output if errors is None else errors
        self._root = root
        self._history = History()
        self._segments: set[shm.Segment] = set()
        self._orders: deque[int] = deque()
        # Re-entrant, because a signal handler can interrupt the thread that holds it.
        self._sending = threading.RLock()
        self._answered = threading.Event()
        self._ended = threading.Event()
        self._running = False
        self._stopping = False
        self._refusal: int | None = None
        self._ending: Ending | None = None

    def __enter__(self) -> Self:
        launch = {
            "commands": [[_carry(word) for word in words] for words in (self._argv, *self._farewells)],
            "env": {_carry(k): _carry(v) for k, v in (os.environ if self._env is None else self._env).items()},
            "floor": self._floor,
            "mark": mark_of(self.identity),
            "owner": os.getpid(),
            "root": _carry(str(self._root)),
        }
        self._start = time.monotonic()
        self._socket, theirs = socket.socketpair()
        try:
            with theirs:
                self._watchdog = _start_watchdog(theirs.fileno(), self._output, self._errors)
            self._socket.setblocking(True)
            threading.Thread(target=self._follow, name="watchdog reader", daemon=True).start()
        except BaseException:
            self._socket.close()
            raise
        try:
            # If the watchdog is dead already, the reader says so.
            with suppress(OSError):
                self._socket.sendall(json.dumps(launch).encode() + b"\n", socket.MSG_NOSIGNAL)
            self._answered.wait()
            if self._refusal is not None:
                raise OSError(self._refusal, os.strerror(self._refusal), self._argv[0])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._sending, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._ended.wait()

    def wait(self, timeout: float | None = None) -> Ending | None:
        """The ending, once the whole tree is gone, or None after `timeout` seconds."""
        return self._ending if self._ended.wait(timeout) else None

    def signal(self, number: int) -> None:
        """Signals the top process, as soon as there is one. Safe in a signal handler."""
        if number != KILL_ALL:
            self._order(number)

    def stop(self, grace: float) -> Ending:
        """Sends SIGTERM to the top process and, when it exits or after `grace` seconds, SIGKILL to all."""
        self._stopping = True
        self._order(SIGTERM)
        if not self._ended.wait(grace):
            self._order(KILL_ALL)
            self._ended.wait()
        assert self._ending is not None
        return self._ending

    def pids(self) -> list[int]:
        """The tree's living processes, parents first."""
        family = tree.descendants(self._watchdog.pid) if self._running else []
        # Once the watchdog has been reaped its pid may be anybody's, so this is asked again.
        return [process.pid for process in family if process.alive] if self._running else []

    def memory(self) -> list[tuple[float, int]]:
        """(Seconds since the start, lowest available bytes since the point before). Old points merge."""
        return [(moment - self._start, lowest) for moment, lowest in self._history.points[:]]

    def lowest(self, since: float) -> int:
        """The lowest available bytes from `since`, a `time.monotonic()` value, to now, to within a point."""
        return min([available_memory(self._root), *self._history.since(since)])

    def _order(self, *orders: int) -> None:
        self._orders.extend(orders)
        with self._sending, suppress(IndexError, OSError):
            while self._running:
                self._socket.send(bytes([self._orders.popleft()]), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _follow(self) -> None:
        """Reads the watchdog's messages to the end, and does its last duties if it did not."""
        cause: Cause = "lost"
        status, reason, finished = None, "", False
        try:
            for kind, *values in self._messages():
                if kind == "memory":
                    self._history.add(*values)
                elif kind == "segments":
                    self._segments = {shm.Segment(*value) for value in values}
                elif kind == "started":
                    self._running = True
                    self._order()
                    self._answered.set()
                elif kind == "ending":
                    cause, reason = values
                    cause = "stopped" if cause == "exited" and self._stopping else cause
                elif kind == "refused":
                    self._refusal, finished = values[0], True
                elif kind == "ended":
                    status, finished = values[0], True
                if finished:
                    break
        finally:
            try:
                self._dismiss(finished)
            finally:
                self._ending = Ending(cause, status, reason or self._describe(cause, status))
                self._ended.set()
                self._answered.set()

    def _messages(self) -> Iterator[list[Any]]:
        """Ends when the watchdog dies or falls silent."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        unread, silence = b"", 0
        while silence < (SILENT_SECONDS if self._running else STARTING_SECONDS):
            if not poll.poll(1000):
                silence += 1
                continue
            try:
                received = self._socket.recv(65536)
            except OSError:
                return
            if not received:
                return
            *lines, unread = (unread + received).split(b"\n")
            silence = 0
            yield from map(json.loads, lines)

    def _dismiss(self, finished: bool) -> None:
        with self._sending:
            self._running = False
            self._socket.close()
        self._watchdog.kill()
        if not finished:
            end_leftovers(self.identity, self._farewells)
            shm.remove(self._segments)
        with suppress(subprocess.TimeoutExpired):
            self._watchdog.wait(DEATH_TIMEOUT)

    def _describe(self, cause: Cause, status: int | None) -> str:
        if cause == "lost":
            points = self._history.points
            memory = f", with {points[-1][1] / GIB:,.2f} GiB available" if points else ""
            return f"The watchdog died or stopped answering{memory}, so the command was ended too."
        if cause == "stopped":
            return "The command was stopped on request."
        if status is not None and status < 0:
            return f"The command was ended by signal {-status} ({strsignal(-status)})."
        return f"The command exited with status {status}."


def is_watchdog(argv: Sequence[str]) -> bool:
    return _BOOTSTRAP in argv


def new_identity() -> str:
    """A name for one launch, by which `end_leftovers` can find its processes."""
    return secrets.token_hex(16)


def end_leftovers(identity: str, farewells: Sequence[Sequence[str]] = ()) -> int:
    """Kills what is left of the launch with this identity, waits for it to go and returns how many."""
    killed: set[tuple[int, int]] = set()
    deadline = time.monotonic() + DEATH_TIMEOUT
    while time.monotonic() < deadline:
        living = [p for p in tree.marked(mark_of(identity)) if p.alive and tree.kill(p)]
        if not living:
            break
        killed.update((process.pid, process.started) for process in living)
        time.sleep(0.01)
    farewell.run([list(map(os.fsencode, words)) for words in farewells], dict(os.environb), lambda: None)
    return len(killed)


def _start_watchdog(descriptor: int, output: int | None, errors: int | None) -> subprocess.Popen[bytes]:
    # Python itself may need the loader's path. Nothing else in the environment should affect the watchdog.
    env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    # If the owner has closed its standard streams, the socket has one of their numbers.
    descriptor = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, str(Path(__file__).parent), str(descriptor)],
            env=env,
            stdin=None if output is None else subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            pass_fds=[descriptor],
            start_new_session=True,
        )
    finally:
        os.close(descriptor)


def mark_of(identity: str) -> int:
    """A number that fits a resource limit, and is too large to be one that anybody chose."""
    return 2**62 | int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8]) >> 3


def _carry(text: str) -> str:
    return os.fsencode(text).decode("latin-1")
