"""The pace of a long job, from the steady part of a window.

A short stretch holds more or fewer prompts than its share. So its edges are put where it holds just its share, and what
is left of the difference is charged at the cost of reading, which the first wave has shown.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from autotune.replay.throughput import Floats

if TYPE_CHECKING:
    from autotune.replay.client import Pass

_BLOCKS = 4
# An edge may move inwards by this share of the steady part, among this many first tokens.
_SLACK, _EDGES = 0.2, 24
# The last of a wave may have waited for room, which is no cost of reading.
_PROMPTLY_READ = 0.75
# With fewer tokens than this share made in steps that read nothing, reading alone sets the pace.
_ALWAYS_READING = 0.2
# Answers that end too soon leave a window full of prompts. The correction must not turn that into a gain.
_LARGEST_CREDIT = 0.25


@dataclass(frozen=True, eq=False)
class Steady:
    """The first `wave` requests of the pass were its first wave. Times are in seconds from the start of the pass."""

    done: "Pass"
    wave: int
    to_read: Floats
    """The tokens of each request's prompt that the engine has to read."""
    prompt_ratio: float
    """The workload's such tokens for each token of output."""
    until: float
    """When the load stopped being kept up."""

    @cached_property
    def _answers(self) -> Floats:
        """Rows of: position, first token, last token, tokens read. In the order of their first tokens."""
        rows = [
            (at, each.due + each.ttft, each.due + each.e2e, self.to_read[at])
            for at, each in enumerate(self.done.timings)
            if each.ttft is not None and not each.error
        ]
        return np.array(sorted(rows, key=lambda row: row[1]), float).reshape(-1, 4).T

    @property
    def _first(self) -> Floats:
        first: Floats = self._answers[1]
        return first

    @cached_property
    def wave_read(self) -> float:
        return float(self._first[self._answers[0] < self.wave].max(initial=0))

    @cached_property
    def opens(self) -> float:
        """The first token that brings the batch to its usual size, once the wave has been read."""
        later = self._first[(self._first >= self.wave_read) & (self._first <= self.until)]
        if not self.wave or not len(later):
            return self.wave_read
        batches = self._count(self._first, later) - self._count(np.sort(self._answers[2]), later)
        return float(later[np.argmax(batches >= np.median(batches) - 0.5)])

    @property
    def seconds(self) -> float:
        return max(self.until - self.opens, 1e-9)

    @cached_property
    def tokens(self) -> float:
        return float(self._made(self.until) - self._made(self.opens))

    @cached_property
    def batch(self) -> float:
        """How many requests were decoding, on average."""
        _, first, last, _ = self._answers
        return float(np.maximum(np.minimum(last, self.until) - np.maximum(first, self.opens), 0).sum() / self.seconds)

    @cached_property
    def token_s(self) -> float:
        """The engine's time for each token of output, in a long job."""
        early = self._edges[self._edges <= self.opens + _SLACK * self.seconds][:_EDGES]
        late = self._edges[self._edges >= self.until - _SLACK * self.seconds][-_EDGES:]
        counted, correction = self._between(early[:, None], late[None, :])
        # A longer stretch is worth a slightly larger correction.
        best = np.argmin(np.abs(correction) / counted - 0.05 * (late[None, :] - early[:, None]) / self.seconds)
        return float(counted.flat[best] + max(correction.flat[best], -_LARGEST_CREDIT * counted.flat[best]))

    @cached_property
    def error(self) -> float:
        """The standard error of `token_s` as a share, from how much its quarters differ."""
        edges = np.linspace(self.opens, self.until, _BLOCKS + 1)
        if len(self._edges) > 2 * _BLOCKS:
            edges = self._edges[np.abs(self._edges[:, None] - edges).argmin(axis=0)]
        quarters = np.sum(self._between(edges[:-1], edges[1:]), axis=0)
        return float(min(1, quarters.std(ddof=1) / math.sqrt(_BLOCKS) / self.token_s))

    @cached_property
    def reading_s(self) -> float:
        """The time in which the wave's prompts were read, for each of their tokens."""
        return self._promptly_read / max(float(self._read(self._promptly_read)), 1)

    @cached_property
    def _promptly_read(self) -> float:
        firsts = self._first[self._answers[0] < self.wave]
        return float(firsts[math.ceil(_PROMPTLY_READ * len(firsts)) - 1]) if len(firsts) else 0

    @cached_property
    def _prompt_token_s(self) -> float:
        """What one more prompt token costs: its reading, less the output that the batch makes meanwhile."""
        at, begun = self._promptly_read, int(self._count(self._first, self._promptly_read))
        # While the wave was read, half of it was decoding on average.
        steps = 2 * max(float(self._made(at)) - begun, 0) / max(begun - 1, 1)
        meanwhile = steps * max(self.batch - 1, 0) / max(float(self._read(at)), 1)
        read = float(self._read(self.until) - self._read(self.opens))
        reading_s = min(self.reading_s, self.seconds / max(read, 1))
        if (alone := self.tokens - meanwhile * read) <= _ALWAYS_READING * self.tokens:
            return reading_s
        return max(0, reading_s - meanwhile * (self.seconds - reading_s * read) / alone)

    @cached_property
    def _edges(self) -> Floats:
        """First tokens, since no prompt is half read then. Where they are rare, none is likely to be at the end."""
        inner = self._first[(self._first > self.opens) & (self._first <= self.until)]
        has_late = len(inner) and inner[-1] >= self.until - _SLACK * self.seconds
        return np.unique([self.opens, *inner, *([] if has_late else [self.until])])

    def _between(self, opens: Floats, closes: Floats) -> tuple[Floats, Floats]:
        """The seconds a token as counted, and what the workload's own share of prompts would add to them."""
        made = np.maximum(self._made(closes) - self._made(opens), 1)
        missing = self.prompt_ratio - (self._read(closes) - self._read(opens)) / made
        return np.maximum(closes - opens, 1e-9) / made, missing * self._prompt_token_s

    def _made(self, at: Floats | float) -> Floats:
        assert self.done.timeline
        return np.asarray(np.interp(at, self.done.timeline.times, self.done.timeline.tokens))

    def _read(self, at: Floats | float) -> Floats:
        return np.asarray(np.append(0, np.cumsum(self._answers[3]))[self._count(self._first, at)])

    @staticmethod
    def _count(moments: Floats, at: Floats | float) -> np.ndarray:
        return np.asarray(np.searchsorted(moments, at, side="right"))
