"""Continuous batching with chunked prefill, preemption and a prefix cache. Only time is spent."""

import asyncio
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

from fake_vllm import settings
from fake_vllm.config import Config

TIMER_SLACK_S = 0.002  # A sleep overshoots by about 1 ms, which the next step makes up.


@dataclass(eq=False)
class Sequence:
    prompt: list[int]
    salt: str | None
    length: int
    finish_reason: str
    on_token: Callable[[], None] | None = None
    generated: int = 0
    computed: int = 0
    cached: int = 0

    @property
    def pending(self) -> int:
        return len(self.prompt) + self.generated - self.computed


class Scheduler:
    def __init__(self, config: Config, flags: dict) -> None:
        self.capacity = settings.kv_capacity(flags, config)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}
        self.counters: Counter[str] = Counter()
        self._config = config
        self._flags = flags
        # The limits and three methods have vLLM's names, so that a subclass for vLLM works here too.
        self._seqs_name = "max_num_running_reqs" if config.version.startswith("0.17") else "max_num_active_reqs"
        self.max_num_running_reqs = flags["max-num-seqs"]
        setattr(self, self._seqs_name, flags["max-num-active-seqs"] or flags["max-num-seqs"])
        self.max_num_scheduled_tokens = flags["max-num-scheduled-tokens"] or flags["max-num-batched-tokens"]
        self.scheduler_config = SimpleNamespace(long_prefill_token_threshold=flags["long-prefill-token-threshold"] or 0)
        self._kv_used = 0
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._work = asyncio.Event()
        self._paused_at = self._paused_until = 0.0
        self._prefilling = False

    @property
    def in_flight(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def kv_usage(self) -> float:
        usage, now = self._kv_used / self.capacity, time.monotonic()
        if self._prefilling and now < self._paused_until:
            usage += (1 - usage) / 2 * (now - self._paused_at) / (self._paused_until - self._paused_at)
        return usage

    def get_num_unfinished_requests(self) -> int:
        return self.in_flight

    def add_request(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._work.set()

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            del self.running[sequence]
            self._kv_used -= sequence.computed
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def pause(self, seconds: float, *, prefilling: bool = False) -> None:
        self._paused_at = time.monotonic()
        self._paused_until = self._paused_at + seconds
        self._prefilling = prefilling

    async def run(self) -> None:
        step_end = 0.0
        while True:
            if not self.in_flight:
                self._work.clear()
                await self._work.wait()
                step_end = time.monotonic()
            batch = self.schedule().num_scheduled_tokens
            cost = self._config.step_s + sum(batch.values()) * self._config.token_s
            step_end = max(step_end, time.monotonic() - TIMER_SLACK_S) + cost
            await asyncio.sleep(step_end - time.monotonic())
            while time.monotonic() < self._paused_until:
                await asyncio.sleep(0.01)
            for sequence in batch:
                if sequence in self.running and not sequence.pending:
                    self._emit(sequence)

    def schedule(self) -> SimpleNamespace:
        """Serves running sequences first, then admits waiting ones while the limits allow."""
        batch, budget, preempted = {}, self.max_num_scheduled_tokens, False
        chunk = self.scheduler_config.long_prefill_token_threshold or budget
        for sequence in list(self.running):
            tokens = min(sequence.pending, budget, chunk)
            while sequence in self.running and self._kv_used + tokens > self.capacity:
                self._preempt(next(reversed(self.running)))
                preempted = True
            if tokens and sequence in self.running:
                batch[sequence] = self._compute(sequence, tokens)
                budget -= tokens
        while self.waiting and budget and len(self.running) < self._seat_count() and not preempted:
            sequence = self.waiting[0]
            if self._kv_used + sequence.pending > self.capacity:
                break
            if sequence.pending > budget and not self._flags["enable-chunked-prefill"]:
                break
            self.running[self.waiting.popleft()] = None
            self._compute(sequence, self._look_up(sequence))
            batch[sequence] = self._compute(sequence, min(sequence.pending, budget, chunk))
            budget -= batch[sequence]
        return SimpleNamespace(num_scheduled_tokens=batch)

    def _seat_count(self) -> int:
        return getattr(self, self._seqs_name)

    def _compute(self, sequence: Sequence, tokens: int) -> int:
        sequence.computed += tokens
        self._kv_used += tokens
        return tokens

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.computed = 0
        self.waiting.appendleft(sequence)
        self.counters["num_preemptions"] += 1

    def _emit(self, sequence: Sequence) -> None:
        if not sequence.generated:
            self.counters["prompt_tokens"] += len(sequence.prompt)
            self.counters["prompt_tokens_cached"] += sequence.cached
            self._remember(sequence)
        sequence.generated += 1
        self.counters["generation_tokens"] += 1
        if sequence.generated == sequence.length:
            self.remove(sequence)
            self.counters[sequence.finish_reason] += 1
        sequence.on_token()

    def _look_up(self, sequence: Sequence) -> int:
        """The number of prompt tokens that the prefix cache holds."""
        if sequence.generated or not self._flags["enable-prefix-caching"]:
            return 0
        sequence.cached = 0
        for block in self._block_hashes(sequence):
            if block not in self._blocks:
                break
            sequence.cached += self._flags["block-size"]
        self.counters["prefix_cache_queries"] += len(sequence.prompt)
        self.counters["prefix_cache_hits"] += sequence.cached
        return sequence.cached

    def _remember(self, sequence: Sequence) -> None:
        for block in self._block_hashes(sequence):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self.capacity // self._flags["block-size"]:
            self._blocks.popitem(last=False)

    def _block_hashes(self, sequence: Sequence) -> list[int]:
        """Each full block before the last token, which is always computed, hashed with all before it."""
        size, chain = self._flags["block-size"], [hash(sequence.salt)]
        for end in range(size, len(sequence.prompt), size):
            chain.append(hash((chain[-1], *sequence.prompt[end - size : end])))
        return chain[1:]
