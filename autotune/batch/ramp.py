"""Raises the load for as long as the engine runs all that it is given, and the host's memory allows."""

from collections.abc import Callable

from autotune.engine.endpoint import Counters
from autotune.planner.search.pruning import memory_runs_out
from autotune.runner.sizing import PILOT_IN_FLIGHT, higher_loads

LOADS = tuple(higher_loads(0, float("inf"), windows=True))
FIRST_LOAD = PILOT_IN_FLIGHT
WITHOUT_METRICS = 4 * FIRST_LOAD
"""Where nothing shows the engine's queue, the load starts here, and only trials move it."""
# Requests grow, so more of them would only be preempted.
_FULL_CACHE = 0.95


def load_below(load: float) -> int:
    return max((each for each in LOADS if each < load), default=1)


class Ramp:
    """For one launch. A queue at the engine is all that a higher load would add, so no throughput waits for it."""

    def __init__(self, floor: int, available: int) -> None:
        self.load = 0
        self._top, self._floor = 0, floor
        self._memory: list[tuple[float, int]] = [(0, available)]

    def aim(self, top: int, start: int) -> None:
        self._top, self.load = top, min(top, max(self.load, start))

    @property
    def is_rising(self) -> bool:
        return self.load < self._top

    def rises(self, counters: Counters, available: Callable[[], int]) -> bool:
        is_hungry = not counters.waiting and counters.running > load_below(self.load) - (self.load == 1)
        if not (self.is_rising and is_hungry and counters.kv_use < _FULL_CACHE):
            return False
        higher = min(self._top, next(each for each in (*LOADS, self._top) if each > self.load))
        steps = [*(each for each in self._memory if each[0] < self.load), (self.load, available())]
        # From the idle engine too, since each small step's fall may be within the noise.
        if any(memory_runs_out(each, higher, self._floor) is not None for each in (steps, [steps[0], steps[-1]])):
            return False
        self._memory, self.load = steps, higher
        return True
