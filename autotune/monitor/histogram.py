"""What one of vLLM's histograms counted in a stretch of time."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from autotune.monitor.series import Floats, Replica

# The first bucket has no lower edge and the last no upper one, so each is taken to span this factor.
_OPEN_SPAN = 2.5


@dataclass(frozen=True)
class Histogram:
    count: float = 0
    total: float = 0
    buckets: dict[float, float] = field(default_factory=dict)
    """The count within each, by its upper edge. Empty if they were not collected."""

    @classmethod
    def of(cls, replicas: Iterable[Replica], name: str) -> "Histogram":
        count, total, up_to = 0.0, 0.0, Counter[float]()
        for replica in replicas:
            count += replica.increase(f"{name}_count") or 0
            total += replica.increase(f"{name}_sum") or 0
            for each in replica.named(f"{name}_bucket"):
                up_to[float(each.labels.get("le", "inf"))] += each.steps.sum()
        edges = sorted(up_to)
        within = np.diff(np.maximum.accumulate([0, *(up_to[edge] for edge in edges)]))
        is_usable = within.any() and math.isfinite(edges[0])
        return cls(count, total, dict(zip(edges, within.tolist(), strict=True)) if is_usable else {})

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None

    def quantile(self, share: float) -> float | None:
        return float(self.quantiles(np.array([share]))[0]) if self.buckets else None

    def quantiles(self, shares: Floats, tilt: float = 1) -> Floats:
        """Values lie evenly on a log scale within a bucket. A `tilt` above 1 moves them towards its lower edge."""
        highs, counts = np.array(list(self.buckets)), np.array(list(self.buckets.values()))
        lows = np.array([highs[0] / _OPEN_SPAN, *highs[:-1]])
        highs = np.where(np.isinf(highs), lows * _OPEN_SPAN, highs)
        ends = np.cumsum(counts)
        ranks = np.clip(shares, 1e-9, 1 - 1e-9) * ends[-1]
        at = np.searchsorted(ends, ranks)
        inside = 1 - (ends[at] - ranks) / counts[at]
        return np.asarray(lows[at] * (highs[at] / lows[at]) ** (inside**tilt))

    def spread(self, size: int) -> Floats:
        """That many values in rising order, each in its bucket, with the histogram's own mean."""
        shares, low, high = (np.arange(size) + 0.5) / size, 1e-3, 1e3
        for _ in range(30):
            values = self.quantiles(shares, tilt := math.sqrt(low * high))
            low, high = (tilt, high) if values.mean() > (self.mean or 0) else (low, tilt)
        return values
