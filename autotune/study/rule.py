"""What the user wants: a goal, the latency that counts, and limits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast, get_args

import numpy as np

from autotune.errors import InputError
from autotune.replay.metrics import Measure, values_of
from autotune.runner.outcome import Outcome
from autotune.study.options import Goal
from autotune.units import format_duration, parse_duration

_NAMES = {"ttft": "first-token time", "tpot": "time per output token", "e2e": "end-to-end time"}
# With fewer requests beyond it than this, a percentile is little more than the slowest request.
_TAIL = 3


@dataclass(frozen=True)
class Axis:
    measure: Measure = "e2e"
    percentile: float | None = 95
    """None is the mean."""

    @classmethod
    def parse(cls, text: str, option: str) -> Self:
        match = re.fullmatch(r"(ttft|tpot|e2e)\.(?:p(100|\d{1,2}(?:\.\d+)?)|(mean))", text.strip().lower())
        if not match:
            raise InputError(
                f"{option} names no latency: {text!r}.",
                "Write ttft, tpot or e2e, a dot, and a percentile or `mean`, like e2e.p95.",
            )
        return cls(cast(Measure, match[1]), None if match[3] else float(match[2]))

    def __str__(self) -> str:
        return f"{self.measure}.{self._statistic}"

    @property
    def words(self) -> str:
        return f"{self._statistic} {_NAMES[self.measure]}"

    @property
    def _statistic(self) -> str:
        return "mean" if self.percentile is None else f"p{self.percentile:g}"

    @property
    def requests_needed(self) -> int:
        return round(100 * _TAIL / (100 - self.percentile)) if self.percentile and self.percentile < 100 else 1

    def of(self, outcome: Outcome) -> float:
        """0 where no request has the figure, as answers of one token have no time per token."""
        if outcome.metrics and self.percentile in (None, 50, 95, 99):
            return float(getattr(getattr(outcome.metrics, self.measure), self._statistic) or 0)
        values = values_of(outcome.timings, self.measure)
        return float(np.percentile(values, self.percentile or 0)) if values else 0


@dataclass(frozen=True)
class Limit:
    axis: Axis
    seconds: float

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([^<≤]+)(?:<=?|≤)(.+)", text)
        if not match:
            raise InputError(f"--slo {text!r} is not a limit.", "Write it in quotes, like 'ttft.p95<=2s'.")
        return cls(Axis.parse(match[1], "--slo"), parse_duration(match[2], f"The limit in --slo {text!r}"))

    def __str__(self) -> str:
        return f"{self.axis} <= {format_duration(self.seconds)}"

    def excess(self, outcome: Outcome) -> float:
        """By what share the outcome is over the limit. At most 0 means that it is within."""
        return self.axis.of(outcome) / self.seconds - 1


@dataclass(frozen=True)
class Rule:
    goal: Goal
    latency: Axis = Axis()
    limits: tuple[Limit, ...] = ()
    max_drift: float = 0.05
    """How far answers may drift from the baseline's, beyond its own noise."""

    def changed(self, goal: str | None, latency: str | None, slo: str | Sequence[str] | None) -> Self:
        if goal and goal not in get_args(Goal):
            raise InputError(f"--goal cannot be {goal!r}.", "Use throughput, latency or knee.")
        limits = [Limit.parse(text) for text in ([slo] if isinstance(slo, str) else slo or ())]
        return replace(
            self,
            goal=cast(Goal, goal) or self.goal,
            latency=Axis.parse(latency, "--latency") if latency else self.latency,
            limits=self.limits if slo is None else tuple(dict.fromkeys(limits)),
        )

    def excess(self, outcome: Outcome) -> float:
        excesses = [limit.excess(outcome) for limit in self.limits]
        return max([*excesses, self.drift_excess(outcome)] if outcome.drift else excesses, default=0)

    def drift_excess(self, outcome: Outcome) -> float:
        return outcome.drift.net / self.max_drift - 1 if outcome.drift else 0

    def misses(self, outcome: Outcome) -> list[str]:
        """Each limit that a complete outcome is over, in words."""
        misses = [
            f"{limit.axis} was {format_duration(limit.axis.of(outcome))} against {format_duration(limit.seconds)}"
            for limit in self.limits
            if limit.excess(outcome) > 0
        ]
        if outcome.drift and self.drift_excess(outcome) > 0:
            misses.append(f"the drift of its answers was {outcome.drift.net:.1%} against {self.max_drift:.1%}")
        return misses

    def goodput(self, outcome: Outcome) -> float | None:
        """Output tokens a second, counting only the requests that were each within every limit."""
        if not outcome.metrics or not outcome.metrics.output_tokens or not self.limits:
            return None
        good = sum(
            timing.output_tokens
            for timing in outcome.timings
            if timing.ok and all((getattr(timing, limit.axis.measure) or 0) <= limit.seconds for limit in self.limits)
        )
        return outcome.metrics.output_tokens_per_s * good / outcome.metrics.output_tokens

    def thin(self, requests: int) -> list[str]:
        """Warnings about percentiles that so few requests cannot pin down."""
        axes = dict.fromkeys([self.latency, *(limit.axis for limit in self.limits)])
        return [
            f"{axis} has too few samples: {requests} requests a trial, where a stable figure needs "
            f"{axis.requests_needed:,}. Raise --requests, or use a lower percentile."
            for axis in axes
            if requests < axis.requests_needed
        ]


def parse_drift(given: str | float) -> float:
    if match := re.fullmatch(r"\s*(\d*\.?\d+)\s*(%?)\s*", str(given)):
        share = float(match[1]) / (100 if match[2] else 1)
        if 0 < share < 1:
            return share
    raise InputError(f"--max-drift cannot be {given!r}.", "Give a share above 0 and below 1, like 2% or 0.02.")


def throughput(outcome: Outcome) -> float:
    if outcome.metrics is None:
        raise ValueError("Only a measured outcome has a throughput.")
    return outcome.metrics.output_tokens_per_s
