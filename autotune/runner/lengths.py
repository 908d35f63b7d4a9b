"""The lengths of answers, from a pilot that does not wait for its longest ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from autotune.replay.calls import Call
from autotune.replay.metrics import Timing
from autotune.workload.sampling import GOLDEN

if TYPE_CHECKING:
    from autotune.replay.client import Pass

_ENOUGH_ENDED = 12
FEWEST_ENDED = 4
"""With fewer, no distribution is fitted, and an answer that was cut off counts as half done."""


@dataclass(frozen=True)
class Patience:
    """Lets a pilot run for `seconds`, and then until most of its first answers have ended."""

    seconds: float
    in_flight: int

    def is_enough(self, done: "Pass") -> bool:
        first_ended = sum(each.ok for each in done.timings[: self.in_flight])
        is_time = done.metrics.duration_s >= self.seconds
        return is_time and done.metrics.completed >= _ENOUGH_ENDED and first_ended > self.in_flight / 2


def answer_lengths(calls: Sequence[Call], timings: Sequence[Timing], bounds: Sequence[int]) -> dict[int, int]:
    """By the request's index. One that was cut short gets a length up to its bound, as the others suggest."""
    sent = zip(calls, timings, bounds, strict=False)
    begun = [(call, each, bound) for call, each, bound in sent if each.output_tokens and not each.error]
    seen, most = (
        np.array(values, float) for values in ([each[1].answer_tokens for each in begun], [each[2] for each in begun])
    )
    unfinished = np.array([not has_ended(call, each) for call, each, _ in begun], bool)
    lengths = np.where(unfinished, continued(seen, unfinished), seen) if (unfinished & (seen < most)).any() else seen
    return {each[0].slot.index: round(size) for each, size in zip(begun, np.minimum(lengths, most), strict=True)}


def has_ended(call: Call, timing: Timing) -> bool:
    """By itself."""
    return timing.ok and timing.answer_tokens < call.body["max_tokens"]


def continued(seen: np.ndarray, unfinished: np.ndarray) -> np.ndarray:
    """Evenly scattered draws from beyond each length, in the log-normal distribution that fits them all best."""
    if (~unfinished).sum() < FEWEST_ENDED:
        return np.full(len(seen), 2 * seen.max())
    from scipy import stats

    logs = np.log(seen)
    centre, width = stats.norm.fit(stats.CensoredData.right_censored(logs, unfinished))
    width, shares = max(width, 1e-3), (0.5 + GOLDEN * np.cumsum(unfinished)) % 1
    drawn = stats.truncnorm.ppf(np.clip(shares, 0.02, 0.98), (logs - centre) / width, np.inf, centre, width)
    return np.asarray(np.exp(drawn))
