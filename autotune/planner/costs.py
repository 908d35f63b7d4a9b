"""What a job costs in engine time, from the study's own measurements where it has them."""

import math
from dataclasses import replace
from statistics import median

from autotune.core.confirmation import DEFAULT_ROUNDS, Confirmation
from autotune.core.measurement import Attempt
from autotune.core.study import Study
from autotune.core.work import LONGER
from autotune.engine.live import SEQS, TOKENS, USUAL_LIMITS
from autotune.engine.logs import warm_start_s
from autotune.engine.shape import ModelShape
from autotune.replay.load import schedule
from autotune.verdict.finalist import next_finalist, terms_for
from autotune.verdict.front import lead
from autotune.verdict.standing import baseline_point

BURST = 256
# Before any launch is timed: 30 s for a small model, and about ten minutes for 50 GiB of weights.
_BARE_LAUNCH_S, _LOADED_BYTES_PER_S = 30, 100e6
# Two rounds can prove almost nothing.
_FEWEST_ROUNDS = 3
# With this lead, each round is likely to show the gain that ends a confirmation early.
_LIKELY_LARGE = 1.7


class Costs:
    """For one study, whose work never changes once it is set."""

    def __init__(self, shape: ModelShape | None) -> None:
        self._shape = shape
        self._simulated: dict[tuple[float, float, bool], tuple[float, float]] = {}

    def job_s(self, study: Study, attempt: Attempt, launch: bool) -> float:
        if study.work is None:
            # Passes are sized to last about as long as a launch.
            seconds = self.launch_s(study)
        elif attempt.purpose == "burst":
            whole_s = self._pass_s(study, attempt, study.loads[-1]) * attempt.load / len(study.work.slots)
            seconds = min(self.burst_s(study), whole_s)
        else:
            seconds = self._pass_s(study, attempt, attempt.load) * (LONGER if attempt.purpose == "headroom" else 1)
        return seconds + (self.launch_s(study) if launch else 0)

    def launch_s(self, study: Study) -> float:
        """To start, warm up and stop."""
        if not (started := [launch for launch in study.launches if launch.start_s]):
            return _BARE_LAUNCH_S + (self._shape.stored_bytes / _LOADED_BYTES_PER_S if self._shape else 0)
        work = study.work
        warm_up_s = 2 * work.pace.token_s * work.longest[0].prompt_tokens + 24 * work.pace.step_s if work else 0
        # The first launch may also download and compile.
        first, *later = started
        starts = [launch.start_s or 0 for launch in later] or [warm_start_s(first.start_s, first.facts)]
        return 1.1 * median(starts) + warm_up_s + 0.3

    def burst_s(self, study: Study) -> float:
        """Long enough for the batch and the KV cache to fill, which is when memory peaks."""
        top = Attempt(command=study.spec.baseline, load=study.loads[-1])
        return min(max(2 * self._pass_s(study, top, top.load), 15), 300)

    def round_s(self, study: Study, terms: Confirmation) -> float:
        sides = [study.trials[side] for side in terms.sides]
        launches_s = len({side.command.key for side in sides}) * self.launch_s(study)
        return launches_s + sum(self.job_s(study, replace(side, purpose="round"), launch=False) for side in sides)

    def confirmation_s(self, study: Study, rounds: int) -> float:
        """For today's finalist, or else for one that is like the baseline."""
        if finalist := next_finalist(study):
            terms = terms_for(study, finalist, rounds)
            rounds_s, command = terms.rounds * self.round_s(study, terms), finalist.command
        else:
            load = study.fixed_load or (point.load if (point := baseline_point(study)) else max(study.loads, default=1))
            command = study.spec.baseline
            rounds_s = rounds * 2 * self.job_s(study, Attempt(purpose="round", command=command, load=load), launch=True)
        seconds = rounds_s + self.job_s(study, Attempt(purpose="burst", command=command, load=BURST), launch=False)
        if study.fixed_load and study.loads[-1] > study.fixed_load:
            seconds += self.job_s(
                study, Attempt(purpose="headroom", command=command, load=study.loads[-1]), launch=True
            )
        return seconds

    def rounds_within(self, study: Study, seconds: float) -> int:
        """The most rounds that the options allow and that can finish in this time. 0 if none can."""
        spec = study.spec
        choices = range(DEFAULT_ROUNDS, _FEWEST_ROUNDS - 1, -1) if spec.second_look else [spec.rounds]
        if math.isinf(seconds):
            return choices[0]
        return next((rounds for rounds in choices if rounds and self.confirmation_s(study, rounds) <= seconds), 0)

    def likely_rounds(self, study: Study, most: int) -> int:
        """Two, where the finalist or a rough simulation of the largest batch promises a large gain."""
        if not (study.work and study.spec.second_look and most == DEFAULT_ROUNDS):
            return most
        if (finalist := next_finalist(study)) and (baseline := baseline_point(study)):
            promise = lead(study, finalist, baseline)[1]
        elif SEQS not in study.work.space:
            return most
        else:
            load = study.fixed_load or study.loads[-1]
            own = Attempt(command=study.spec.baseline, load=load)
            largest = replace(own, command=study.command_for({SEQS: study.work.space[SEQS][-1]}))
            theirs, ours = (self._simulate(study, self._batch(study, each, load), load) for each in (own, largest))
            promise = max(theirs[0] / ours[0], theirs[1] / ours[1])
        return 2 if promise > _LIKELY_LARGE else most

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
        return min(seqs, load) if study.spec.load_kind == "concurrency" else seqs

    def _simulate(self, study: Study, batch: float, load: float, held_out: bool = False) -> tuple[float, float]:
        """The duration of a pass, and of its mean request."""
        from autotune.predict.cost import StepCost
        from autotune.predict.job import Job, Limits
        from autotune.predict.simulation import simulate

        work = study.work
        assert work
        if (key := (batch, load, held_out)) not in self._simulated:
            slots = work.held_out if held_out and work.held_out else work.slots
            dues = schedule([slot.arrival for slot in slots], study.load_of(load))
            lengths = [(max(slot.prompt_tokens, 1), slot.output_tokens or 1) for slot in slots]
            job = Job([each[0] for each in lengths], [each[1] for each in lengths], dues, None if dues else int(load))
            limits = Limits(int(batch), max(int(batch), USUAL_LIMITS[TOKENS]), kv_tokens=work.kv_tokens)
            forecast = simulate(job, limits, StepCost(work.pace.step_s, work.pace.token_s))
            self._simulated[key] = forecast.duration_s, float(forecast.e2e.mean())
        return self._simulated[key]
