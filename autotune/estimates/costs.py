"""What a job costs in engine time, from the study's own measurements where it has them."""

import math
from statistics import median

from autotune.core.measurement import Attempt
from autotune.core.passes import pass_for
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.live import CHUNK, SEQS, TOKENS, USUAL_LIMITS
from autotune.engine.logs import restart_s
from autotune.engine.memory import KV_BYTES, SHARE
from autotune.engine.shape import ModelShape
from autotune.estimates.windows import window_cost_s
from autotune.replay.load import schedule
from autotune.replay.sessions import sessions_of

BURST = 256
# Before any launch is timed: 30 s for a small model, and about ten minutes for 50 GiB of weights.
_BARE_LAUNCH_S, _LOADED_BYTES_PER_S = 30, 100e6
# vLLM finds its compiled graphs again if only these differ.
_SAME_GRAPHS = (CHUNK, SHARE, KV_BYTES, "enable-prefix-caching", "stream-interval", "api-server-count")


class Costs:
    """For one study, whose work never changes once it is set."""

    def __init__(self, shape: ModelShape | None) -> None:
        self._shape = shape
        self._simulated: dict[tuple[float, float, bool], tuple[float, float]] = {}
        self._timed: dict[tuple[str, float], float] = {}

    def job_s(self, study: Study, attempt: Attempt, launch: bool) -> float:
        if study.work is None:
            # Passes are sized to last about as long as a launch.
            seconds = self.launch_s(study)
        elif study.work.window_s:
            is_burst = attempt.purpose == "burst"
            seconds = self.burst_s(study) if is_burst else window_cost_s(study, study.work, attempt)
        elif study.work.pass_s or (study.traffic.has_sessions and attempt.purpose != "burst"):
            seconds = self.burst_s(study) if attempt.purpose == "burst" else self._timed_pass_s(study, attempt)
        elif attempt.purpose == "headroom" and study.work.peak:
            seconds = self._timed_pass_s(study, attempt)
        elif attempt.purpose == "burst":
            whole_s = self._pass_s(study, attempt, _top_load(study)) * attempt.load / len(study.work.slots)
            seconds = min(self.burst_s(study), whole_s)
        else:
            seconds = self._pass_s(study, attempt, attempt.load)
            if attempt.purpose == "headroom":
                sent = pass_for(study.work, "headroom", study.load_of(attempt.load)).slots
                seconds *= len(sent) / len(study.work.slots)
        return seconds + (self.launch_s(study, attempt.command) if launch else 0)

    def launch_s(self, study: Study, command: ServeCommand | None = None) -> float:
        """To start, warm up and stop. A command whose graphs no launch has left in the cache compiles too."""
        if not (started := [launch for launch in study.launches if launch.start_s]):
            return _BARE_LAUNCH_S + (self._shape.stored_bytes / _LOADED_BYTES_PER_S if self._shape else 0)
        work = study.work
        warm_up_s = 2 * work.pace.token_s * work.longest[0].prompt_tokens + 24 * work.pace.step_s if work else 0
        # The first launch may also download and compile.
        first, *later = started
        starts = [restart_s(launch.start_s, launch.facts) for launch in later or [first]]
        is_cached = not command or _graphs_of(command) in {_graphs_of(launch.command) for launch in started}
        compile_s = 0 if is_cached else max(launch.facts.compile_s if launch.facts else 0 for launch in started)
        return 1.1 * median(starts) + compile_s + warm_up_s + 0.3

    def burst_s(self, study: Study) -> float:
        """Long enough for the batch and the KV cache to fill, which is when memory peaks."""
        top, work = Attempt(command=study.spec.baseline, load=_top_load(study)), study.work
        if work and (work.window_s or work.pass_s or study.traffic.has_sessions):
            # Twice the time to read all of its prompts.
            return min(max(2 * BURST * work.means.prompt * work.pace.token_s, 15), 300)
        return min(max(2 * self._pass_s(study, top, top.load), 15), 300)

    def rough_lead(self, study: Study, ours: Attempt, theirs: Attempt) -> float:
        """By a rough simulation: in the duration of a pass, or of its mean request."""
        first, second = (
            self._simulate(study, self._batch(study, each, each.load), each.load) for each in (ours, theirs)
        )
        return max(second[0] / first[0], second[1] / first[1])

    def _timed_pass_s(self, study: Study, attempt: Attempt) -> float:
        """Where arrivals or think times set the length of a pass, and the engine hardly does."""
        work = study.work
        assert work
        if (key := (attempt.purpose, attempt.load)) not in self._timed:
            traffic = pass_for(work, attempt.purpose, study.load_of(attempt.load))
            slots, load = traffic.slots, traffic.load
            if load.seconds:
                seconds = load.seconds + work.pace.token_s * sum(slot.prompt_tokens for slot in traffic.primers)
            elif load.of_sessions:
                lengths = [session.seconds for session in sessions_of(slots, work.pace.answer_s)]
                dues = schedule([each.turns[0].arrival for each in sessions_of(slots)], load)
                seconds = max(lengths) + (dues[-1] if dues else sum(lengths) / load.level)
            else:
                dues = schedule([slot.arrival for slot in slots], load)
                seconds = dues[-1] if dues else len(slots) * work.pace.request_s(work.means, load.level)
            self._timed[key] = seconds + max(map(work.pace.answer_s, slots))
        return self._timed[key]

    def _pass_s(self, study: Study, attempt: Attempt, load: float) -> float:
        """A rough simulation, corrected by how it fares on the most similar trial."""
        own = self._batch(study, attempt, load), load

        def unlikeness(trial: Attempt) -> tuple[float, bool]:
            doublings = math.log2(self._batch(study, trial, trial.load) / own[0]), math.log2(trial.load / load)
            return math.hypot(2 * doublings[0], doublings[1]), trial.command.key != attempt.command.key

        seconds = self._simulate(study, *own, held_out=attempt.purpose == "round")[0]
        if similar := min(study.measured, key=unlikeness, default=None):
            guessed = self._simulate(study, self._batch(study, similar, similar.load), similar.load)[0]
            seconds *= similar.result.metrics.duration_s / guessed
        return seconds + 0.2

    def _batch(self, study: Study, attempt: Attempt, load: float) -> float:
        seqs = attempt.command.number(SEQS) or USUAL_LIMITS[SEQS]
        return min(seqs, study.traffic.in_flight(load))

    def _simulate(self, study: Study, batch: float, load: float, held_out: bool = False) -> tuple[float, float]:
        """The duration of a pass, and of its mean request."""
        from autotune.simulator.cost import StepCost
        from autotune.simulator.job import Requests, SchedulerConfig
        from autotune.simulator.simulation import simulate

        work = study.work
        assert work
        if (key := (batch, load, held_out)) not in self._simulated:
            slots = work.held_out if held_out and work.held_out else work.slots
            dues = schedule([slot.arrival for slot in slots], study.load_of(load))
            lengths = [(max(slot.prompt_tokens, 1), slot.output_tokens or 1) for slot in slots]
            job = Requests(
                [each[0] for each in lengths], [each[1] for each in lengths], dues, None if dues else int(load)
            )
            limits = SchedulerConfig(int(batch), max(int(batch), USUAL_LIMITS[TOKENS]), kv_tokens=work.kv_tokens)
            forecast = simulate(job, limits, StepCost(work.pace.step_s, work.pace.token_s, work.pace.sequence_s))
            self._simulated[key] = forecast.duration_s, float(forecast.e2e.mean())
        return self._simulated[key]


def _graphs_of(command: ServeCommand) -> str:
    return command.without(*_SAME_GRAPHS).key


def _top_load(study: Study) -> float:
    """Speeds that are searched are rarely all reached."""
    return study.loads[min(2, len(study.loads) - 1) if study.fixed_load and study.work and study.work.ladder else -1]
