"""Uses the first engine that starts to fix the work of every trial."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from autotune.core.launch import Probe
from autotune.core.measurement import Attempt
from autotune.core.outcome import Result
from autotune.core.spec import Spec
from autotune.core.work import LONGER, Work
from autotune.engine.kv_cache import CacheNeed, KvCache
from autotune.engine.live import TOKENS, USUAL_LIMITS
from autotune.engine.logs import Facts, warm_start_s
from autotune.engine.rules import speculates
from autotune.engine.shape import ModelShape
from autotune.engine.space import Space, default_space
from autotune.replay.calls import (
    DEFAULT_MAX_TOKENS,
    Call,
    Fit,
    Sampling,
    Slot,
    cycle,
    fit_to_context,
    make_calls,
    too_long,
)
from autotune.replay.client import Pass
from autotune.replay.load import Load, schedule
from autotune.replay.wave import Lengths, Start, with_kin
from autotune.replay.window import SHORTEST, Window
from autotune.runner.calls import WARM_UP_TOKENS, ignores_salt, must_complete, must_replay, shortened
from autotune.runner.launch import Launch
from autotune.runner.lengths import FEWEST_ENDED, Patience, answer_lengths, has_ended
from autotune.runner.probes import WORTH_PROBING_S, probe, probed_need, refined
from autotune.runner.sizing import SAMPLE, SPEEDS, Sizing, pace_of, probed_sequences
from autotune.runner.windows import as_window
from autotune.runner.workers.local import Worker
from autotune.units import count
from autotune.workload import Request, Workload

_PILOT_REQUESTS = 64
_PILOT_S = 900
# A pilot that ends this soon is not cut short.
_PATIENCE_S = 30
_BEYOND_THE_BOUND = 8
_LONGEST_CHECKED = 100
_LONGEST_KEPT = 16


class Pilot:
    def __init__(
        self,
        worker: Worker,
        workload: Workload,
        spec: Spec,
        doing: Callable[[str], None],
        harmony: bool,
        shape: ModelShape | None,
    ) -> None:
        self.probes: tuple[Probe, ...] = ()
        self.result: Result | None = None
        """The figures of its own pass, where they can stand beside the windows to come."""
        self._harmony, self._shape = harmony, shape
        self._worker, self._workload, self._spec, self._doing = worker, workload, spec, doing
        limit = spec.baseline.number("max-model-len")
        context = worker.call(Launch.context) or (int(limit) if limit and limit > 0 else None)
        self._sampling = Sampling(spec.max_tokens, spec.temperature, context)
        self._requests: dict[int, Request] = {}
        self._counted: dict[int, Slot] = {}
        self._too_long: set[int] = set()
        self._shortened: set[int] = set()
        self._answers: dict[int, int] = {}
        self._bounded = self._cut_off = 0
        self._sampled: tuple[list[Call], Result, Pass] | None = None
        self._longest: list[Slot] = []

    def warm_up(self) -> bool:
        """Returns whether the engine ignores `cache_salt`."""
        self._doing("Counting the prompts' tokens")
        self._longest = self._find_longest()
        if not self._longest:
            raise too_long(self._sampling.context or 0)
        self._doing("Warming up")
        return self._worker.call(ignores_salt, self._calls([shortened(self._longest[0], WARM_UP_TOKENS)]))

    def run(self, attempt: Attempt, in_flight: int) -> Work:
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
        status = self._worker.status
        launch_s, kv_tokens = warm_start_s(status.start_s, status.facts), (status.facts or Facts()).kv_tokens
        is_fixed = spec.requests and spec.loads and not spec.pulls_levers
        if launch_s >= WORTH_PROBING_S and not is_fixed and not speculates(attempt.command):
            self._doing("Timing the engine's steps")
            sizes = probed_sequences(attempt, spec.load_kind), typical.prompt_tokens, self._sampling.context
            self.probes = self._worker.call(probe, pace, *sizes)
            pace = refined(pace, self.probes)
        if any(slot.output_tokens is None for slot in first):
            self._doing("Sampling the lengths of answers")
            self._sample_answers(first, in_flight)

        sizing, need = Sizing(pace, Lengths.of(self._settled(first)), launch_s, spec.budget_s), self._need(kv_tokens)
        context = sizing.lengths.running_prompt + sizing.lengths.running_age
        kv_sequences = kv_tokens and kv_tokens / (need.token * context + need.fixed(context))
        if kv_sequences and (spec.allow_lossy or spec.checkpoints):
            # Smaller weights, or a cache in 8 bits, make room for more.
            kv_sequences *= 2
        # Requests that share their prompts take less room than this, so the loads go well past it.
        most = max(1, min(usable, 2 * (kv_sequences or usable), (spec.requests or 2 * usable) / 2))
        loads = spec.loads or (SPEEDS if spec.load_kind == "speed" else sizing.doublings(most, spec.requests))
        if windows := not spec.requests and sizing.is_dear(spec.load_kind, loads[-1]):
            loads = spec.loads or (SPEEDS if spec.load_kind == "speed" else sizing.rungs(most))
            size = min(SAMPLE, available)
        else:
            # Of loads that are searched, a setting meets about one.
            met = spec.loads or (loads[:1] if spec.load_kind == "speed" else loads[-1:])
            size = spec.requests or sizing.requests(
                spec.load_kind, met, (workload.span_s or 0) / len(workload), available
            )

        self._doing("Choosing the requests")
        drawn = first if min(size, available) == min(wanted, available) else self._draw(min(size, available))
        slots = self._filled(self._settled(drawn or first), size)
        held_out = self._draw(size, {slot.index for slot in slots})
        held_out = self._filled(self._settled(held_out), size) if 4 * len(held_out) >= len(set(slots)) else []
        if spec.objective.latency.measure == "tpot" and all(slot.output_tokens == 1 for slot in slots):
            raise spec.objective.latency.unmeasurable()
        if windows:
            slots, held_out = (with_kin(each, workload.kin(slot.index for slot in each)) for each in (slots, held_out))
        if windows and spec.load_kind == "concurrency" and in_flight in loads:
            self.result = self._as_trial(slots, in_flight, sizing.window_s)
        return Work(
            slots=tuple(slots),
            held_out=tuple(held_out),
            longest=tuple(self._settled(self._longest)),
            long_replay=tuple(self._long_replay(slots) if spec.load_kind == "speed" and not windows else ()),
            loads=tuple(loads),
            ladder=not spec.loads,
            window_s=sizing.window_s if windows else None,
            space=spec.space or self._space(sizing, slots, loads, kv_sequences),
            sampling=self._sampling,
            pace=pace,
            kv_tokens=kv_tokens,
            need=need,
            prefix_sharing=workload.prefix_sharing({slot.index for slot in slots}),
            token_ratio=sum(slot.prompt_tokens for slot in slots)
            / max(1, sum(self._requests[slot.index].size for slot in slots)),
            lengths=self._lengths(slots),
            warnings=tuple(self._warnings(slots, held_out, 0 if windows else loads[-1])),
        )

    def _need(self, kv_tokens: int | None) -> CacheNeed:
        if not self._shape or self._shape.unknown or not (context := self._sampling.context):
            return probed_need(self.probes, kv_tokens)
        command, limits = self._spec.baseline, self._worker.status.limits or USUAL_LIMITS
        return KvCache(self._shape, command).need(context, int(command.number(TOKENS) or limits[TOKENS]))

    def _as_trial(self, sample: Sequence[Slot], in_flight: int, window_s: float) -> Result | None:
        """The pilot's pass as a window with a fresh first wave, if it kept its load up for as long as one."""
        if not self._sampled:
            return None
        calls, result, done = self._sampled
        sent = self._settled([call.slot for call in calls])
        window = Window(start=Start(sent[:in_flight], sent[in_flight:]), sample=sample, longest_s=window_s)
        if len(done.timings) <= in_flight or not done.timeline:
            return None
        result = as_window(result, done, window)
        return result if result.window and result.window.seconds >= SHORTEST * window_s else None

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
        limit_s, patience = min(_PILOT_S, budget_s / 8) if budget_s else _PILOT_S, Patience(_PATIENCE_S, in_flight)
        result, done = self._worker.call(must_replay, calls, in_flight, limit_s, patience.is_enough)
        sent = list(zip(calls, done.timings, strict=False))
        capped = sum(
            each.ok and each.output_tokens >= DEFAULT_MAX_TOKENS == call.body["max_tokens"] for call, each in sent
        )
        ended = sum(has_ended(*each) for each in sent)
        if not self._spec.max_tokens and 4 * capped > ended >= FEWEST_ENDED:
            # That bound was only the pilot's, and the answers that ended show how the others would go on.
            self._sampling = replace(self._sampling, max_tokens=_BEYOND_THE_BOUND * DEFAULT_MAX_TOKENS)
        bounds = [self._sampling.bound(self._requests[call.slot.index], call.slot) for call in calls]
        self._sampled, self._answers = (calls, result, done), answer_lengths(calls, done.timings, bounds)
        for (call, timing), bound in zip(sent, bounds, strict=False):
            if call.slot.index in self._answers:
                self._cut_off += not has_ended(call, timing) and timing.output_tokens < bound
                self._bounded += self._answers[call.slot.index] >= bound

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

    def _space(
        self, sizing: Sizing, slots: Sequence[Slot], loads: Sequence[float], kv_sequences: float | None
    ) -> Space:
        in_flight = float(loads[0]), float(loads[-1])
        # Speeds that are searched have no top to go by, so the limits leave room for four times the traffic.
        top = loads[-1] if self._spec.loads else 4
        if dues := schedule([slot.arrival for slot in slots], Load(self._spec.load_kind, top)):
            # By Little's law, and with room for bursts and for answers that slow down under load.
            rate = len(slots) / max(dues[-1], 1e-3)
            typical = max(1, min(rate * sizing.request_s(1), len(slots)))
            in_flight = typical * loads[0] / top, min(max(4 * typical, 8), len(slots))
        return default_space(in_flight, fmean(slot.prompt_tokens for slot in slots), kv_sequences)

    def _lengths(self, slots: Sequence[Slot]) -> str:
        mean = f"{fmean(slot.output_tokens or 0 for slot in slots):,.0f} tokens on average"
        if self._spec.output_tokens:
            return f"{mean}, from --output-tokens"
        if not self._answers:
            return f"{mean}, from the workload"
        share, pilot = self._bounded / len(self._answers), count(len(self._answers), "request")
        estimated = f"; {self._cut_off} were not waited for, and their lengths are estimates" if self._cut_off else ""
        return f"{mean}, from a pilot of {pilot}, of which {share:.0%} hit the bound{estimated}"

    def _warnings(self, slots: Sequence[Slot], held_out: Sequence[Slot], in_flight: float) -> list[str]:
        """`in_flight` is the highest load of a pass."""
        spec = self._spec
        lines = sorted(int(self._workload.lines[index]) for index in self._too_long)
        warnings = Fit([], lines, sorted(self._shortened)).warnings(self._sampling.context)
        if self._bounded > len(self._answers) / 4:
            warnings.append(
                f"{self._bounded} of {len(self._answers)} answers hit the pilot's bound. If yours run longer, "
                "raise --max-tokens."
            )
        if self._cut_off and len(self._answers) - self._cut_off < FEWEST_ENDED:
            warnings.append(
                "Hardly an answer ended in the pilot's time, so their lengths are a guess. Give them with "
                "--output-tokens, or use a recording."
            )
        if spec.load_kind == "concurrency" and len(slots) < 2 * in_flight:
            warnings.append(
                f"{count(len(slots), 'request')} cannot keep {in_flight} in flight for long, so that load's "
                f"figures say little about a long job. Use --requests {2 * in_flight} or more."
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
