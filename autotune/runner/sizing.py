"""Chooses between passes and windows, and the loads and the requests of a trial, from a first idea of the speed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.measurement import Attempt
from autotune.core.spec import Spec
from autotune.core.traffic import Traffic
from autotune.core.work import Pace, Work
from autotune.engine.command import ServeCommand
from autotune.engine.kv_cache import CacheNeed, KvCache
from autotune.engine.live import SEQS, TOKENS, USUAL_LIMITS, BatchLimits
from autotune.engine.memory import KV_BYTES
from autotune.engine.shape import ModelShape
from autotune.replay.load import LoadKind, tidy
from autotune.replay.metrics import Timing
from autotune.replay.wave import Lengths

PILOT_IN_FLIGHT = 16
SPEEDS = (1, 2, 4, 8, 16, 32, 64)
SAMPLE = 1000
"""The most requests of a pass, and the requests that a window stands for."""
_MOST_IN_A_PASS, _MOST_IN_A_WINDOW = 256, 1024
_FEWEST_REQUESTS, _FEW_SEQUENCES = 16, 64
_GENTLE, _GENTLE_IN_FLIGHT = 0.25, 4
# A pass is dear from this length on. Under arrivals it must last this many answers to show a backlog.
_DEAR_S, _DEAR_TIMED_S, _ANSWERS_A_PASS = 15, 120, 10
_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S, _FEWEST_STEPS = 20, 240, 250


def probed_sequences(trial: Attempt, traffic: Traffic) -> int:
    """No more than the trial that comes next will run, so that a probe adds no risk."""
    in_flight = traffic.in_flight(trial.load, PILOT_IN_FLIGHT)
    return int(min(in_flight, trial.command.number(SEQS) or USUAL_LIMITS[SEQS]))


def pace_of(lone: Timing) -> Pace:
    """From one request that had the engine to itself."""
    first = lone.ttft or lone.e2e
    step = lone.tpot or first / 2
    return Pace(step, max(first - step, first / 10) / max(lone.prompt_tokens, 1))


def cache_need(
    shape: ModelShape | None, command: ServeCommand, context: int | None, limits: BatchLimits | None
) -> CacheNeed | None:
    """None if the model's layers are not known."""
    if not shape or shape.unknown or not context:
        return None
    return KvCache(shape, command).need(context, int(command.number(TOKENS) or (limits or USUAL_LIMITS)[TOKENS]))


def higher_loads(top: float, most: float, windows: bool) -> list[int]:
    """The rungs of windows or the doublings of passes, from above `top` to `most`."""
    every = (size << power for power in range(_MOST_IN_A_WINDOW.bit_length()) for size in (1, 3)[: 1 + windows])
    return sorted(load for load in every if top < load <= min(most, _MOST_IN_A_WINDOW if windows else _MOST_IN_A_PASS))


def is_cramped(spec: Spec, work: Work) -> bool:
    """Whether the pilot's KV cache decided too much of the work for later launches to correct that."""
    if not work.kv_tokens or spec.baseline.get(KV_BYTES) or spec.baseline.get("num-gpu-blocks-override"):
        return False
    # An earlier study's launch has repeated it.
    if any(each.facts and each.facts.kv_tokens == work.kv_tokens for each in spec.warm_start.probed):
        return False
    context = work.means.running_prompt + work.means.running_age
    sequences = work.kv_tokens / work.need.of(context)
    listed = spec.loads if not spec.traffic.has_arrivals else ()
    return sequences < max(listed, default=min(_FEW_SEQUENCES, spec.workload.requests))


@dataclass(frozen=True)
class Sizing:
    pace: Pace
    lengths: Lengths
    launch_s: float
    budget_s: float | None

    @property
    def _allowance_s(self) -> float:
        """The time for the passes of one launch. A budget should hold several, and the confirmation."""
        return self.budget_s / 12 if self.budget_s else 1800

    def request_s(self, in_flight: float) -> float:
        return self.pace.request_s(self.lengths, in_flight)

    def is_dear(self, kind: LoadKind, top: float) -> bool:
        """Whether the shortest pass that says something about a long job takes longer than a window."""
        if kind != "concurrency":
            return _ANSWERS_A_PASS * self.request_s(1) > _DEAR_TIMED_S
        return max(2 * top, _FEWEST_REQUESTS) * self.request_s(top) > _DEAR_S

    @property
    def window_s(self) -> float:
        """The longest steady part of a window. A longer one would cost more than another launch tells."""
        wanted_s = max(min(self.launch_s, self._allowance_s) / 2, _FEWEST_STEPS * self.pace.step_s)
        return min(max(wanted_s, _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)

    @property
    def pass_s(self) -> float:
        """For how long a pass sends where its load is not known beforehand."""
        return min(self._allowance_s, max(min(self.launch_s, 30), 10, _ANSWERS_A_PASS * self.request_s(1)))

    def requests_a_pass(self, available: int) -> int:
        """As many as the engine could take in `pass_s`."""
        return min(max(int(self.pass_s / self.request_s(_MOST_IN_A_PASS)), _FEWEST_REQUESTS), SAMPLE, available)

    def gentle_load(self, kind: LoadKind, requests_per_s: float) -> float:
        """Well within what the engine can take. `requests_per_s` is what a load of 1 sends."""
        if kind == "concurrency":
            return _GENTLE_IN_FLIGHT
        level = 2.0 ** round(math.log2(_GENTLE / self.request_s(PILOT_IN_FLIGHT) / requests_per_s))
        return tidy(float(f"{level:.3g}"))

    def rungs(self, most: float) -> tuple[int, ...]:
        """For windows, which cost no more at a low load: 1, 2, 3, 4, 6, 8, 12 and so on."""
        return tuple(higher_loads(0, max(most, 1), windows=True))

    def doublings(self, most: float, requests: int | None) -> tuple[int, ...]:
        """For passes: up to five levels, as far down as the time allows, since the lowest is the dearest."""
        top = 1 << max(0, int(min(most, _MOST_IN_A_PASS)).bit_length() - 1)
        size = requests or max(2 * top, _FEWEST_REQUESTS)
        levels = {max(1, top >> halvings) for halvings in range(5)}
        return tuple(sorted(n for n in levels if 4 * n >= top or size * self.request_s(n) <= self._allowance_s))

    def requests(self, kind: LoadKind, loads: Sequence[float], gap_s: float, available: int) -> int:
        """Enough to fill the highest load twice, and more while a launch costs more than its passes."""
        wanted_s = min(self._allowance_s, max(self.launch_s, 10) * len(loads))
        if kind == "concurrency":
            each_s = sum(self.request_s(load) for load in loads)
            fewest = max(int(2 * loads[-1]), min(_FEWEST_REQUESTS, available))
        else:
            wanted_s = min(self._allowance_s, max(wanted_s, _ANSWERS_A_PASS * len(loads) * self.request_s(1)))
            busy_s = self.request_s(_MOST_IN_A_PASS)
            each_s = sum(max(busy_s, (gap_s if kind == "speed" else 1) / load) for load in loads)
            fewest = min(_FEWEST_REQUESTS, available)
        return max(fewest, min(int(wanted_s / each_s), SAMPLE, available))
