"""A first idea of the engine's speed, enough to size the passes and to estimate the time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from autotune.replay.calls import Slot
from autotune.replay.load import Load, LoadKind
from autotune.replay.metrics import Timing

_MOST_IN_FLIGHT = 256
_MOST_REQUESTS = 1000
_FEWEST_REQUESTS = 16


@dataclass(frozen=True)
class Pace:
    """A step of the engine costs `step_s`, plus `token_s` for each token in it."""

    step_s: float
    token_s: float

    @classmethod
    def of(cls, lone: Timing) -> "Pace":
        """From one request that had the engine to itself."""
        first = lone.ttft or lone.e2e
        step = lone.tpot or first / 2
        return cls(step, max(first - step, first / 10) / max(lone.prompt_tokens, 1))

    def request_s(self, slots: Sequence[Slot], in_flight: float) -> float:
        """The engine's time for a typical request, when this many share each step."""
        answer = fmean(slot.output_tokens or 1 for slot in slots)
        prompt = fmean(slot.prompt_tokens for slot in slots)
        return (prompt + answer) * self.token_s + answer * self.step_s / in_flight

    def pass_s(self, slots: Sequence[Slot], load: Load, seqs: float | None = None) -> float:
        offered = load.level if load.kind == "concurrency" else _MOST_IN_FLIGHT
        busy = len(slots) * self.request_s(slots, min(offered, len(slots), seqs or offered))
        return max(busy, span_s(slots, load) + self.request_s(slots, 1))


def span_s(slots: Sequence[Slot], load: Load) -> float:
    if load.kind == "speed":
        return ((slots[-1].arrival or 0) - (slots[0].arrival or 0)) / load.level
    return (len(slots) - 1) / load.level if load.kind == "rate" else 0


@dataclass(frozen=True)
class Sizing:
    """Chooses the loads and the requests a trial, where the user has not."""

    pace: Pace
    typical: Sequence[Slot]
    launch_s: float
    budget_s: float | None

    @property
    def _allowance_s(self) -> float:
        """The time for the passes of one launch. A budget should hold several, and the confirmation."""
        return self.budget_s / 12 if self.budget_s else 1800

    def concurrencies(self, most: float, requests: int | None) -> tuple[int, ...]:
        """Three levels up to `most`, as far apart as the time allows: the lowest is the dearest."""
        top = 1 << max(0, int(min(most, _MOST_IN_FLIGHT)).bit_length() - 1)

        def levels(top: int, *divisors: int) -> tuple[int, ...]:
            return tuple(sorted({max(1, top // divisor) for divisor in divisors}))

        def cost(loads: tuple[int, ...]) -> float:
            size = requests or max(2 * loads[-1], _FEWEST_REQUESTS)
            return sum(size * self.pace.request_s(self.typical, load) for load in loads)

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
            each_s = sum(self.pace.request_s(self.typical, load) for load in loads)
            fewest = max(int(2 * loads[-1]), min(_FEWEST_REQUESTS, available))
        else:
            # A pass of scheduled arrivals must outlast its answers several times to show a backlog.
            wanted_s = min(self._allowance_s, max(wanted_s, 10 * len(loads) * self.pace.request_s(self.typical, 1)))
            busy_s = self.pace.request_s(self.typical, _MOST_IN_FLIGHT)
            each_s = sum(max(busy_s, (gap_s if kind == "speed" else 1) / load) for load in loads)
            fewest = min(_FEWEST_REQUESTS, available)
        return max(fewest, min(int(wanted_s / each_s), _MOST_REQUESTS, available))


def shortened(slot: Slot, tokens: int) -> Slot:
    return replace(slot, output_tokens=min(slot.output_tokens or tokens, tokens), arrival=None)
