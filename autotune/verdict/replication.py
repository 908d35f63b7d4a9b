"""A gain that one study has confirmed needs less proof in the next, since the noise of its rounds is known."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from autotune.core.confirmation import Confirmation
from autotune.core.gain import Gain, KnownGain, ratio
from autotune.core.objective import Axis, Metric
from autotune.core.outcome import Result

# In standard errors. Two to four rounds can understate the noise, so it counts as at least this.
_SURE, _LEAST_NOISE = 4, {"throughput": 0.035, "latency": 0.15}
_INTERVAL = 1.96


def known_gain(
    ours: Sequence[Result], theirs: Sequence[Result], metric: Metric, axis: Axis, terms: Confirmation | None
) -> KnownGain | None:
    """One round that repeated an earlier gain passes on that gain's noise."""
    if not (logs := [math.log(ratio(*pair, metric, axis)) for pair in zip(ours, theirs, strict=False)]):
        return None
    inherited = terms.known.noise if terms and terms.known else None
    return KnownGain(metric, math.exp(fmean(logs)), stdev(logs) if len(logs) > 1 else inherited)


def repeats(known: KnownGain, ratios: Sequence[float]) -> bool:
    """A single round must also show most of the known gain, so that an accident cannot pass for it."""
    if known.noise is None:
        return False
    least = _SURE * _noise(known) / math.sqrt(len(ratios))
    return math.log(min(ratios)) > max(least, math.log(known.ratio) * (2 / 3 if len(ratios) == 1 else 0))


def with_known_noise(known: KnownGain, gain: Gain, rounds: int) -> Gain:
    half = math.exp(_INTERVAL * _noise(known) / math.sqrt(rounds))
    return Gain(gain.ratio, gain.ratio / half, gain.ratio * half)


def _noise(known: KnownGain) -> float:
    return max(known.noise or 0, _LEAST_NOISE[known.metric])
