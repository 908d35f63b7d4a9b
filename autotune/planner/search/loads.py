"""Searches the loads by measurement alone, and keeps the engine from any leap."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.core.measurement import Attempt, Measurement
from autotune.engine.command import Settings
from autotune.engine.live import SEQS
from autotune.planner.search.space import SearchSpace
from autotune.runner.sizing import PILOT_IN_FLIGHT
from autotune.verdict.front import choose

# The engine never faces more than this many times the sequences that it has been seen to survive.
_STEP = 4
# Where the loads are searched, the first trial may have this many.
_FIRST = 2 * PILOT_IN_FLIGHT


def steps_to(space: SearchSpace, trial: Attempt, after: Sequence[Attempt] = ()) -> list[Attempt]:
    """The trial, after its settings at as few lower loads as avoid a leap. `after` counts as made."""

    def sequences(each: Attempt) -> float:
        return min(each.load, each.command.number(SEQS) or each.load)

    proven = max(map(sequences, (*space.study.measured, *after)), default=_FIRST / _STEP * space.searches_concurrency)
    steps = [trial]
    while space.study.spec.load_kind == "concurrency" and sequences(steps[0]) > _STEP * proven:
        lower = [load for load in space.unmeasured_loads(trial.settings) if load < steps[0].load]
        if not lower:
            break
        enough = (load for load in lower if _STEP * load >= sequences(steps[0]))
        steps.insert(0, replace(trial, load=next(enough, lower[-1])))
    if len(steps) > 2:
        # The plan may change on the way, so the first of several steps is the longest that is allowed.
        allowed = (load for load in space.unmeasured_loads(trial.settings) if load <= _STEP * proven)
        steps[0] = replace(trial, load=max(allowed, default=steps[0].load))
    return steps


def next_load(space: SearchSpace, settings: Settings) -> Attempt | None:
    """Twice or half the settings' best load, unless a trial already lies that way."""
    study = space.study
    own = study.by_command.get(study.command_for(settings).key, ())
    if not (complete := [each for each in own if not each.failure]):
        return None
    best = choose(study, [each for each in complete if study.is_feasible(each)])
    here = best.load if best else min(each.load for each in complete)
    for factor in (2, 0.5) if best else (0.5,):
        beyond = [load for load in space.useful_loads(settings) if 0 < math.log(load / here, factor) <= 1]
        is_known = any(0 < math.log(each.load / here, factor) <= 1 for each in own)
        if beyond and not is_known:
            return space.trial(settings, beyond[-1] if factor > 1 else beyond[0])
    return None


def next_speed(space: SearchSpace, leader: Measurement) -> Attempt | None:
    """For the headroom: the next speed, for as long as the last was sustained."""
    study = space.study
    last = max(study.by_command[leader.command.key], key=lambda each: each.load)
    sustained = study.is_feasible(last) and last.result.metrics.kept_up
    faster = [load for load in space.unmeasured_loads(leader.settings) if load > last.load]
    return space.trial(leader.settings, faster[0]) if sustained and faster else None
