"""The launches that share one host's memory: when each may start, and whether it had company."""

import math
import time
from dataclasses import dataclass, field

# One launch's memory trips every watchdog on the host, within moments of each other.
_TOGETHER_S = 30


@dataclass
class Neighbours:
    """Launches are named by their seats."""

    _running: dict[str, float] = field(default_factory=dict)
    """Each with the time of its start."""
    _starting: set[str] = field(default_factory=set)
    _left: dict[str, float] = field(default_factory=dict)
    _queue: list[str] = field(default_factory=list)
    """Those that have the host to themselves, or wait for that."""

    def admit(self, seat: str, alone: bool, gap_s: float) -> str | None:
        """Counts the launch as starting, or says why it must wait. A start blocks the next for up to `gap_s`."""
        if alone and seat not in self._queue:
            self._queue.append(seat)
        if self._queue[:1] not in ([], [seat]):
            return "another launch needs the host to itself"
        if alone and self._running:
            return "these settings must run with no neighbour"
        if any(time.monotonic() < self._running[other] + gap_s for other in self._starting):
            return "another launch is starting"
        self._running[seat] = time.monotonic()
        self._starting.add(seat)
        return None

    def ready(self, seat: str) -> None:
        self._starting.discard(seat)

    def leave(self, seat: str) -> None:
        self.ready(seat)
        self._queue = [other for other in self._queue if other != seat]
        if self._running.pop(seat, None) is not None:
            self._left[seat] = time.monotonic()

    def is_alone(self, seat: str) -> bool:
        """Whether it was promised the host to itself."""
        return seat in self._queue

    @property
    def is_wanted(self) -> bool:
        """Whether running engines should make way as soon as their trial is over."""
        return bool(self._queue)

    def had_company(self, seat: str) -> bool:
        since = max(self._running.get(seat, math.inf), time.monotonic() - _TOGETHER_S)
        return any(other != seat for other in self._running) or any(left > since for left in self._left.values())
