"""The study's work, from the job's own first rows and their real answers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

import numpy as np

from autotune.batch.meter import Meter
from autotune.batch.rows import Json, Row, answer_in, tokens_in
from autotune.core.spec import Spec
from autotune.core.work import Work
from autotune.engine.endpoint import Counters
from autotune.engine.kv_cache import CacheNeed
from autotune.engine.logs import Facts, restart_s
from autotune.engine.space import default_space
from autotune.replay.answers import quoted_share, text_in
from autotune.replay.calls import Sampling, Slot, is_structured
from autotune.replay.wave import Lengths
from autotune.runner.drafting import with_fair_lengths, without_unquoted_lookups
from autotune.runner.launch import Status
from autotune.runner.launcher import Context
from autotune.runner.lengths import continued
from autotune.runner.sizing import Sizing, cache_need
from autotune.workload import Request

_SAMPLE, _QUOTED, _LONGEST = 400, 32, 16
# A prompt that was not counted may be longer than it seems.
_ROOMY = 0.8


@dataclass
class _Seen:
    slot: Slot
    """With its estimated prompt, until it is answered."""
    estimate: int
    tokens: float = 0
    """Of its answer so far."""
    is_answered: bool = False


class FirstRows:
    """Short answers come back first, so those that are still running count too."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        self._quoted: list[float] = []

    def __bool__(self) -> bool:
        return any(each.is_answered for each in self._seen.values())

    def sent(self, row: Row) -> None:
        if row.request and (len(self._seen) < _SAMPLE or row.number in self._seen):
            self._seen[row.number] = _Seen(_slot_of(row.request), row.request.size)

    def grown(self, in_flight: Iterable[int], running: float, tokens: float) -> None:
        """The engine takes requests in their order."""
        for number in islice(in_flight, int(running)):
            if seen := self._seen.get(number):
                seen.tokens += tokens

    def answered(self, row: Row, body: Json) -> None:
        prompt, made = tokens_in(body)
        if not (made and (seen := self._seen.get(row.number))):
            self.failed(row)
            return
        seen.slot = replace(seen.slot, prompt_tokens=max(1, prompt))
        seen.tokens, seen.is_answered = made / seen.slot.answers, True
        if len(self._quoted) < _QUOTED and row.body.keys() & {"messages", "prompt"}:
            answer = answer_in(body)
            self._quoted.append(quoted_share(f"{answer.reasoning} {answer.text}", text_in(row.body)))

    def failed(self, row: Row) -> None:
        self._seen.pop(row.number, None)

    def work(self, spec: Spec, context: Context, status: Status, meter: Meter, length: int | None, load: int) -> Work:
        """`length` is the context that is served."""
        workload, facts, pace = context.workload, status.facts or Facts(), meter.pace()
        answered = [each for each in self._seen.values() if each.is_answered]
        ratio = sum(each.slot.prompt_tokens for each in answered) / max(1, sum(each.estimate for each in answered))
        slots = self._slots(ratio, spec.max_tokens, length)
        means = Lengths.of(slots)
        need = cache_need(context.shape, spec.baseline, length, status.limits)
        need = need or self._seen_need(meter.last.counters, facts.kv_tokens, means)
        sequences = facts.kv_tokens and facts.kv_tokens / need.of(means.running_prompt + means.running_age)
        sizing = Sizing(pace, means, restart_s(status.start_s, facts), None)
        loads = sorted({load, *sizing.rungs(min(len(workload), 2 * (sequences or len(workload))))})
        work = Work(
            slots=tuple(slots),
            held_out=(),
            longest=tuple(_longest(workload.longest(_LONGEST), ratio, length, slots)),
            loads=tuple(loads),
            ladder=True,
            window_s=sizing.window_s,
            space={},
            sampling=Sampling(spec.max_tokens, spec.temperature, length),
            pace=pace,
            kv_tokens=facts.kv_tokens,
            need=need,
            prefix_sharing=workload.prefix_sharing(slot.index for slot in slots),
            token_ratio=ratio,
            lengths=f"{means.answer:,.0f} tokens on average, from the job's first {len(slots):,} rows",
        )
        if spec.url:
            return work
        work = context.widened(spec, replace(work, space=default_space((1, loads[-1]), means.prompt, sequences)), facts)
        return with_fair_lengths(spec, without_unquoted_lookups(spec, work, fmean(self._quoted or [0])))

    def _seen_need(self, counters: Counters, kv_tokens: int | None, means: Lengths) -> CacheNeed:
        """For a model whose layers are not known: what a request takes beyond its tokens counts as its state."""
        ages = [each.tokens for each in self._seen.values() if each.tokens and not each.is_answered]
        if not (kv_tokens and counters.running and ages):
            return CacheNeed()
        return CacheNeed(state=max(0, counters.kv_use * kv_tokens / counters.running - means.prompt - fmean(ages)))

    def _slots(self, ratio: float, bound: int | None, length: int | None) -> list[Slot]:
        begun = [each for each in self._seen.values() if each.tokens >= 1]
        tokens, is_open = np.array([each.tokens for each in begun]), np.array([not each.is_answered for each in begun])
        tokens = np.where(is_open, continued(tokens, is_open), tokens) if is_open.any() else tokens
        slots = []
        for each, answer in zip(begun, tokens, strict=True):
            prompt = each.slot.prompt_tokens if each.is_answered else max(1, round(ratio * each.estimate))
            most = min(bound or answer, length - prompt if length else answer)
            if most >= 1:
                slots.append(replace(each.slot, prompt_tokens=prompt, output_tokens=max(1, round(min(answer, most)))))
        return slots


def _slot_of(request: Request) -> Slot:
    answers = max(1, request.params.get("n") or 1)
    return Slot(request.index, request.line, request.size, None, natural=is_structured(request.params), answers=answers)


def _longest(requests: list[Request], ratio: float, length: int | None, sample: list[Slot]) -> list[Slot]:
    answer = min(slot.output_tokens or 1 for slot in sample)
    with_text = (each for each in requests if each.input_tokens is None)
    unseen = (
        replace(_slot_of(each), prompt_tokens=round(ratio * each.size), output_tokens=answer) for each in with_text
    )
    fitting = (slot for slot in unseen if not length or slot.prompt_tokens + answer < _ROOMY * length)
    by_index = {slot.index: slot for slot in (*fitting, *sample)}
    return sorted(by_index.values(), key=lambda slot: -slot.prompt_tokens)[:_LONGEST]
