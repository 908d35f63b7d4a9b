"""Which flags mattered, from trials that differ in one thing only."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance

from autotune.core.measurement import Measurement
from autotune.core.objective import Metric
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.engine.command import UNSET, Value, to_number
from autotune.report.text.lines import flag_text, value_text

# Without repeated measurements the noise is unknown. One command has drifted by this much on a busy host.
_ASSUMED_NOISE = 0.30
_LEAST_NOISE = 0.03


@dataclass(frozen=True)
class Comparison:
    """The median change from one value to another, over pairs of trials that are otherwise the same."""

    worse: str
    better: str
    pairs: int
    throughput: float
    latency: float


@dataclass(frozen=True)
class Effect:
    name: str
    trials: dict[str, list[Measurement]]
    """By value, in rising order."""
    best: dict[str, Measurement]
    largest: Comparison | None
    size: float
    """The largest comparison's factor in the goal's metric, less 1."""
    widest: float
    """The same for the single pair that differs most. A flag may matter only beside certain others."""


@dataclass(frozen=True)
class Effects:
    study: Study
    metric: Metric

    def of(self, result: Result) -> float:
        return result.throughput if self.metric == "throughput" else self.study.latency(result)

    def around(self, focus: Measurement) -> list[Effect]:
        """The flags at the focus's load, since a limit does nothing below it. Then the load at its flags."""
        measured = self.study.measured
        alike = [trial for trial in measured if trial.load == focus.load]
        flags = list(dict.fromkeys(name for trial in alike for name in self.study.changes(trial.command)))
        found = sorted((self._of_flag(flag, flags, alike) for flag in flags), key=lambda effect: -effect.size)
        own = [trial for trial in measured if trial.command.key == focus.command.key]
        found.append(self._effect(self.study.spec.load_kind, own, lambda trial: trial.load, lambda _: None))
        return [effect for effect in found if len(effect.trials) > 1]

    def noise(self) -> tuple[float, bool]:
        """The share by which two measurements of one setting may differ, and whether rounds showed it."""
        repeats: dict[Hashable, list[float]] = defaultdict(list)
        for check in self.study.checks:
            if check.purpose == "round" and not check.failure:
                repeats[check.confirmation, check.command.key, check.load].append(math.log(self.of(check.result)))
        if not (variances := [variance(logs) for logs in repeats.values() if len(logs) > 1]):
            return _ASSUMED_NOISE, False
        # Three standard deviations of a difference, because only the largest of many comparisons is shown.
        return max(_LEAST_NOISE, math.expm1(3 * math.sqrt(2 * fmean(variances)))), True

    def _merit(self, trial: Measurement) -> float:
        return self.of(trial.result) ** (1 if self.metric == "throughput" else -1)

    def _of_flag(self, flag: str, flags: Sequence[str], trials: Sequence[Measurement]) -> Effect:
        return self._effect(
            flag_text(flag),
            trials,
            lambda trial: trial.command.setting(flag),
            lambda trial: tuple(trial.command.setting(other) for other in flags if other != flag),
        )

    def _effect(
        self,
        name: str,
        trials: Sequence[Measurement],
        setting: Callable[[Measurement], Value],
        rest: Callable[[Measurement], Hashable],
    ) -> Effect:
        def value(trial: Measurement) -> str:
            return value_text(name.removeprefix("--"), setting(trial))

        by_value: dict[str, list[Measurement]] = defaultdict(list)
        groups: dict[Hashable, dict[str, Measurement]] = defaultdict(dict)
        for trial in sorted(trials, key=lambda trial: _order(setting(trial))):
            by_value[value(trial)].append(trial)
            groups[rest(trial)][value(trial)] = trial
        matched = [group for group in groups.values() if len(group) > 1]
        ranked = [sorted(group.values(), key=self._merit) for group in matched]
        widest = max((self._merit(each[-1]) / self._merit(each[0]) - 1 for each in ranked), default=0)
        extremes = dict.fromkeys((value(each[0]), value(each[-1])) for each in ranked)
        comparisons = [self._compare(worse, better, matched) for worse, better in extremes]
        largest = max(comparisons, key=self._size, default=None)
        best = {key: max(each, key=self._merit) for key, each in by_value.items()}
        return Effect(name, dict(by_value), best, largest, self._size(largest) if largest else 0, widest)

    def _compare(self, worse: str, better: str, groups: Sequence[dict[str, Measurement]]) -> Comparison:
        pairs = [(group[worse].result, group[better].result) for group in groups if worse in group and better in group]
        speed = median(after.throughput / before.throughput for before, after in pairs)
        latency = median(self.study.latency(after) / self.study.latency(before) for before, after in pairs)
        return Comparison(worse, better, len(pairs), speed, latency)

    def _size(self, comparison: Comparison) -> float:
        return (comparison.throughput if self.metric == "throughput" else 1 / comparison.latency) - 1


def _order(value: Value) -> tuple[bool, float, str]:
    return value != UNSET, to_number(value) or 0, str(value)
