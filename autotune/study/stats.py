"""A gain and its interval, from paired measurements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class Gain:
    """Factors above 1 are better. The interval is at least 95%, and absent with fewer than two pairs."""

    ratio: float
    low: float | None = None
    high: float | None = None

    @property
    def significant(self) -> bool:
        return self.low is not None and self.low > 1


def paired_gain(ratios: Sequence[float], risk: float = 0.025) -> Gain:
    """Student's t on the logarithms, since noise and drift scale a measurement rather than add to it."""
    logs = [math.log(ratio) for ratio in ratios]
    mean = fmean(logs)
    if len(logs) < 2:
        return Gain(math.exp(mean))
    from scipy.special import stdtrit

    half = float(stdtrit(len(logs) - 1, 1 - risk)) * stdev(logs) / math.sqrt(len(logs))
    return Gain(math.exp(mean), math.exp(mean - half), math.exp(mean + half))
