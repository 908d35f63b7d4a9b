"""Which prompts begin alike, from a few checksums of each instead of its text."""

from array import array
from collections.abc import Iterator
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

TEXT_STEP = 64
"""Bytes in about 16 tokens, vLLM's usual cache block. A shorter common prefix saves nothing."""
_CUTS = (1, *(base << power for power in range(26) for base in (2, 3)))
"""Prompts are compared after 1, 2, 3, 4, 6, 8, 12 ... steps, so a match is missed by at most a third."""


class Prefixes:
    """Holds, for each prompt in turn, the checksums of ever longer prefixes."""

    def __init__(self) -> None:
        self._checksums = array("I")
        self._starts = array("I", [0])
        self._steps = array("f")

    def add_text(self, text: bytes) -> None:
        self._add(text, TEXT_STEP)

    def add_blocks(self, ids: tuple[int, ...]) -> None:
        self._add(array("Q", [number % 2**64 for number in ids]).tobytes(), 8)

    def _add(self, data: bytes, step: int) -> None:
        done = checksum = 0
        for cut in _CUTS if len(data) >= step else ():
            checksum = crc32(data[done : cut * step], checksum)
            self._checksums.append(checksum)
            done = cut * step
            if done >= len(data):
                break
        self._starts.append(len(self._checksums))
        self._steps.append(len(data) / step)

    def sharing(self, indices: Indices, sizes: NDArray[np.int64]) -> float:
        """The share of these prompts' tokens that an unbounded prefix cache would not compute again."""
        steps = np.frombuffer(self._steps, np.float32)
        shared = np.zeros(len(steps), np.float32)
        for cut, members, first in self._groups(indices):
            repeats = members[~first]
            shared[repeats] = np.minimum(1, cut / steps[repeats])
        return float(shared[indices] @ sizes[indices] / max(1, sizes[indices].sum()))

    def families(self, indices: Indices) -> tuple[Indices, NDArray[np.bool_]]:
        """The indices with kindred prompts side by side, and where in that order each family starts.

        A prefix that more than a quarter of the prompts have makes no family: any sample shares it.
        """
        place = np.zeros(len(self._steps), np.int64)
        family = np.full(len(self._steps), -1, np.int64)
        for _, members, first in self._groups(indices):
            group = np.cumsum(first) - 1
            leaders = np.flatnonzero(first)
            small = np.diff(leaders, append=len(members))[group] <= len(indices) // 4
            new = small & (family[members] < 0)
            family[members[new]] = members[leaders][group[new]]
            # Each group takes its own stretch of the places that its parent group held.
            by_place = np.argsort(place[members], kind="stable")
            members, first = members[by_place], first[by_place]
            position = np.arange(len(members))
            parent_start = np.maximum.accumulate(position * (np.diff(place[members], prepend=-1) != 0))
            place[members] += np.maximum.accumulate(position * first) - parent_start
        family = np.where(family[indices] < 0, indices, family[indices])
        order = np.lexsort((place[indices], family))
        return indices[order], np.diff(family[order], prepend=-1) != 0

    def _groups(self, indices: Indices) -> Iterator[tuple[int, Indices, NDArray[np.bool_]]]:
        """At each cut: the prompts that still match another, by group, and a mark on each group's first."""
        checksums = np.frombuffer(self._checksums, np.uint32)
        starts = np.frombuffer(self._starts, np.uint32)
        members = indices
        for level, cut in enumerate(_CUTS):
            members = members[starts[1:][members] - starts[members] > level]
            if len(members) < 2:
                return
            keys = checksums[starts[members] + level]
            order = np.argsort(keys, kind="stable")
            members, keys = members[order], keys[order]
            first = np.append(True, keys[1:] != keys[:-1])
            matched = ~(first & np.append(first[1:], True))
            members = members[matched]
            yield cut, members, first[matched]
