"""Watches the whole engine during a pass: what it used, and whether it still makes progress."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median
from typing import TYPE_CHECKING

from autotune.engine.endpoint import Counters, Endpoint
from autotune.monitor.snapshot import Look
from autotune.replay.metrics import BUSY_SHARE, Metrics

if TYPE_CHECKING:  # Commands that only read a study are spared the openai client's import.
    from autotune.replay.client import Replay

DEFAULT_STALL_S = 120
# A scrape costs the server about 10 ms, which it takes from the streams.
_INTERVAL_S = 1.0
# As a share of the time that an answer takes.
_VERY_LATE = 0.25


@dataclass(frozen=True)
class EngineUse:
    """From the server's own metrics."""

    peak_kv_use: float
    peak_running: int
    peak_waiting: int
    preemptions: int
    cache_hit_rate: float | None
    prompt_tokens: int
    output_tokens: int
    request_kv_use: float | None = None
    """The share of the cache that a running request took, in the later half of the pass."""
    acceptance: tuple[float, ...] = ()
    """The share of drafts whose token was accepted, at each position."""
    drafted_share: float = 0
    """Of a request's steps, those that had drafts."""
    peak_deferred: int = 0
    """Requests that the scheduler passed over, as it does those whose adapter has no slot."""

    @property
    def is_full(self) -> bool:
        """Whether the KV cache held requests back. It is sampled, so a full one is rarely seen at exactly 100%."""
        return self.preemptions > 0 or (self.peak_kv_use >= 0.9 and self.peak_waiting > 0)


def client_holds_back(metrics: Metrics, engine: EngineUse | None) -> bool:
    """Late sends only blur the timings, unless they are very late and the engine has no queue to work from."""
    is_starved = metrics.send_lag_p99 > _VERY_LATE * (metrics.e2e.p50 or 0) and not (engine and engine.peak_waiting)
    return metrics.client_limited and (metrics.client_cpu > BUSY_SHARE or is_starved)


class EngineWatch:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._first = endpoint.counters()
        self._seen: list[Counters] = []
        self._state: object = None
        self._moved = time.monotonic()
        self._next = self._moved + _INTERVAL_S / 5

    def quiet_for(self, replay: "Replay") -> float:
        """Seconds in which requests were waiting and nothing moved. Call it often."""
        now = time.monotonic()
        if self._first and now >= self._next:
            self._next = now + _INTERVAL_S
            if counters := self._endpoint.counters():
                self._seen.append(counters)
        # The token counters stand still during a long prefill, and only the KV cache fills.
        engine = [(each.prompt_tokens, each.output_tokens, each.kv_use) for each in self._seen[-1:]]
        state = replay.reads, replay.done, engine
        if state != self._state or not replay.in_flight:
            self._state, self._moved = state, now
        return now - self._moved

    @property
    def looks(self) -> tuple[Look, ...]:
        return tuple(Look(each.running, each.waiting, each.kv_use, each.deferred) for each in self._seen)

    def use(self) -> EngineUse | None:
        first, last = self._first, self._endpoint.counters()
        if not first or not (seen := [*self._seen, last] if last else self._seen):
            return None
        return engine_use(first, seen)


def engine_use(first: Counters, seen: Sequence[Counters]) -> EngineUse:
    last = seen[-1]
    queries = last.cache_queries - first.cache_queries
    shares = [each.kv_use / each.running for each in seen[len(seen) // 2 :] if each.running]
    drafts = last.drafts - first.drafts
    accepted = [now - before for now, before in zip_longest(last.accepted, first.accepted, fillvalue=0)]
    steps = last.output_tokens - first.output_tokens - sum(accepted)
    return EngineUse(
        peak_kv_use=max(each.kv_use for each in seen),
        peak_running=int(max(each.running for each in seen)),
        peak_waiting=int(max(each.waiting for each in seen)),
        preemptions=int(last.preemptions - first.preemptions),
        cache_hit_rate=(last.cache_hits - first.cache_hits) / queries if queries else None,
        prompt_tokens=int(last.prompt_tokens - first.prompt_tokens),
        output_tokens=int(last.output_tokens - first.output_tokens),
        request_kv_use=median(shares) if shares else None,
        acceptance=tuple(each / drafts for each in accepted) if drafts else (),
        drafted_share=drafts / max(steps, drafts, 1),
        peak_deferred=int(max(each.deferred for each in seen)),
    )
