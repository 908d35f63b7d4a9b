"""The outcome of a simulation, and its figures by name. All times are in seconds."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_TOTALS = ("duration_s", "overall_tokens_per_s", "steady_tokens_per_s")
_LATENCY = re.compile(r"(ttft|tpot|e2e|itl)\.(?:mean|p(\d\d?))")


@dataclass(frozen=True, eq=False)
class Forecast:
    sent: Floats
    """When each request left the client, in the job's order. Latencies count from here."""
    ttft: Floats
    e2e: Floats
    tpot: Floats
    """NaN for an answer of one token."""
    gaps: Floats
    """The mean step time of each run of like steps."""
    gap_counts: NDArray[np.int64]
    """How many gaps between tokens each of those runs holds. The wait after a preemption is not one."""
    duration_s: float
    overall_tokens_per_s: float
    steady_tokens_per_s: float | None
    """Between ramp-up and drain. Needs a concurrency, and twice as many requests."""
    preemptions: int
    peak_kv_use: float
    """From 0 to 1. It is 0 where the capacity is not known."""
    prefill_share: float
    """The share of the busy time spent in steps that hold prompt tokens."""

    def figure(self, name: str) -> float | None:
        """A total such as "duration_s", or a latency such as "ttft.p50", "itl.p99" or "e2e.mean".

        None where the job has no such figure, as answers of one token have no time per token.
        """
        if name in _TOTALS:
            total: float | None = getattr(self, name)
            return total
        if not (match := _LATENCY.fullmatch(name)):
            raise ValueError(f"No figure is named {name!r}. Try 'e2e.p95' or one of {', '.join(_TOTALS)}.")
        measure, share = match[1], int(match[2]) / 100 if match[2] else None
        if measure == "itl":
            return self._gap(share)
        values: Floats = getattr(self, measure)
        values = np.sort(values[~np.isnan(values)])
        if not len(values):
            return None
        if share is None:
            return float(values.mean())
        # The same as np.percentile in a tenth of the time, which matters to a fit.
        return float(np.interp(share * (len(values) - 1), np.arange(len(values)), values))

    def _gap(self, share: float | None) -> float | None:
        gaps, counts = self.gaps[self.gap_counts > 0], self.gap_counts[self.gap_counts > 0]
        if not len(gaps):
            return None
        if share is None:
            return float(np.average(gaps, weights=counts))
        order = np.argsort(gaps)
        gaps, counts = gaps[order], counts[order]
        return float(np.interp(share * counts.sum(), np.cumsum(counts) - counts / 2, gaps))
