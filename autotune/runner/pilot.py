"""Uses the first engine that starts to fix the work of every trial."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from autotune.core.launch import Probe
from autotune.core.measurement import Attempt
from autotune.core.outcome import Result
from autotune.core.spec import Spec
from autotune.core.work import Pace, Work
from autotune.engine.kv_cache import CacheNeed
from autotune.engine.logs import Facts, restart_s
from autotune.engine.rules import speculates
from autotune.engine.shape import ModelShape
from autotune.engine.space import Space, default_space
from autotune.replay.calls import Slot, too_long, whole_answers
from autotune.replay.load import Load, schedule
from autotune.replay.wave import Lengths, Start, with_kin
from autotune.replay.window import SHORTEST, Window
from autotune.runner.calls import WARM_UP_TOKENS, ignores_salt, must_complete, one_of_each_kind, served_by, shortened
from autotune.runner.probes import WORTH_PROBING_S, is_same_pace, probe, probed_need, refined
from autotune.runner.sample import PILOT_REQUESTS, Sample
from autotune.runner.sizing import SAMPLE, SPEEDS, Sizing, cache_need, pace_of, probed_sequences
from autotune.runner.windows import as_window
from autotune.runner.workers.local import Worker
from autotune.units import count
from autotune.workload import Workload

_ANY_BATCH = 4, 256
_MOST_KINDS = 16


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
        self._worker, self._workload, self._spec, self._doing, self._shape = worker, workload, spec, doing, shape
        self._sample = Sample(worker, workload, spec, harmony)
        self._longest: list[Slot] = []
        self._borrowed: tuple[Probe, ...] = ()
        self._mapping: list[str] = []
        self._has_priorities = False

    def warm_up(self) -> bool:
        """Returns whether the engine ignores `cache_salt`."""
        if models := self._workload.models:
            served = self._worker.call(served_by, models)
            self._mapping = served.notices(served.mapped(models))
        self._doing("Counting the prompts' tokens")
        self._longest = self._sample.find_longest()
        if not self._longest:
            raise too_long(self._sample.sampling.context or 0)
        self._doing("Warming up")
        return self._worker.call(ignores_salt, self._sample.calls([shortened(self._longest[0], WARM_UP_TOKENS)]))

    def run(self, attempt: Attempt, in_flight: int) -> Work:
        """`in_flight` is the concurrency at which answers of unknown length are sampled."""
        spec, sample, status = self._spec, self._sample, self._worker.status
        launch_s, kv_tokens = restart_s(status.start_s, status.facts), (status.facts or Facts()).kv_tokens
        # Half of a small workload is kept aside, so that the confirmation has requests of its own.
        usable, is_whole = sample.usable, spec.rounds == 0 or (spec.traffic.is_recorded and spec.requests)
        available = usable if is_whole else -(-usable // 2)
        first_size = min(sample.sessions_for(spec.requests or PILOT_REQUESTS), available)
        if not (first := sample.draw(first_size)):
            raise too_long(sample.sampling.context or 0)
        self._try_each_kind(first)
        pace = self._pace(attempt, first, launch_s)
        if spec.warm_start.answers:
            sample.take_answers(spec.warm_start.answers)
        elif any(slot.output_tokens is None for slot in first):
            self._doing("Sampling the lengths of answers")
            sample.sample_answers(first, in_flight)

        sizing = Sizing(pace, Lengths.of(sample.settled(first)), launch_s, spec.budget_s)
        need = cache_need(self._shape, spec.baseline, sample.sampling.context, self._worker.status.limits)
        need = need or probed_need(self.probes or self._borrowed, kv_tokens)
        sample.find_rush(sizing)
        kv_sequences = self._kv_sequences(sizing.lengths, need, kv_tokens)
        # Requests that share their prompts take less room than this, so the loads go well past it.
        at_hand = len(self._workload) if self._workload.has_sessions else usable
        most = max(1, min(at_hand, 2 * (kv_sequences or at_hand), (spec.requests or 2 * at_hand) / 2))

        self._doing("Choosing the requests")
        for allows_windows in (True, False):
            loads, size, windows = self._trials(sizing, most, available, allows_windows)
            is_drawn = min(size, available) == first_size and not sample.rush.requests
            drawn = first if is_drawn else sample.draw(min(size, available))
            slots, held_out = self._requests(drawn or first, size, windows)
            if not windows or all(slot.fits_a_window for slot in (*slots, *held_out)):
                break
        long_replay = sample.long_replay(slots, windows) if self._tests_max_load else ()
        if windows and not spec.traffic.has_arrivals and in_flight in loads:
            self.result = self._as_trial(slots, in_flight, sizing.window_s)
        return Work(
            slots=tuple(slots),
            held_out=tuple(held_out),
            longest=tuple(sample.settled(self._longest)),
            long_replay=tuple(long_replay),
            peak=sample.peak(slots, long_replay),
            loads=tuple(loads),
            first_load=None if spec.loads else self._gentle_load(sizing),
            pass_s=sizing.pass_s if self._sends_for_a_time and not windows else None,
            turns=spec.requests or 0,
            ladder=not spec.loads,
            window_s=sizing.window_s if windows else None,
            space=spec.space or self._space(sizing, slots, loads, kv_sequences),
            sampling=sample.sampling,
            pace=pace,
            kv_tokens=kv_tokens,
            need=need,
            prefix_sharing=self._workload.prefix_sharing({slot.index for slot in slots}),
            token_ratio=sample.token_ratio(slots),
            lengths=sample.lengths(slots),
            lengths_guessed=sample.is_guessed,
            borrows_probes=bool(self._borrowed),
            warnings=tuple(self._warnings(slots, held_out, 0 if windows or self._sends_for_a_time else loads[-1])),
        )

    @property
    def _tests_max_load(self) -> bool:
        kind, objective = self._spec.load_kind, self._spec.objective
        return kind == "speed" or objective.goal == "capacity" or (kind == "rate" and objective.wants_max_load)

    @property
    def _sends_for_a_time(self) -> bool:
        return not self._spec.requests and (self._workload.has_sessions or self._spec.objective.goal == "capacity")

    def _gentle_load(self, sizing: Sizing) -> float:
        workload, kind, winner = self._workload, self._spec.load_kind, self._spec.warm_start.winner
        if winner and winner.is_answer and winner.baseline_loads and not winner.settings:
            return winner.baseline_loads[0]
        return sizing.gentle_load(
            kind, len(workload) / ((kind == "speed" and workload.span_s) or workload.session_count)
        )

    def _try_each_kind(self, slots: Sequence[Slot]) -> None:
        """So that a field which the engine refuses is found now, and not blamed on a trial's settings."""
        calls = self._sample.calls([shortened(slot, WARM_UP_TOKENS) for slot in (self._longest[0], *slots)])
        self._has_priorities = any(call.body.get("priority") for call in calls)
        if len(kinds := one_of_each_kind([calls[0].plain(), *calls])) > 1:
            self._worker.call(must_complete, kinds[:_MOST_KINDS], 1)

    def _pace(self, attempt: Attempt, slots: Sequence[Slot], launch_s: float) -> Pace:
        spec, sample = self._spec, self._sample
        typical = sorted(slots, key=lambda slot: slot.prompt_tokens)[len(slots) // 2]
        (call,) = sample.calls([shortened(typical, WARM_UP_TOKENS)])
        lone = self._worker.call(must_complete, [call.plain()], 1)
        pace, is_fixed = pace_of(lone.timings[0]), spec.requests and spec.loads and not spec.chooses_parameters
        if launch_s < WORTH_PROBING_S or is_fixed or speculates(attempt.command):
            return pace
        if spec.warm_start.probed and is_same_pace(pace, earlier := spec.warm_start.probed[0].probes):
            self._borrowed = earlier
            return refined(pace, earlier)
        self._doing("Timing the engine's steps")
        sizes = probed_sequences(attempt, spec.traffic), typical.prompt_tokens, sample.sampling.context
        self.probes = self._worker.call(probe, pace, *sizes, slots)
        return refined(pace, self.probes)

    def _kv_sequences(self, lengths: Lengths, need: CacheNeed, kv_tokens: int | None) -> float | None:
        context = lengths.running_prompt + lengths.running_age
        # Smaller weights, or a cache in 8 bits, make room for more.
        room = 2 if self._spec.allow_lossy or self._spec.checkpoints else 1
        return kv_tokens and room * kv_tokens / need.of(context)

    def _trials(
        self, sizing: Sizing, most: float, available: int, allows_windows: bool
    ) -> tuple[Sequence[float], int, bool]:
        """Their loads, their requests or sessions, and whether they are windows."""
        spec, workload, is_timed = self._spec, self._workload, self._spec.traffic.is_recorded
        loads = spec.loads or (SPEEDS if is_timed else self._with_own_load(sizing.doublings(most, spec.requests)))
        if spec.load_kind == "rate":
            loads = spec.loads or (self._gentle_load(sizing),)
        if workload.has_sessions:
            return loads, min(self._sample.sessions_for(spec.requests or SAMPLE), available), False
        if allows_windows and not spec.requests and sizing.is_dear(spec.load_kind, loads[-1]):
            is_searched = not spec.traffic.has_arrivals and not spec.loads
            return self._with_own_load(sizing.rungs(most)) if is_searched else loads, min(SAMPLE, available), True
        if self._sends_for_a_time:
            return loads, sizing.requests_a_pass(available), False
        # Of loads that are searched, a setting meets about one.
        met, gap_s = spec.loads or (loads[:1] if is_timed else loads[-1:]), (workload.span_s or 0) / len(workload)
        return loads, spec.requests or sizing.requests(spec.load_kind, met, gap_s, available), False

    def _with_own_load(self, loads: Sequence[int]) -> Sequence[float]:
        own = self._spec.own_load
        return sorted({*loads, min(own, len(self._workload))}) if own else loads

    def _requests(self, drawn: Sequence[Slot], size: int, windows: bool) -> tuple[list[Slot], list[Slot]]:
        """For the search, and for the rounds."""
        sample, latency = self._sample, self._spec.objective.latency
        slots = sample.filled(sample.settled(drawn), size)
        held_out = sample.draw(size, {slot.index for slot in slots})
        held_out = sample.filled(sample.settled(held_out), size) if 4 * len(held_out) >= len(set(slots)) else []
        if latency.measure == "tpot" and all(slot.output_tokens == 1 for slot in slots):
            raise latency.unmeasurable()
        if windows:
            slots, held_out = (with_kin(each, self._workload.kin(s.index for s in each)) for each in (slots, held_out))
        return slots, held_out

    def _as_trial(self, sample: Sequence[Slot], in_flight: int, window_s: float) -> Result | None:
        """The pilot's pass as a window with a fresh first wave, if it kept its load up for as long as one."""
        if not self._sample.sampled:
            return None
        calls, result, done = self._sample.sampled
        sent = self._sample.settled([call.slot for call in calls])
        # Its own requests were drawn with no regard to their kin.
        sample = [replace(slot, kin=None) for slot in sample]
        window = Window(start=Start(sent[:in_flight], sent[in_flight:]), sample=sample, longest_s=window_s)
        if len(done.timings) <= in_flight or not done.timeline:
            return None
        result = as_window(result, done, window)
        return result if result.window and result.window.seconds >= SHORTEST * window_s else None

    def _space(
        self, sizing: Sizing, slots: Sequence[Slot], loads: Sequence[float], kv_sequences: float | None
    ) -> Space:
        in_flight = float(loads[0]), float(loads[-1])
        # Speeds that are searched have no top to go by, so the limits leave room for four times the traffic.
        top = loads[-1] if self._spec.loads else 4
        if self._spec.objective.goal == "capacity" or self._workload.has_sessions or self._sample.rush.requests:
            in_flight = _ANY_BATCH
        elif dues := schedule([slot.arrival for slot in slots], Load(self._spec.load_kind, top)):
            # By Little's law, and with room for bursts and for answers that slow down under load.
            rate = len(slots) / max(dues[-1], 1e-3)
            typical = max(1, min(rate * sizing.request_s(1), len(slots)))
            in_flight = typical * loads[0] / top, min(max(4 * typical, 8), len(slots))
        # Each of a request's answers is a sequence.
        answers = fmean(slot.answers for slot in slots)
        sequences = in_flight[0] * answers, in_flight[1] * answers
        return default_space(sequences, fmean(slot.prompt_tokens for slot in slots), kv_sequences)

    def _warnings(self, slots: Sequence[Slot], held_out: Sequence[Slot], in_flight: float) -> list[str]:
        """`in_flight` is the highest load of a pass."""
        spec, warnings = self._spec, [*self._mapping, *self._sample.warnings(), *whole_answers(slots)]
        if not spec.traffic.has_arrivals and len(slots) < 2 * in_flight:
            warnings.append(
                f"{count(len(slots), 'request')} cannot keep {in_flight} in flight for long, so that load's "
                f"figures say little about a long job. Use --requests {2 * in_flight} or more."
            )
        if natural := sum(slot.natural for slot in slots):
            warnings.append(
                f"{natural} of {len(slots)} answers end by themselves, since vLLM cannot force the length of "
                "structured output, tool calls or gpt-oss. A setting fails if their lengths differ from the baseline's."
            )
        if self._has_priorities and spec.baseline.get("scheduling-policy") != "priority":
            warnings.append("vLLM ignores the rows' `priority`, since the command lacks --scheduling-policy priority.")
        if spec.allow_lossy and self._workload.synthetic:
            warnings.append("The workload has no text, so the quality gate sees only filler. That says little.")
        if spec.rounds and not held_out:
            warnings.append("The workload has no requests to spare, so the confirmation reuses the search's.")
        return warnings
