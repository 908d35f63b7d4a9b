"""Finding the sessions in a file, from a few numbers kept of each request."""

import math
from array import array
from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

from autotune.workload.prefixes import latest
from autotune.workload.row import Draft
from autotune.workload.sessions import Sessions

_OPEN_CALLS = 100_000
"""Calls remembered for a later turn to continue. They take 25 MB, and last half an hour at 50 new chats a second."""
_ALIKE = 1000
"""How many of those may have the very same messages."""
_ROUNDING_S = 0.001


class Linker:
    """Takes the requests in the file's order. Session ids outrank the links that prefixes suggest."""

    def __init__(self) -> None:
        self._first, self._previous = array("i"), array("i")
        self._joins: dict[int, tuple[int, ...]] = {}
        self._ids = array("q")
        self._starts, self._durations, self._thinks = array("d"), array("d"), array("d")
        self._open: OrderedDict[int, list[int]] = OrderedDict()
        self.includes_answer_times = False
        """Whether some think times are whole gaps between arrivals. Known after `sessions`."""

    def add(self, draft: Draft, position: int, start: float) -> None:
        """`position` is the request's place among those of its row, and `start` its time in seconds, or NaN."""
        index = len(self._first)
        first, previous = index - position, -1
        if draft.after:
            previous, *subagents = (first + turn for turn in draft.after)
            if subagents:
                self._joins[index] = tuple(subagents)
        elif draft.marks:
            previous = self.continued(draft.marks[:-1], start)
            first = first if previous < 0 else self._first[previous]
            self._remember(draft.marks[-1], index)
        self._first.append(first)
        self._previous.append(previous)
        self._ids.append(hash(draft.session) if draft.session else 0)
        self._starts.append(start)
        self._durations.append(math.nan if draft.duration_s is None else draft.duration_s)
        self._thinks.append(math.nan if draft.think_s is None else draft.think_s)

    def continued(self, prefixes: tuple[int, ...], start: float) -> int:
        """The latest finished call with the longest of these prefixes, or -1. Each call is continued only once."""
        for mark in reversed(prefixes):
            calls = self._open.get(mark, [])
            for call in reversed(calls):
                duration = self._durations[call]
                end = self._starts[call] + (0 if math.isnan(duration) else duration)
                if math.isnan(end) or end <= start + _ROUNDING_S:
                    calls.remove(call)
                    if not calls:
                        del self._open[mark]
                    return call
        return -1

    def _remember(self, mark: int, index: int) -> None:
        self._open[mark] = [*self._open.pop(mark, [])[-_ALIKE:], index]
        if len(self._open) > _OPEN_CALLS:
            self._open.popitem(last=False)

    def sessions(self, arrivals: NDArray[np.float64] | None) -> Sessions | None:
        """None if every request stands alone."""
        self._open.clear()
        starts = np.frombuffer(self._starts) if arrivals is None else arrivals
        if by_id := _link_by_id(np.frombuffer(self._ids, np.int64), starts):
            first, previous, order = by_id
        else:
            first, previous = np.frombuffer(self._first, np.int32), np.frombuffer(self._previous, np.int32)
            if np.array_equal(first, np.arange(len(first), dtype=np.int32)):
                return None
            order = np.argsort(first, kind="stable").astype(np.int32)
        return Sessions(first, previous, self._joins, self._think_times(first, previous, starts), order)

    def _think_times(
        self, first: NDArray[np.int32], previous: NDArray[np.int32], starts: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """As recorded; else from the end of the turn before; else from its start; else 0."""
        think = np.frombuffer(self._thinks)
        turns = np.flatnonzero(np.isnan(think) & (previous >= 0))
        gaps = starts[turns] - starts[previous[turns]]
        durations = np.frombuffer(self._durations)[previous[turns]]
        self.includes_answer_times = bool((np.isnan(durations) & (gaps > 0)).any())
        think[turns] = gaps - np.nan_to_num(durations, copy=False)
        think[first] = 0
        think[~(think > 0)] = 0
        return think.round(6)


def _link_by_id(
    ids: NDArray[np.int64], starts: NDArray[np.float64]
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]] | None:
    """Each request's first and previous turn, and the order of all. None unless some requests share an id."""
    if not ids.any():
        return None
    by_id = np.lexsort((starts, ids)).astype(np.int32)
    sorted_ids = ids[by_id]
    follows = np.append(False, (sorted_ids[1:] == sorted_ids[:-1]) & (sorted_ids[1:] != 0))
    if not follows.any():
        return None
    first, previous = np.empty_like(by_id), np.empty_like(by_id)
    first[by_id] = by_id[latest(~follows)]
    previous[by_id] = np.where(follows, np.roll(by_id, 1), -1)
    return first, previous, by_id[np.argsort(first[by_id], kind="stable")]
