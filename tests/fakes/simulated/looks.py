"""A simulated pass is played to its end at once. This shows it as autotune would have seen it on the way."""

import math
from dataclasses import dataclass, replace

import numpy as np

from autotune.replay.client import Pass
from autotune.replay.metrics import summarise
from autotune.replay.throughput import Timeline
from autotune.replay.watch import EngineUse
from autotune.runner.passes import next_look, why_stop

LOOKS_A_PASS = 8


@dataclass(frozen=True)
class Whole:
    timings: list
    timeline: Timeline
    states: np.ndarray
    """`Played.states`."""
    scheduled: bool

    def ending(self, limit_s, stop, enough):
        """When the pass ends, and why if the stop rule ends it."""
        whole_s = max(each.due + each.e2e for each in self.timings)
        for look in range(1, LOOKS_A_PASS) if stop else ():
            now = whole_s * look / LOOKS_A_PASS
            if reason := why_stop(
                stop, [each for each in self.timings if each.due + each.e2e <= now], len(self.timings)
            ):
                return now, reason
        end, now = min(whole_s, limit_s or whole_s), next_look(0)
        while enough and now < end and not enough(self.until(now)):
            now = next_look(now)
        return min(now, end) if enough else end, None

    def until(self, now):
        timings, timeline = self.timings, self.timeline
        if now < timeline.times[-1] - 1e-9:
            timings, timeline = [self._so_far(each, now) for each in timings if each.due < now], self._timeline(now)
        in_flight = int(self._states(now)[:, 2].max())
        metrics = summarise(timings, steady=None, scheduled=self.scheduled, peak_in_flight=in_flight, cpu_s=0)
        return Pass(tuple(timings), metrics, timeline)

    def engine_use(self, now, hit_rate):
        _, running, in_flight, use, preemptions = self._states(now).T
        later = (self.timeline.times[: len(running)] >= now / 2) & (running > 0)
        share = float(np.median(use[later] / running[later])) if later.any() else None
        waiting = int(in_flight.max() - running.max())
        return EngineUse(float(use.max()), int(running.max()), waiting, int(preemptions[-1]), hit_rate, 0, 0, share)

    def _states(self, now):
        return self.states[: np.searchsorted(self.timeline.times, now) + 1]

    def _so_far(self, timing, now):
        first, last = timing.due + (timing.ttft or 0), timing.due + timing.e2e
        if last <= now:
            return timing
        if timing.ttft is None or first >= now:
            return replace(
                timing, ttft=None, e2e=now - timing.due, prompt_tokens=0, output_tokens=0, error=None, cut_off=True
            )
        begun, reached, ended = np.interp((first, now, last), self.timeline.times, self.states[:, 0])
        tokens = 1 + math.floor((timing.output_tokens - 1) * (reached - begun) / (ended - begun))
        return replace(timing, e2e=now - timing.due, output_tokens=tokens, cut_off=True)

    def _timeline(self, now):
        whole = self.timeline
        begun, past = whole.first_token < now, whole.times < now
        moments = whole.sent[begun], whole.first_token[begun], np.minimum(whole.last_token[begun], now)
        times, made = np.append(whole.times[past], now), np.interp(now, whole.times, whole.tokens)
        return Timeline(*moments, times, np.append(whole.tokens[past], made)) if begun.any() else None
