"""A window: a few minutes from the middle of a long job. Says when it has seen enough, and what it amounts to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from autotune.replay.calls import Slot
from autotune.replay.metrics import Measure, Metrics, Timing, is_client_limited, spread, values_of
from autotune.replay.steady import Steady
from autotune.replay.throughput import Floats
from autotune.replay.wave import Lengths, Start, to_read

if TYPE_CHECKING:
    from autotune.replay.client import Pass

SHORTEST = 0.4
"""A window lasts at least this share of its longest time."""
# The standard error that is enough, unless the figure is this many such errors behind its rival.
_PRECISE, _FAR_BEHIND = 0.0075, 8
# A first token that takes more than this share of the window is missed too often for those seen to be typical.
_LONG_WAIT = 0.25


@dataclass(frozen=True)
class Stretch:
    """What is kept of a window, beside its figures."""

    seconds: float
    """Of its steady part."""
    first_tokens: int
    """How many first-token times were measured."""
    error: float
    """The standard error of its throughput, as a share."""
    projected: tuple[Measure, ...]
    """The latencies that were worked out from the others."""
    settled: bool = True
    """Under arrivals, whether its first wave was as large as the engine's pace would have made it."""


@dataclass(frozen=True)
class Figures:
    metrics: Metrics
    timings: tuple[Timing, ...]
    """One for each request of the sample, as it would fare in a long job."""
    stretch: Stretch


@dataclass(frozen=True, kw_only=True)
class Window:
    start: Start
    sample: Sequence[Slot]
    """The requests that the figures are to stand for."""
    longest_s: float
    first_tokens: int = 0
    """How many it should see, for the sake of a percentile."""
    is_cramped: bool = False
    """Whether the KV cache is nearly full. Preemptions then come too rarely for a calm start to mean anything."""
    rival: float | None = None
    """The best throughput so far."""
    arrivals: "Arrivals | None" = None

    def is_enough(self, done: "Pass") -> bool:
        wave, timings = len(self.start.wave), done.timings
        if len(timings) < wave or not done.timeline or any(map(_awaits, timings[:wave])):
            return False
        all_sent = len(timings) == wave + len(self.start.fresh)
        if self.arrivals:
            waited_s = done.metrics.duration_s - timings[-1].due
            return all_sent and (not any(map(_awaits, timings)) or waited_s > _LONG_WAIT * self.longest_s)
        steady = self._steady(done)
        if all_sent or steady.seconds >= self.longest_s:
            return True
        if self.is_cramped or steady.seconds < SHORTEST * self.longest_s:
            return False
        behind = max(0, math.log(self.rival * steady.token_s)) if self.rival else 0
        seen_enough = len(self._donors(done, steady)) >= self.first_tokens
        return seen_enough and steady.error <= max(_PRECISE, behind / _FAR_BEHIND)

    def figures(self, done: "Pass") -> Figures:
        steady, metrics = self._steady(done), done.metrics
        rate, kept_up, settled = 1 / steady.token_s, None, True
        token_s = steady.batch * (steady.seconds / max(steady.tokens, 1) if self.arrivals else steady.token_s)
        if self.arrivals:
            offered = self.arrivals.per_s * self._lengths.answer
            kept_up = self.arrivals.keep_up(offered * token_s, done.timings[len(self.start.wave) :])
            rate, settled = offered if kept_up else min(rate, offered), self.arrivals.expected(token_s) or not kept_up
        donors = self._donors(done, steady)
        waits, measured = self._waits(done, steady, donors)
        # A backlog grows for as long as the arrivals last.
        falling_behind = max(0, offered / rate - 1) if self.arrivals and not kept_up else 0
        timings = self._projected(waits, token_s, falling_behind)
        e2e, lag = spread(values_of(timings, "e2e")), spread([done.timings[at].lag for at in donors]).p99 or 0
        metrics = replace(
            metrics,
            output_tokens_per_s=rate,
            steady_tokens_per_s=steady.tokens / steady.seconds,
            ttft=spread(values_of(timings, "ttft")),
            tpot=spread(values_of(timings, "tpot")),
            e2e=e2e,
            kept_up=kept_up,
            send_lag_p99=lag,
            client_limited=is_client_limited(metrics.client_cpu, lag, e2e),
        )
        projected: tuple[Measure, ...] = ("e2e",) if measured and not falling_behind else ("ttft", "e2e")
        return Figures(metrics, timings, Stretch(steady.seconds, len(donors), steady.error, projected, settled))

    @cached_property
    def _lengths(self) -> Lengths:
        return Lengths.of(self.sample)

    @cached_property
    def _slots(self) -> list[Slot]:
        return [*self.start.wave, *self.start.fresh]

    @cached_property
    def _reading(self) -> tuple[Floats, float]:
        return to_read(self._slots, self.sample), float(to_read(self.sample, self.sample).mean()) / self._lengths.answer

    def _steady(self, done: "Pass") -> Steady:
        assert done.timeline
        until = float(done.timeline.times[-1])
        steady = Steady(done, len(self.start.wave), *self._reading, until)
        # After the last request was sent, no other takes a free place.
        ran_out = not self.arrivals and len(done.timings) == len(self._slots)
        return (
            replace(steady, until=done.timings[-1].due) if ran_out and done.timings[-1].due > steady.opens else steady
        )

    def _donors(self, done: "Pass", steady: Steady) -> list[int]:
        """The positions of the requests that were sent into the steady state, and whose answers began."""
        fresh = range(len(self.start.wave), len(done.timings))
        since = 0 if self.arrivals else steady.opens
        return [at for at in fresh if (each := done.timings[at]).due >= since and each.ttft and not each.error]

    def _waits(self, done: "Pass", steady: Steady, donors: list[int]) -> tuple[list[tuple[int, Timing]], bool]:
        """Requests with a first-token time, each with its answer's full length, and whether those were measured."""
        timings, admission_s = done.timings, self._lengths.answer * steady.token_s
        known = [(self._slots[at].output_tokens or 1, timings[at]) for at in donors]
        if self.arrivals:
            # Those that still wait are admitted in their order.
            queue = [at for at in range(len(self.start.wave), len(timings)) if _awaits(timings[at])]
            for place, at in enumerate(queue, 1):
                unserved = _unseen(self._slots[at], timings[at].e2e + place * admission_s)
                known.append((self._slots[at].output_tokens or 1, unserved))
            if known:
                return known, not queue
        # By Little's law.
        spans = ((each.due, each.due + (each.e2e if each.ttft is None else each.ttft)) for each in timings)
        waiting = sum(max(0, min(end, steady.until) - max(sent, steady.opens)) for sent, end in spans) / steady.seconds
        if known and waiting * admission_s <= _LONG_WAIT * steady.seconds:
            return known, True
        queue_s = max(0, waiting * admission_s - steady.reading_s * self._lengths.prompt)
        unseen = ((slot, queue_s + steady.reading_s * slot.prompt_tokens) for slot in self.sample)
        return [(slot.output_tokens or 1, _unseen(slot, ttft)) for slot, ttft in unseen], False

    def _projected(self, waits: list[tuple[int, Timing]], token_s: float, falling_behind: float) -> tuple[Timing, ...]:
        """Each measured request stands for an equal share of the sample, by the rank of its answer's length.

        It keeps its own first-token time, and its own pace for as many tokens as were seen of it.
        """
        donors = [timing for _, timing in sorted(waits, key=lambda each: each[0])]
        timings = []
        for rank, slot in enumerate(sorted(self.sample, key=lambda slot: slot.output_tokens or 1)):
            donor, answer = donors[(2 * rank + 1) * len(donors) // (2 * len(self.sample))], slot.output_tokens or 1
            seen = max(min(answer, donor.output_tokens) - 1, 0)
            ttft = (donor.ttft or 0) + falling_behind * (slot.arrival or 0)
            e2e = ttft + seen * (donor.tpot or 0) + (answer - 1 - seen) * token_s
            timings.append(Timing(slot.line, donor.due, donor.lag, ttft, e2e, slot.prompt_tokens, answer))
        return tuple(timings)


@dataclass(frozen=True)
class Arrivals:
    """For a window of timed traffic."""

    per_s: float
    most_running: float
    token_s: float
    """The time per token for which its first wave was made."""

    def keep_up(self, needed_batch: float, fresh: Sequence[Timing]) -> bool:
        return needed_batch <= self.most_running and sum(map(_awaits, fresh)) <= max(2, len(fresh) / 10)

    def expected(self, token_s: float) -> bool:
        return 0.8 < token_s / self.token_s < 1.25 or not token_s


def _awaits(timing: Timing) -> bool:
    return timing.ttft is None and timing.cut_off


def _unseen(slot: Slot, ttft: float) -> Timing:
    return Timing(slot.line, 0, 0, ttft, ttft, slot.prompt_tokens, 1)
