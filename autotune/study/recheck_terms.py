"""From a study's verdict to the terms on which it is checked."""

from dataclasses import replace
from statistics import geometric_mean

from autotune.core.confirmation import DEFAULT_ROUNDS
from autotune.core.measurement import Attempt
from autotune.core.recheck import Claim, DeadFlag, Recheck
from autotune.core.spec import Retried, Spec
from autotune.core.study import Study
from autotune.core.warm_start import WarmStart
from autotune.engine.command import ServeCommand
from autotune.engine.flags import problem_with
from autotune.engine.installation import Installation
from autotune.planner.confirmation import burst
from autotune.verdict.exclusions import ruled_out
from autotune.verdict.judge import Verdict
from autotune.verdict.replication import known_gain


def dead_flags(study: Study, verdict: Verdict, engine: Installation) -> tuple[DeadFlag, ...]:
    recommended = verdict.winner.command
    flags = dict.fromkeys((*recommended.flags, *study.spec.baseline.flags))
    dead = [DeadFlag(flag.name, str(problem)) for flag in flags if (problem := problem_with(flag, engine.flags))]
    tuned = (name for name in study.changes(recommended) if name.startswith("VLLM_") and name in recommended.env)
    unread = [name for name in tuned if engine.variables and name not in engine.variables]
    return (*dead, *(DeadFlag(name, f"This vLLM no longer reads {name}.", is_refused=False) for name in unread))


def spec_of_check(study: Study, verdict: Verdict, now: Spec, dead: tuple[DeadFlag, ...]) -> Spec:
    """`now` is the study's spec with today's engine and workload, and a baseline that has no dead flag."""
    ours = _recommendation(study, verdict, now, dead)
    theirs = _baseline(study, verdict, ours, now.baseline)
    terms = Recheck(
        claim=_claim(study, verdict),
        changed=tuple(now.differences(study.spec)),
        dead=dead,
        ours=ours,
        theirs=theirs,
        burst=int((verdict.burst or burst(study, verdict.winner)).load),
        spares_baseline=bool(ruled_out(study, study.spec.baseline, 0)),
    )
    return replace(
        now,
        recheck=terms,
        warm_start=WarmStart(),
        changes=(),
        objective=replace(now.objective, latency=(verdict.confirmation or now).objective.latency),
        loads=tuple(sorted({ours.load, (theirs or ours).load})),
        space={name: values for name, values in now.space.items() if name in ours.command.changes_from(now.baseline)},
        own_load=None,
        presets=(),
        checkpoints=tuple(name for name in now.checkpoints if name == ours.command.model),
        estimator=Spec.estimator,
        live_set_aside=False,
        rounds=max(DEFAULT_ROUNDS, len(verdict.figures)),
        interim_analyses=len(verdict.figures) <= DEFAULT_ROUNDS,
        ending=None,
        trials=None,
        budget_s=None,
        retried=Retried(),
        run=0,
    )


def _claim(study: Study, verdict: Verdict) -> Claim:
    axis = (verdict.confirmation or study.spec).objective.latency
    gain = known_gain(verdict.figures, verdict.against, verdict.metric, axis)
    return Claim(
        study=study.name,
        engine_version=study.spec.engine_version,
        metric=verdict.metric,
        gain=gain if _is_a_change(verdict) else None,
        throughput=geometric_mean(each.throughput for each in verdict.at_load),
    )


def _recommendation(study: Study, verdict: Verdict, now: Spec, dead: tuple[DeadFlag, ...]) -> Attempt:
    """A capacity that is a speed stands for so many requests a second."""
    command = now.baseline.with_settings(study.changes(verdict.winner.command))
    names = {flag.name for flag in dead}
    command = replace(command, flags=tuple(flag for flag in command.flags if flag.name not in names))
    load, before, after = verdict.load, study.spec.workload, now.workload
    if verdict.at_max_load and now.traffic.is_recorded and before.span_s and after.span_s:
        load = float(f"{load * (before.requests / before.span_s) / (after.requests / after.span_s):.3g}")
    return Attempt(purpose="round", command=command, load=load, baseline=verdict.winner.baseline)


def _baseline(study: Study, verdict: Verdict, ours: Attempt, command: ServeCommand) -> Attempt | None:
    """One that failed or tripped the guard in the study is not launched again."""
    if not (verdict.baseline and _is_a_change(verdict)):
        return None
    load = ours.load if verdict.at_max_load else verdict.baseline.load
    return replace(ours, command=command, load=load, baseline=True)


def _is_a_change(verdict: Verdict) -> bool:
    has_other_load = bool(verdict.baseline and verdict.baseline.load != verdict.winner.load)
    return not verdict.winner.baseline or (has_other_load and not verdict.at_max_load)
