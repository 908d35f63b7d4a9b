"""Carries out a study's jobs on one worker."""

from dataclasses import replace

from autotune.core.job import Job
from autotune.core.measurement import Attempt
from autotune.core.outcome import Failure, Result
from autotune.core.study import Study
from autotune.core.work import Work
from autotune.engine.live import NotLive, limits_for, too_low
from autotune.engine.logs import Facts
from autotune.replay.load import Load
from autotune.runner.aborted import Aborted
from autotune.runner.calls import Calls, ignores_salt, must_complete
from autotune.runner.drafting import lookups, with_fair_lengths, without_idle_lookups
from autotune.runner.launch import Launch
from autotune.runner.launcher import Launcher, OutOfTime
from autotune.runner.pilot import Pilot
from autotune.runner.probes import probe
from autotune.runner.quality import examined, needs_reference, with_reference
from autotune.runner.sessions import measure_sessions
from autotune.runner.sizing import PILOT_IN_FLIGHT, is_cramped, probed_sequences
from autotune.runner.windows import measure_window, window_for

_SAME_CACHE = 1.02


class Driver(Launcher):
    _calls: Calls | None = None

    def run(self, job: Job) -> None:
        self._deadline = self._context.now() + (float("inf") if job.time_left_s is None else job.time_left_s)
        if job.work and (self._calls is None or self._calls.work is not job.work):
            self._calls = Calls(self._context.workload, job.work)
        try:
            if job.host:
                self._start(job, job.host)
            if job.work is None:
                self._pilot(job)
            elif self._can_act_as(job.attempt):
                self._measure(job, job.work)
        except NotLive as refusal:
            self.update(not_live=str(refusal))
            self.stop(f"It could not be used live: {refusal}.")
        except OutOfTime:
            self.lose(Failure("interrupted", "budget", "The time budget ran out."))
        except Aborted as abort:
            self.require_cure(abort.failure, job.spec)
            self.lose(abort.failure)

    def _start(self, job: Job, host: Attempt) -> None:
        try:
            self.launch_for(job.spec, host, job.subclass, job.stagger_s)
        except Aborted as abort:
            if abort.failure.cause != "other process":
                raise
            self.stop(abort.failure.reason)
            self.launch_for(job.spec, host, job.subclass, job.stagger_s)
        if self._calls:
            self.doing("Warming up")
            self.update(ignores_salt=self.worker.call(ignores_salt, self._calls.longest()))
            self._warm_up_batch(self._calls, Load(job.spec.load_kind, host.load))
        if self._calls and host.command.model != job.spec.baseline.model:
            self.doing("Counting the prompts' tokens")
            theirs = {slot.index: slot.prompt_tokens for slot in self._calls.work.slots}
            ours = self.worker.call(Launch.count, self._calls.sample(), None)
            self.update(token_ratio=sum(slot.prompt_tokens for slot in ours) / sum(theirs[slot.index] for slot in ours))
        if job.work and job.attempt.purpose == "trial" and job.probe:
            self.doing("Timing the engine's steps")
            self.update(attempt=job.attempt, loaded=True)
            sizes = probed_sequences(job.attempt, job.spec.traffic), round(job.work.means.prompt)
            work = job.work
            self.update(probes=self.worker.call(probe, work.pace, *sizes, work.sampling.context, work.slots))

    def _warm_up_batch(self, calls: Calls, load: Load) -> None:
        """Keeps first-use costs out of the trials. By its end the scheduler subclass has answered, if it ever will."""
        batch = calls.small_batch(load)
        self.worker.call(must_complete, batch, len(batch))
        status = self.worker.status
        refusal = "the engine did not load autotune's scheduler" if self._subclass and not status.limits else None
        self.update(idle_memory=status.available, not_live=refusal)

    def _can_act_as(self, attempt: Attempt) -> bool:
        """An engine that cannot is still good for its own settings."""
        assert self.launch
        if not attempt.live or limits_for(attempt.command, self.launch.command, self.launch.limits):
            return True
        # Limits too low for this model say nothing against lowering them less.
        refusal = (
            None
            if too_low(attempt.command, self.launch.limits)
            else "the engine resolved other limits than it was given"
        )
        self.update(attempt=None, not_live=self.launch.not_live or refusal)
        return False

    def _pilot(self, job: Job) -> None:
        context, spec, in_flight = self._context, job.spec, _in_flight(job)
        pilot = self._warm_pilot(job)
        work = pilot.run(job.attempt, in_flight)
        if job.host and is_cramped(spec, work):
            # A first launch compiles, which can take memory from its cache.
            self._start(job, job.host)
            again = self._warm_pilot(job)
            if ((self.worker.status.facts or Facts()).kv_tokens or 0) > _SAME_CACHE * (work.kv_tokens or 0):
                pilot, work = again, again.run(job.attempt, in_flight)
        work = context.widened(spec, work, self.worker.status.facts or Facts())
        calls = Calls(context.workload, work)
        if lookups(spec, work):
            self.doing("Seeing whether answers quote their prompts")
            calls.work = work = without_idle_lookups(self.worker, spec, calls, in_flight)
        # Only an engine that answers as the baseline does can give the reference.
        is_gated = bool(Study("", spec).gated_changes(job.attempt.command))
        if needs_reference(spec, work) and not is_gated:
            work = self._with_reference(job, calls)
        work = with_fair_lengths(spec, work)
        self.doing("Warming up")
        self._warm_up_batch(calls, Load(spec.load_kind, work.loads[0]))
        result = None if is_gated or spec.recheck else pilot.result
        trial = [replace(job.attempt, natural=work.drafts).ended(result, self.progress().number)] if result else []
        self.update(work, *trial, attempt=None, probes=pilot.probes)

    def _warm_pilot(self, job: Job) -> Pilot:
        context = self._context
        pilot = Pilot(self.worker, context.workload, job.spec, self.doing, context.harmony, context.shape)
        self.update(ignores_salt=pilot.warm_up())
        self.update(attempt=job.attempt, loaded=True)
        return pilot

    def _with_reference(self, job: Job, calls: Calls) -> Work:
        self.doing("Recording the baseline's answers")
        return with_reference(self.worker, job, calls, _in_flight(job), self._context.quality_check)

    def _measure(self, job: Job, work: Work) -> None:
        assert self._calls
        attempt, worker = job.attempt, self.worker
        self.update(attempt=attempt, loaded=True)
        if job.examines and not work.has_reference:
            self.update(self._with_reference(job, self._calls), attempt=None)
            return
        load = job.spec.traffic.load(attempt.load)
        traffic = self._calls.traffic(attempt, load)
        self.doing(f"{attempt.title}: {traffic.load if attempt.purpose == 'burst' else load}")
        worker.call(Launch.act_as, attempt.command)
        slots, ratio = traffic.slots, self.progress().token_ratio
        if ratio != 1:
            slots = [replace(slot, prompt_tokens=round(ratio * slot.prompt_tokens)) for slot in slots]
        if job.window:
            facts = worker.status.facts
            window = window_for(job.window, slots, load, facts.kv_tokens if facts else None)
            calls = self._calls.of([*window.start.wave, *window.start.fresh])
            outcome = worker.call(measure_window, calls, load, window)
        elif traffic.load.seconds:
            primers, calls = self._calls.of(traffic.primers), self._calls.of(slots)
            outcome = worker.call(measure_sessions, primers, calls, traffic.load, job.stop, work.slots)
        else:
            outcome = worker.call(Launch.measure, self._calls.of(slots), traffic.load, job.burst_s, job.stop)
        if job.examines and isinstance(outcome, Result):
            self.doing("Comparing answers with the baseline's")
            outcome = examined(worker, job, self._calls, outcome, self._context.quality_check)
        self.update(attempt.ended(outcome, self.progress().number), attempt=None)


def _in_flight(job: Job) -> int:
    """For the passes that are no trial."""
    return int(job.spec.traffic.in_flight(job.attempt.load, PILOT_IN_FLIGHT // 2))
