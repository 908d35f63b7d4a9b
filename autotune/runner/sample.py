"""Draws requests from the workload, and learns their lengths from the first engine."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from autotune.core.hints import KnownAnswers
from autotune.core.outcome import Result
from autotune.core.spec import Spec
from autotune.core.work import LONGER
from autotune.replay.calls import (
    DEFAULT_MAX_TOKENS,
    Call,
    Fit,
    Sampling,
    Slot,
    cycle,
    fit_to_context,
    make_calls,
)
from autotune.replay.client import Pass
from autotune.runner.calls import must_replay
from autotune.runner.launch import Launch
from autotune.runner.lengths import FEWEST_ENDED, Patience, answer_lengths, has_ended
from autotune.runner.workers.local import Worker
from autotune.units import count
from autotune.workload import Request, Workload

PILOT_REQUESTS = 64
_PILOT_S = 900
# A pilot that ends this soon is not cut short.
_PATIENCE_S = 30
_BEYOND_THE_BOUND = 8
_LONGEST_CHECKED = 100
_LONGEST_KEPT = 16


class Sample:
    def __init__(self, worker: Worker, workload: Workload, spec: Spec, harmony: bool) -> None:
        self._worker, self._workload, self._spec, self._harmony = worker, workload, spec, harmony
        limit = spec.baseline.number("max-model-len")
        context = worker.call(Launch.context) or (int(limit) if limit and limit > 0 else None)
        self.sampling = Sampling(spec.max_tokens, spec.temperature, context)
        self.sampled: tuple[list[Call], Result, Pass] | None = None
        """The pass that showed the lengths of answers."""
        self._requests: dict[int, Request] = {}
        self._counted: dict[int, Slot] = {}
        self._too_long: set[int] = set()
        self._shortened: set[int] = set()
        self._answers: dict[int, int] = {}
        self._bounded = self._cut_off = 0
        self._known_from = ""

    @property
    def usable(self) -> int:
        """The sessions, or the requests that are not known to be too long."""
        return self._workload.session_count - len(self._unusable)

    @property
    def _unusable(self) -> set[int]:
        """A session is still good up to its first turn that is too long."""
        return set() if self._workload.has_sessions else self._too_long

    def sessions_for(self, requests: int) -> int:
        return math.ceil(requests * self._workload.session_count / len(self._workload))

    def find_longest(self) -> list[Slot]:
        """The longest prompts that fit. On the way, finds those that do not."""
        workload, context = self._workload, self.sampling.context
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

    def long_replay(self, slots: Sequence[Slot]) -> list[Slot]:
        """Requests that the search does not see, unless so few are left that the whole workload says more."""
        size, seen = LONGER * len(slots), {slot.index for slot in slots}
        return self.settled(self.draw(self.sessions_for(size), seen if len(self._workload) - len(seen) >= size else ()))

    def draw(self, size: int, seen: Collection[int] = ()) -> list[Slot]:
        exclude = {*seen, *self._unusable}
        slots = self._fitting(self._workload.sample(size, self._spec.seed, exclude=exclude))
        if self._spec.load_kind != "speed" and self._workload.timed:
            return [replace(slot, arrival=None) for slot in slots]
        return slots

    def take_answers(self, known: KnownAnswers) -> None:
        self.sampling = replace(self.sampling, max_tokens=known.max_tokens)
        self._answers, self._known_from = dict(known.lengths), known.study

    @property
    def is_guessed(self) -> bool:
        return bool(self._cut_off) and len(self._answers) - self._cut_off < FEWEST_ENDED

    def sample_answers(self, slots: Sequence[Slot], in_flight: int) -> None:
        unknown = [slot for slot in slots if slot.output_tokens is None][:PILOT_REQUESTS]
        calls, budget_s = self.calls(unknown), self._spec.budget_s
        limit_s, patience = min(_PILOT_S, budget_s / 8) if budget_s else _PILOT_S, Patience(_PATIENCE_S, in_flight)
        result, done = self._worker.call(must_replay, calls, in_flight, limit_s, patience.is_enough)
        sent = list(zip(calls, done.timings, strict=False))
        capped = sum(
            each.ok and each.output_tokens >= DEFAULT_MAX_TOKENS == call.body["max_tokens"] for call, each in sent
        )
        ended = sum(has_ended(*each) for each in sent)
        if not self._spec.max_tokens and 4 * capped > ended >= FEWEST_ENDED:
            # That bound was only the pilot's, and the answers that ended show how the others would go on.
            self.sampling = replace(self.sampling, max_tokens=_BEYOND_THE_BOUND * DEFAULT_MAX_TOKENS)
        bounds = [self.sampling.bound(self._requests[call.slot.index], call.slot) for call in calls]
        self.sampled, self._answers = (calls, result, done), answer_lengths(calls, done.timings, bounds)
        for (call, timing), bound in zip(sent, bounds, strict=False):
            if call.slot.index in self._answers:
                self._cut_off += not has_ended(call, timing) and timing.output_tokens < bound
                self._bounded += self._answers[call.slot.index] >= bound

    def settled(self, slots: Sequence[Slot]) -> list[Slot]:
        """Gives each an output length. Those that the pilot did not send borrow the lengths that it saw."""
        seen = list(self._answers.values()) or [int(size) for size in self._workload.output_tokens[:10_000] if size > 0]
        settled = []
        for position, slot in enumerate(slots):
            if slot.output_tokens is None:
                bound = self.sampling.bound(self._requests[slot.index], slot)
                length = self._answers.get(slot.index) or (seen[position % len(seen)] if seen else bound)
                slot = replace(slot, output_tokens=min(length, bound))
            settled.append(slot)
        return settled

    def filled(self, slots: Sequence[Slot], size: int) -> list[Slot]:
        return list(slots) if self._spec.load_kind == "speed" or self._workload.has_sessions else cycle(slots, size)

    def calls(self, slots: Sequence[Slot]) -> list[Call]:
        return make_calls(self._requests.values(), slots, self.sampling)

    def lengths(self, slots: Sequence[Slot]) -> str:
        mean = f"{fmean(slot.output_tokens or 0 for slot in slots):,.0f} tokens on average"
        if self._spec.output_tokens:
            return f"{mean}, from --output-tokens"
        if not self._answers:
            return f"{mean}, from the workload"
        if self._known_from:
            return f"{mean}, as in the study {self._known_from}"
        share, pilot = self._bounded / len(self._answers), count(len(self._answers), "request")
        estimated = f"; {self._cut_off} were not waited for, and their lengths are estimates" if self._cut_off else ""
        return f"{mean}, from a pilot of {pilot}, of which {share:.0%} hit the bound{estimated}"

    def token_ratio(self, slots: Sequence[Slot]) -> float:
        estimated = sum(self._requests[slot.index].size for slot in slots)
        return sum(slot.prompt_tokens for slot in slots) / max(1, estimated)

    def warnings(self) -> list[str]:
        lines = sorted(int(self._workload.lines[index]) for index in self._too_long)
        warnings = Fit([], lines, sorted(self._shortened)).warnings(self.sampling.context)
        if self._bounded > len(self._answers) / 4:
            warnings.append(
                f"{self._bounded} of {len(self._answers)} answers hit the pilot's bound. If yours run longer, "
                "raise --max-tokens."
            )
        if self.is_guessed:
            warnings.append(
                "Hardly an answer ended in the pilot's time, so their lengths are a guess. Give them with "
                "--output-tokens, or use a recording."
            )
        return warnings

    def _fitting(self, requests: Sequence[Request]) -> list[Slot]:
        self._requests |= {request.index: request for request in requests}
        new = [request for request in requests if request.index not in self._counted]
        counted = self._worker.call(Launch.count, new, self._spec.output_tokens, self._harmony)
        self._counted |= {slot.index: slot for slot in counted}
        slots = [replace(self._counted[request.index], arrival=request.arrival) for request in requests]
        fit = fit_to_context(slots, self.sampling.context)
        self._too_long |= {slot.index for slot in slots} - {slot.index for slot in fit.slots}
        self._shortened |= set(fit.shortened)
        return fit.slots
