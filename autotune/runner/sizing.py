"""Chooses the loads and the requests of a trial, from a first idea of the engine's speed."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from autotune.core.work import Pace
from autotune.replay.calls import Slot
from autotune.replay.load import LoadKind
from autotune.replay.metrics import Timing

PILOT_IN_FLIGHT = 16
_MOST_IN_FLIGHT = 256
_MOST_REQUESTS = 1000
_FEWEST_REQUESTS = 16


def pace_of(lone: Timing) -> Pace:
    """From one request that had the engine to itself."""
    first = lone.ttft or lone.e2e
    step = lone.tpot or first / 2
    return Pace(step, max(first - step, first / 10) / max(lone.prompt_tokens, 1))


@dataclass(frozen=True)
class Sizing:
    pace: Pace
    typical: Sequence[Slot]
    launch_s: float
    budget_s: float | None

    @property
    def _allowance_s(self) -> float:
        """The time for the passes of one launch. A budget should hold several, and the confirmation."""
        return self.budget_s / 12 if self.budget_s else 1800

    def request_s(self, in_flight: float) -> float:
        """The engine's time for a typical request, when this many share each step."""
        answer = fmean(slot.output_tokens or 1 for slot in self.typical)
        prompt = fmean(slot.prompt_tokens for slot in self.typical)
        return (prompt + answer) * self.pace.token_s + answer * self.pace.step_s / in_flight

    def concurrencies(self, most: float, requests: int | None) -> tuple[int, ...]:
        """Three levels up to `most`, as far apart as the time allows: the lowest is the dearest."""
        top = 1 << max(0, int(min(most, _MOST_IN_FLIGHT)).bit_length() - 1)

        def levels(top: int, *divisors: int) -> tuple[int, ...]:
            return tuple(sorted({max(1, top // divisor) for divisor in divisors}))

        def cost(loads: tuple[int, ...]) -> float:
            size = requests or max(2 * loads[-1], _FEWEST_REQUESTS)
            return sum(size * self.request_s(load) for load in loads)

        if cost(levels(top, 16, 4, 1)) <= self._allowance_s:
            return levels(top, 16, 4, 1)
        # A lower top saves time only while the engine, and not the length of an answer, sets the pace.
        while top > 4 and cost(levels(top, 4, 2, 1)) > max(self._allowance_s, cost(levels(top // 2, 4, 2, 1)) / 0.7):
            top //= 2
        return levels(top, 4, 2, 1) if cost(levels(top, 4, 2, 1)) <= self._allowance_s else levels(top, 2, 1)

    def requests(self, kind: LoadKind, loads: Sequence[float], gap_s: float, available: int) -> int:
        """Enough to fill the highest load twice, and more while a launch costs more than its passes."""
        wanted_s = min(self._allowance_s, max(self.launch_s, 10) * len(loads))
        if kind == "concurrency":
            each_s = sum(self.request_s(load) for load in loads)
            fewest = max(int(2 * loads[-1]), min(_FEWEST_REQUESTS, available))
        else:
            # A pass of scheduled arrivals must outlast its answers several times to show a backlog.
            wanted_s = min(self._allowance_s, max(wanted_s, 10 * len(loads) * self.request_s(1)))
            busy_s = self.request_s(_MOST_IN_FLIGHT)
            each_s = sum(max(busy_s, (gap_s if kind == "speed" else 1) / load) for load in loads)
            fewest = min(_FEWEST_REQUESTS, available)
        return max(fewest, min(int(wanted_s / each_s), _MOST_REQUESTS, available))
