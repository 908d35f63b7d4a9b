"""The edge: the highest load that a command sustains within the limits. Short trials find it, and long tests decide."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.live import SEQS
from autotune.engine.rules import DATA
from autotune.replay.load import tidy
from autotune.replay.metrics import queue_grew

CLOSE = 1.05
"""An edge is found once a load that was missed is within this factor of one that was held."""

# A load that only just meets a limit would miss it in every other replay.
_TO_SPARE = 0.1
# Two of the smallest steps make a first one, so that one halving of it finds the edge.
_SMALLEST_STEP, _FIRST_STEP, _LARGEST_STEP = 1.045, 1.09, 2
# What misses the limits at this share of its first load will miss them at any.
_LOWEST = 1 / 8
_MOST_TRIES = 24
_NEARLY_FULL = 0.85


@dataclass(frozen=True)
class Edge:
    tries: tuple[Measurement, ...]
    held: Measurement | None
    """The highest load that was sustained."""
    missed: float | None
    """The lowest above it that was not."""
    is_whole: bool
    """Whether loads are whole numbers."""

    @property
    def is_found(self) -> bool:
        """Otherwise what was held is only a lower bound."""
        return bool(self.held and self.missed and self._is_close(self.held.load, self.missed))

    def next_load(self, step: float = _FIRST_STEP) -> float | None:
        """Climbs or descends, by `step` at first and then ever further, and bisects once the edge lies between."""
        if not self.tries or self.is_found or len(self.tries) >= _MOST_TRIES:
            return None
        if self.held and self.missed:
            return self.between(self.held.load, self.missed)
        loads = [each.load for each in self.tries]
        last_step = max(loads[-2:]) / min(loads[-2:])
        step = min(max(step, _SMALLEST_STEP, last_step**2), _LARGEST_STEP)
        if self.held:
            return max(self._rounded(self.held.load * step), self.held.load + self.is_whole)
        lower = min(self._rounded(min(loads) / step), min(loads) - self.is_whole)
        return lower if lower >= _LOWEST * loads[0] else None

    def between(self, low: float, high: float) -> float | None:
        return None if self._is_close(low, high) else self._rounded(math.sqrt(low * high))

    def _is_close(self, low: float, high: float) -> bool:
        return high <= max(CLOSE * low, low + self.is_whole)

    def _rounded(self, load: float) -> float:
        return round(load) if self.is_whole else tidy(float(f"{load:.3g}"))


def searched_edge(study: Study, command: ServeCommand) -> Edge:
    trials = study.by_command.get(command.key, ())
    held = (each for each in trials if study.is_feasible(each) and each.result.metrics.kept_up is not False)
    return _edge(study, trials, held)


def tested_edge(study: Study, command: ServeCommand) -> Edge:
    own = (check for check in study.checks if check.purpose == "headroom" and check.command.key == command.key)
    checks = [check for check in own if study.counts(check)]
    return _edge(study, checks, (check for check in checks if holds(study, check)))


def holds(study: Study, test: Measurement) -> bool:
    if test.failure:
        return False
    result = test.result
    # A window is too short to meet the bursts that a nearly full batch cannot take.
    would_queue = fullness(test) > _NEARLY_FULL if result.window else queue_grew(result.timings)
    has_backlog = would_queue or not result.metrics.kept_up
    return result.strain(study.spec.objective) <= 1 - _TO_SPARE and not (has_backlog and study.has_arrivals)


def fullness(measurement: Measurement) -> float:
    """The share of the batch's places or of the KV cache that it took on average, whichever is more."""
    result, command = measurement.result, measurement.command
    batch = result.throughput * (result.metrics.tpot.mean or 0)
    places = (command.number(SEQS) or math.inf) * (command.number(DATA) or 1)
    return batch * max(1 / places, (result.engine and result.engine.request_kv_use) or 0)


def _edge(study: Study, tries: Iterable[Measurement], sustained: Iterable[Measurement]) -> Edge:
    tries, held = tuple(tries), max(sustained, key=lambda each: each.load, default=None)
    missed = min((each.load for each in tries if not held or each.load > held.load), default=None)
    return Edge(tries, held, missed, is_whole=not study.has_arrivals)
