"""Uses the first engine that starts to fix the work of every trial."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from autotune.core.spec import Spec
from autotune.core.work import LONGER, Work
from autotune.engine.logs import warm_start_s
from autotune.engine.space import Space, default_space
from autotune.replay.calls import Call, Fit, Sampling, Slot, cycle, fit_to_context, make_calls, too_long
from autotune.replay.load import Load, schedule
from autotune.runner.calls import WARM_UP_TOKENS, ignores_salt, must_complete, shortened
from autotune.runner.launch import Launch
from autotune.runner.sizing import Sizing, pace_of
from autotune.runner.workers.local import Worker
from autotune.units import count
from autotune.workload import Request, Workload

_PILOT_REQUESTS = 64
_PILOT_S = 1800
_LONGEST_CHECKED = 100
_LONGEST_KEPT = 16
_DEFAULT_SPEEDS = (1, 2, 4)


class Pilot:
    def __init__(
        self, worker: Worker, workload: Workload, spec: Spec, doing: Callable[[str], None], harmony: bool
    ) -> None:
        self._harmony = harmony
        self._worker, self._workload, self._spec, self._doing = worker, workload, spec, doing
        limit = spec.baseline.number("max-model-len")
        context = worker.call(Launch.context) or (int(limit) if limit and limit > 0 else None)
        self._sampling = Sampling(spec.max_tokens, spec.temperature, context)
        self._requests: dict[int, Request] = {}
        self._counted: dict[int, Slot] = {}
        self._too_long: set[int] = set()
        self._shortened: set[int] = set()
        self._answers: dict[int, int] = {}
        self._bounded = 0
        self._longest: list[Slot] = []

    def warm_up(self) -> bool:
        """Returns whether the engine ignores `cache_salt`."""
        self._doing("Counting the prompts' tokens")
        self._longest = self._find_longest()
        if not self._longest:
            raise too_long(self._sampling.context or 0)
        self._doing("Warming up")
        return self._worker.call(ignores_salt, self._calls([shortened(self._longest[0], WARM_UP_TOKENS)]))

    def run(self, in_flight: int) -> Work:
        """`in_flight` is the concurrency at which answers of unknown length are sampled."""
        spec, workload = self._spec, self._workload
        # Half of a small workload is kept aside, so that the confirmation has requests of its own.
        usable = len(workload) - len(self._too_long)
        available = usable if spec.rounds == 0 else -(-usable // 2)
        wanted = spec.requests or _PILOT_REQUESTS
        if spec.load_kind == "speed" and spec.requests:
            available = usable
        if not (first := self._draw(min(wanted, available))):
            raise too_long(self._sampling.context or 0)

        typical = sorted(first, key=lambda slot: slot.prompt_tokens)[len(first) // 2]
        lone = self._worker.call(must_complete, self._calls([shortened(typical, WARM_UP_TOKENS)]), 1)
        pace = pace_of(lone.timings[0])
        if any(slot.output_tokens is None for slot in first):
            self._doing("Sampling the lengths of answers")
            self._sample_answers(first, in_flight)
        first = self._settled(first)

        status = self._worker.status
        kv_tokens = status.facts.kv_tokens if status.facts else None
        kv_sequences = kv_tokens and kv_tokens / fmean(slot.prompt_tokens + (slot.output_tokens or 0) for slot in first)
        sizing = Sizing(pace, first, warm_start_s(status.start_s, status.facts), spec.budget_s)
        most = min(usable, 2 * (kv_sequences or usable), (spec.requests or 2 * usable) / 2)
        loads = spec.loads or (
            _DEFAULT_SPEEDS if spec.load_kind == "speed" else sizing.concurrencies(max(most, 1), spec.requests)
        )
        gap_s = (workload.span_s or 0) / len(workload)
        size = spec.requests or sizing.requests(spec.load_kind, loads, gap_s, available)

        self._doing("Choosing the requests")
        drawn = first if min(size, available) == min(wanted, available) else self._draw(min(size, available))
        slots = self._filled(self._settled(drawn or first), size)
        held_out = self._draw(size, {slot.index for slot in slots})
        held_out = self._filled(self._settled(held_out), size) if 4 * len(held_out) >= len(set(slots)) else []
        if spec.objective.latency.measure == "tpot" and all(slot.output_tokens == 1 for slot in slots):
            raise spec.objective.latency.unmeasurable()
        return Work(
            slots=tuple(slots),
            held_out=tuple(held_out),
            longest=tuple(self._settled(self._longest)),
            long_replay=tuple(self._long_replay(slots) if spec.load_kind == "speed" else ()),
            loads=tuple(loads),
            space=spec.space or self._space(replace(sizing, typical=slots), loads, kv_sequences),
            sampling=self._sampling,
            pace=pace,
            kv_tokens=kv_tokens,
            token_ratio=sum(slot.prompt_tokens for slot in slots)
            / max(1, sum(self._requests[slot.index].size for slot in slots)),
            lengths=self._lengths(slots),
            warnings=tuple(self._warnings(slots, held_out, loads)),
        )

    def _find_longest(self) -> list[Slot]:
        """The longest prompts that fit. On the way, finds those that do not."""
        workload, context = self._workload, self._sampling.context
        order = np.argsort(-workload.sizes, kind="stable")
        if context and workload.synthetic:
            self._too_long = set(map(int, np.flatnonzero(workload.sizes >= context)))
            order = order[len(self._too_long) :]
        batch = _LONGEST_KEPT if workload.synthetic else _LONGEST_CHECKED
        slots = self._fitting(workload.fetch(map(int, order[:batch])))
        if not slots and context and len(order) > batch:
            # Counting every prompt could take hours, so the rest go by how these ones' estimates fared.
            ratio = median(slot.prompt_tokens / max(workload.sizes[at], 1) for at, slot in self._counted.items())
            self._too_long |= set(map(int, np.flatnonzero(workload.sizes * ratio >= context)))
            slots = self._fitting(workload.fetch([int(at) for at in order if at not in self._too_long][:batch]))
        return sorted(slots, key=lambda slot: -slot.prompt_tokens)[:_LONGEST_KEPT]

    def _long_replay(self, slots: Sequence[Slot]) -> list[Slot]:
        """Requests that the search does not see, unless so few are left that the whole workload says more."""
        size, seen = LONGER * len(slots), {slot.index for slot in slots}
        return self._settled(self._draw(size, seen if len(self._workload) - len(seen) >= size else ()))

    def _draw(self, size: int, seen: Collection[int] = ()) -> list[Slot]:
        exclude = {*seen, *self._too_long}
        slots = self._fitting(self._workload.sample(size, self._spec.seed, exclude=exclude))
        if self._spec.load_kind != "speed" and self._workload.timed:
            return [replace(slot, arrival=None) for slot in slots]
        return slots

    def _fitting(self, requests: Sequence[Request]) -> list[Slot]:
        self._requests |= {request.index: request for request in requests}
        new = [request for request in requests if request.index not in self._counted]
        counted = self._worker.call(Launch.count, new, self._spec.output_tokens, self._harmony)
        self._counted |= {slot.index: slot for slot in counted}
        slots = [replace(self._counted[request.index], arrival=request.arrival) for request in requests]
        fit = fit_to_context(slots, self._sampling.context)
        self._too_long |= {slot.index for slot in slots} - {slot.index for slot in fit.slots}
        self._shortened |= set(fit.shortened)
        return fit.slots

    def _sample_answers(self, slots: Sequence[Slot], in_flight: int) -> None:
        unknown = [slot for slot in slots if slot.output_tokens is None][:_PILOT_REQUESTS]
        calls, budget_s = self._calls(unknown), self._spec.budget_s
        outcome = self._worker.call(must_complete, calls, in_flight, budget_s / 5 if budget_s else _PILOT_S)
        for call, timing in zip(calls, outcome.timings, strict=False):
            if not timing.error and (timing.output_tokens or not self._answers):
                self._answers[call.slot.index] = max(timing.output_tokens, 1)
                self._bounded += timing.cut_off or timing.output_tokens >= call.body["max_tokens"]

    def _settled(self, slots: Sequence[Slot]) -> list[Slot]:
        """Gives each an output length. Those that the pilot did not send borrow the lengths that it saw."""
        seen = list(self._answers.values()) or [int(size) for size in self._workload.output_tokens[:10_000] if size > 0]
        settled = []
        for position, slot in enumerate(slots):
            if slot.output_tokens is None:
                bound = self._sampling.bound(self._requests[slot.index], slot)
                length = self._answers.get(slot.index) or (seen[position % len(seen)] if seen else bound)
                slot = replace(slot, output_tokens=min(length, bound))
            settled.append(slot)
        return settled

    def _filled(self, slots: Sequence[Slot], size: int) -> list[Slot]:
        return list(slots) if self._spec.load_kind == "speed" else cycle(slots, size)

    def _space(self, sizing: Sizing, loads: Sequence[float], kv_sequences: float | None) -> Space:
        slots, in_flight = sizing.typical, (float(loads[0]), float(loads[-1]))
        if dues := schedule([slot.arrival for slot in slots], Load(self._spec.load_kind, loads[-1])):
            # By Little's law, and with room for bursts and for answers that slow down under load.
            rate = len(slots) / max(dues[-1], 1e-3)
            typical = max(1, min(rate * sizing.request_s(1), len(slots)))
            in_flight = typical, min(max(4 * typical, 8), len(slots))
        return default_space(in_flight, fmean(slot.prompt_tokens for slot in slots), kv_sequences)

    def _lengths(self, slots: Sequence[Slot]) -> str:
        mean = f"{fmean(slot.output_tokens or 0 for slot in slots):,.0f} tokens on average"
        if self._spec.output_tokens:
            return f"{mean}, from --output-tokens"
        if not self._answers:
            return f"{mean}, from the workload"
        share = self._bounded / len(self._answers)
        return f"{mean}, from a pilot of {count(len(self._answers), 'request')}, of which {share:.0%} hit the bound"

    def _warnings(self, slots: Sequence[Slot], held_out: Sequence[Slot], loads: Sequence[float]) -> list[str]:
        spec = self._spec
        lines = sorted(int(self._workload.lines[index]) for index in self._too_long)
        warnings = Fit([], lines, sorted(self._shortened)).warnings(self._sampling.context)
        if self._bounded > len(self._answers) / 4:
            warnings.append(
                f"{self._bounded} of {len(self._answers)} answers hit the pilot's bound. If yours run longer, "
                "raise --max-tokens."
            )
        if spec.load_kind == "concurrency" and len(slots) < 2 * loads[-1]:
            warnings.append(
                f"{count(len(slots), 'request')} cannot keep {loads[-1]} in flight for long, so that load's "
                f"figures say little about a long job. Use --requests {2 * loads[-1]} or more."
            )
        if natural := sum(slot.natural for slot in slots):
            warnings.append(
                f"{natural} of {len(slots)} answers end by themselves, since vLLM cannot force the length of "
                "structured output, tool calls or gpt-oss. A setting fails if their lengths differ from the baseline's."
            )
        if spec.allow_lossy and self._workload.synthetic:
            warnings.append("The workload has no text, so the quality gate sees only filler. That says little.")
        if spec.rounds and not held_out:
            warnings.append("The workload has no requests to spare, so the confirmation reuses the search's.")
        return warnings

    def _calls(self, slots: Sequence[Slot]) -> list[Call]:
        return make_calls(self._requests.values(), slots, self._sampling)
