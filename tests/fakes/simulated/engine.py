"""The simulated engine: its true speed, and the noise and mishaps through which a study sees that."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from autotune.core.outcome import Failure
from autotune.engine.live import CHUNK, SEQS, TOKENS, limits_for
from autotune.engine.logs import Facts
from autotune.replay.calls import Slot
from autotune.replay.client import Pass
from autotune.replay.load import schedule
from autotune.replay.metrics import Timing, summarise
from autotune.replay.throughput import Timeline
from autotune.replay.watch import EngineUse
from autotune.runner.aborted import Aborted
from autotune.runner.launch import Status
from autotune.runner.passes import conclude, why_stop
from autotune.units import GIB
from simulated.scheduler import Batching, play

AVAILABLE, LOWEST = 100 * GIB, 30 * GIB
# Smaller passes only warm the engine up.
SMALLEST_PASS = 5
LOOKS_A_PASS = 8
CONTEXT = 16384


@dataclass(frozen=True, kw_only=True)
class Engine:
    """A step costs `step_s`, and more for each token, each decoding sequence and each token of their context."""

    step_s: float
    token_s: float
    decode_s: float = 0
    context_s: float = 0
    kv_tokens: int = 10**7
    seqs: int = 256
    tokens: int = 2048
    cold_s: float = 60
    warm_s: float = 40

    # autotune's own model knows none of these.
    state_tokens: int = 0
    """The cache that a sequence takes whatever its length."""
    activation_tokens: float = 0
    """The cache that is lost for each token of the launch's batch limit."""
    graph_size: int = 1
    """A batch is padded to a multiple of this."""
    crowding: Callable[[int], float] | None = None
    """The factor on a step's cost, by its decoding sequences."""
    slowness: Callable[..., float] = lambda command: 1
    """The same, by the command."""

    launch_noise: float = 0
    pass_noise: float = 0
    drift: float = 0
    """How far the speed swings over a few hours."""
    drops: float = 0
    """The chance of each request."""
    pauses: float = 0
    """The chance of each pass that autotune is paused in it."""
    hiccups: float = 0
    """The chance of each pass that it is a third slower, for no cause that can be seen."""
    ignores_salt: bool = False

    def limits(self, command):
        tokens = int(command.number(TOKENS) or self.tokens)
        return {SEQS: min(int(command.number(SEQS) or self.seqs), tokens), TOKENS: tokens, CHUNK: 0}

    def capacity(self, command):
        return int(self.kv_tokens - self.activation_tokens * self.limits(command)[TOKENS])

    def batching(self, command, launched=None):
        limits = self.limits(command)
        return Batching(limits[SEQS], limits[TOKENS], self.capacity(launched or command), self.state_tokens)

    def cost(self, decodes, context, prefill):
        padded = -(-decodes // self.graph_size) * self.graph_size if decodes > self.graph_size else decodes
        seconds = self.step_s + self.token_s * (padded + prefill) + self.decode_s * decodes + self.context_s * context
        return seconds * self.crowding(decodes) if self.crowding else seconds

    def run(self, lengths, dues, in_flight, batching, slowness):
        """When each request was sent, began and ended, the output so far at some times, and the whole play."""
        # An engine that is slower by a factor is one to which requests come faster by that factor.
        played = _played(self, tuple(lengths), dues and tuple(due / slowness for due in dues), in_flight, batching)
        moments = np.array([(each.sent, each.first, each.last) for each in played.sequences]).T
        return Timeline(*moments * slowness, np.array(played.times) * slowness, np.array(played.tokens, float)), played


@lru_cache(256)
def _played(engine, lengths, dues, in_flight, batching):
    return play(lengths, dues, in_flight, batching, engine.cost)


@dataclass(frozen=True)
class Mishap:
    """What a test makes happen to one job."""

    at_start: Failure | None = None
    in_pass: Failure | None = None
    drops: int = 0
    pause_s: float = 0
    slowness: float = 1
    lowest_memory: int = LOWEST
    warnings: tuple[str, ...] = ()


class SimulatedLaunch:
    """Has the methods of `Launch` that the driver and the pilot call. `world` holds the clock and the chance."""

    def __init__(self, world, order, tick):
        self._world, self._engine, self._order, self._tick = world, world.engine, order, tick
        self._acting_as, self._noise = order.command, world.chance.lognormvariate(0, self._engine.launch_noise)
        self._passes = 0
        self.status = Status(available=AVAILABLE, alive=True)

    def wait_until_ready(self, during=None):
        world, engine, command = self._world, self._engine, self._order.command
        seconds, world.is_warm = engine.warm_s if world.is_warm else engine.cold_s, True
        self._spend(seconds)
        if world.mishap.at_start:
            raise Aborted(replace(world.mishap.at_start, at_start=True))
        if engine.capacity(command) < CONTEXT:
            raise Aborted(Failure("failed", "settings", "The KV cache cannot hold one request.", at_start=True))
        facts = Facts(engine.capacity(command), warnings=world.mishap.warnings)
        limits = engine.limits(command) if self._order.live else None
        self.status = Status(seconds, facts, limits, ((seconds, LOWEST),), LOWEST, alive=True)

    def context(self):
        return CONTEXT

    def count(self, requests, output_tokens, harmony=False):
        return [
            Slot(each.index, each.line, each.size, output_tokens or each.output_tokens, each.arrival)
            for each in requests
        ]

    def act_as(self, command):
        assert command.key == self._order.command.key or limits_for(command, self._order.command, self.status.limits)
        self._acting_as = command

    def measure(self, calls, load, limit_s=None, stop=None):
        world, engine, chance = self._world, self._engine, self._world.chance
        mishap = self._mishap(calls) if len(calls) >= SMALLEST_PASS else Mishap()
        if mishap.in_pass:
            raise Aborted(mishap.in_pass)
        slowness = self._noise * mishap.slowness * engine.slowness(self._acting_as) * world.drift()
        lengths = [(call.slot.prompt_tokens, call.body["max_tokens"]) for call in calls]
        if cached := engine.ignores_salt and self._passes > (0 if len(calls) < SMALLEST_PASS else 3):
            lengths = [(1, answer) for _, answer in lengths]
        self._passes += 1
        dropped = set(chance.sample(range(len(calls)), mishap.drops))
        lengths = [(1, 1) if at in dropped else each for at, each in enumerate(lengths)]
        dues = schedule([call.slot.arrival for call in calls], load)
        batching = engine.batching(self._acting_as, self._order.command)
        timeline, played = engine.run(lengths, dues, None if dues else int(load.level), batching, slowness)
        if mishap.pause_s:
            timeline = _paused(timeline, chance.uniform(0, timeline.times[-1]), mishap.pause_s)
        timings = [
            Timing(call.slot.line, sent, 0, None, last - sent, 0, 0, "the connection was closed")
            if at in dropped
            else Timing(call.slot.line, sent, 0, first - sent, last - sent, call.slot.prompt_tokens, lengths[at][1])
            for at, (call, sent, first, last) in enumerate(zip(calls, *_moments(timeline), strict=True))
        ]
        seconds, stopped = _ending(timings, limit_s, stop)
        self._spend(seconds)
        if seconds < timeline.times[-1] - 1e-9:
            timings, timeline = _cut_off(timings, timeline, seconds)
        metrics = summarise(timings, steady=None, scheduled=bool(dues), peak_in_flight=played.peak_in_flight, cpu_s=0)
        faults = [("dropped", each) for each in timings if each.error]
        outcome = conclude(Pass(tuple(timings), metrics, timeline), faults, calls, load, stopped)
        waiting = played.peak_in_flight - played.peak_running
        use = EngineUse(played.peak_use, played.peak_running, waiting, played.preemptions, float(cached), 0, 0)
        result = outcome.partial if isinstance(outcome, Failure) else outcome
        result = replace(result, engine=use, lowest_memory=mishap.lowest_memory, paused_s=mishap.pause_s)
        return replace(outcome, partial=result) if isinstance(outcome, Failure) else result

    def _mishap(self, calls):
        engine, chance, wanted = self._engine, self._world.chance, self._world.mishap
        hiccup = 1.5 if chance.random() < engine.hiccups else 1
        return replace(
            wanted,
            drops=wanted.drops or sum(chance.random() < engine.drops for _ in calls),
            pause_s=wanted.pause_s or (chance.uniform(2, 30) if chance.random() < engine.pauses else 0),
            slowness=wanted.slowness * hiccup * chance.lognormvariate(0, engine.pass_noise),
        )

    def _spend(self, seconds):
        for _ in range(min(LOOKS_A_PASS, math.ceil(seconds / 60))):
            self._world.now += seconds / min(LOOKS_A_PASS, math.ceil(seconds / 60))
            self._tick(0, 0)


class World:
    """What outlasts a launch and a run."""

    def __init__(self, engine, seed):
        self.engine, self.chance = engine, random.Random(seed)
        self.now, self.is_warm, self.mishap = 0.0, False, Mishap()
        self._phase, self._period_s = self.chance.uniform(0, math.tau), self.chance.uniform(1, 6) * 3600

    def drift(self):
        return math.exp(self.engine.drift * math.sin(self._phase + math.tau * self.now / self._period_s))


def _moments(timeline):
    return timeline.sent.tolist(), timeline.first_token.tolist(), timeline.last_token.tolist()


def _paused(timeline, moment, seconds):
    moments = timeline.sent, timeline.first_token, timeline.last_token, timeline.times
    return Timeline(*(each + seconds * (each > moment) for each in moments), timeline.tokens)


def _ending(timings, limit_s, stop):
    """When the pass ends, and why if the stop rule ends it."""
    whole_s = max(each.due + each.e2e for each in timings)
    for look in range(1, LOOKS_A_PASS) if stop else ():
        now = whole_s * look / LOOKS_A_PASS
        if reason := why_stop(stop, [each for each in timings if each.due + each.e2e <= now], len(timings)):
            return now, reason
    return min(whole_s, limit_s or whole_s), None


def _cut_off(timings, timeline, now):
    def so_far(timing):
        if timing.due + timing.e2e <= now:
            return timing
        began = timing.ttft is not None and timing.due + timing.ttft < now
        share = (now - timing.due - timing.ttft) / (timing.e2e - timing.ttft) if began else 0
        tokens = math.ceil(share * timing.output_tokens)
        return replace(
            timing, ttft=timing.ttft if began else None, e2e=now - timing.due, output_tokens=tokens, cut_off=True
        )

    timings = [so_far(each) for each in timings if each.due < now]
    begun, past = timeline.first_token < now, timeline.times <= now
    moments = timeline.sent[begun], timeline.first_token[begun], np.minimum(timeline.last_token[begun], now)
    return timings, Timeline(*moments, timeline.times[past], timeline.tokens[past]) if begun.any() else None
