"""Sessions: requests that wait for one another's answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from autotune.workload.prefixes import Indices
from autotune.workload.request import Request


@dataclass(frozen=True, eq=False)
class Sessions:
    """The arrays hold one entry for each request. A lone request is a session of one."""

    first: NDArray[np.int32]
    """The index of its session's first request."""
    previous: NDArray[np.int32]
    """The turn that it follows, or -1."""
    joins: dict[int, tuple[int, ...]]
    """For the few turns that also wait for subagents, the last turn of each."""
    think_s: NDArray[np.float64]
    order: NDArray[np.int32]
    """The indices by session, with each turn after those that it waits for."""

    @cached_property
    def turns(self) -> Indices:
        """At a session's first request, the number of its turns. Elsewhere 0."""
        return np.bincount(self.first, minlength=len(self.first))

    @cached_property
    def heads(self) -> Indices:
        """The first request of each session."""
        return np.flatnonzero(self.turns)

    def totals(self, values: Indices) -> Indices:
        """At a session's first request, the sum over its turns."""
        return np.bincount(self.first, np.maximum(values, 0), len(self.first)).astype(np.int64)

    def members(self, heads: Indices) -> list[int]:
        """The turns of these sessions, one session after another."""
        ends = np.cumsum(self.turns)
        return [int(index) for head in heads for index in self.order[ends[head] - self.turns[head] : ends[head]]]

    def place(self, request: Request) -> Request:
        """The request with its place in its session."""
        index = request.index
        first, previous = int(self.first[index]), int(self.previous[index])
        if self.turns[first] == 1:
            return request
        after = (*([previous] if previous >= 0 else []), *self.joins.get(index, ()))
        return replace(request, session=first, after=after, think_s=float(self.think_s[index]))

    def structure(self) -> Iterator[bytes]:
        """What the workload's digest takes from its sessions."""
        yield self.first.astype("<i4").tobytes()
        yield self.previous.astype("<i4").tobytes()
        yield self.think_s.astype("<f8").tobytes()
        yield repr(self.joins).encode()
