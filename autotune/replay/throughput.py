"""The throughput of a long job, from one short pass.

A pass ends with an emptying batch, which a long job does not have: there, new requests take the free places. So the
time until the last prompt has been read counts as measured, and the tokens that were left then count at the pace of a
full batch. Every pass has this figure, and it is about all of the pass's work.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from autotune.replay.metrics import Timing

Floats = NDArray[np.float64]

# A batch within about this share of the full size shows the pace of a full one.
_NEARLY_FULL = 0.15
# Under arrivals, a tail of up to this share of their span can be mere latency. Any more is a backlog.
_LONGEST_TAIL = 0.25


@dataclass(frozen=True)
class Timeline:
    """A pass, in seconds from its start. The first three have an entry for each answer."""

    sent: Floats
    first_token: Floats
    last_token: Floats
    times: Floats
    tokens: Floats
    """All the output so far, at each of `times`."""


def timeline_of(timings: Sequence[Timing], stamps: Sequence[Sequence[float]] | None = None) -> Timeline | None:
    """`stamps` says when each answer's chunks arrived. Without them, its tokens count as evenly spread."""
    answered = [(at, each) for at, each in enumerate(timings) if each.ttft is not None and each.output_tokens]
    if not answered:
        return None
    sent, ttft, e2e, tokens = np.array([(t.due, t.ttft, t.e2e, t.output_tokens) for _, t in answered], float).T
    first, last = sent + ttft, sent + e2e
    chunks = [stamps[at] for at, _ in answered] if stamps else list(map(np.linspace, first, last, tokens.astype(int)))
    times, counts = np.concatenate(chunks), [len(each) for each in chunks]
    order = np.argsort(times, kind="stable")
    return Timeline(sent, first, last, times[order], np.cumsum(np.repeat(tokens / counts, counts)[order]))


def long_job_rate(timeline: Timeline, scheduled: bool) -> float:
    """Output tokens a second. `scheduled` says that requests arrived by the clock, not as places came free."""
    seconds = _without_drain(timeline)
    if scheduled and (span := float(np.ptp(timeline.sent))):
        order = np.argsort(timeline.sent)
        early = (timeline.last_token - timeline.sent)[order[: max(1, len(order) // 4)]]
        # In a long job the last answers overlap later arrivals, and no server beats the arrivals' own pace.
        overlap = min(2 * float(early.mean()), _LONGEST_TAIL * span)
        seconds = max(seconds - overlap, span * len(order) / (len(order) - 1))
    return float(timeline.tokens[-1]) / seconds


def _without_drain(timeline: Timeline) -> float:
    """The pass's duration, had the batch stayed full to the end."""
    all_read, end = float(timeline.first_token.max()), float(timeline.last_token.max())
    # Between two edges the same requests are decoding.
    edges = np.unique(np.concatenate([timeline.first_token, timeline.last_token]))
    seconds, tokens = np.diff(edges), np.diff(np.interp(edges, timeline.times, timeline.tokens))
    draining = edges[:-1] >= all_read
    if not (left := float(tokens[draining].sum())):
        return end

    def passed(moments: Floats) -> NDArray[np.intp]:
        return np.searchsorted(np.sort(moments), edges[:-1], side="right")

    batch = np.maximum(passed(timeline.first_token) - passed(timeline.last_token), 1)
    awaiting = passed(timeline.sent) - passed(timeline.first_token)
    full = max(_typical(batch[~draining], tokens[~draining]), int(batch[draining][0]))
    # No prompt is being read while none awaits its first token, or while the batch has no room for one.
    decoding_only = ((awaiting == 0) | (batch == batch.max())) & (tokens > 0)
    if not decoding_only.any():
        return end
    distance = ((batch[decoding_only] / full - 1) / _NEARLY_FULL) ** 2
    weights = np.exp(distance.min() - distance)
    token_s = float(weights @ seconds[decoding_only] / (weights @ tokens[decoding_only]))
    # A few steps can be mistimed. A full batch takes no less a step than the drain did, and no more a token.
    steps = float((tokens / batch)[draining].sum())
    least = (end - all_read) * left / (steps * full)
    return all_read + min(max(left * token_s, least), end - all_read)


def _typical(batches: NDArray[np.intp], tokens: Floats) -> int:
    """The size of the batch in which the median token was made."""
    if not len(batches):
        return 0
    order = np.argsort(batches)
    made = np.cumsum(tokens[order])
    return int(batches[order[np.searchsorted(made, made[-1] / 2)]])
