"""The load search: bisection for the highest sustainable load, and steps that keep the engine from any leap."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.core.measurement import Attempt, Measurement
from autotune.engine.live import SEQS
from autotune.planner.search.space import SearchSpace
from autotune.runner.sizing import PILOT_IN_FLIGHT

# The engine never faces more than this many times the sequences that it has been seen to survive.
_STEP = 4
# Where the loads are searched, the first trial may have this many.
_FIRST = 2 * PILOT_IN_FLIGHT


def steps_to(space: SearchSpace, trial: Attempt, after: Sequence[Attempt] = ()) -> list[Attempt]:
    """The trial, after its settings at as few lower loads as avoid a leap. `after` counts as made."""

    def sequences(each: Attempt) -> float:
        return min(each.load, each.command.number(SEQS) or each.load)

    proven = max(
        map(sequences, (*space.study.measured, *after)), default=_FIRST / _STEP * space.study.searches_concurrency
    )
    steps = [trial]
    while not space.study.traffic.has_arrivals and sequences(steps[0]) > _STEP * proven:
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


def next_speed(space: SearchSpace, leader: Measurement) -> Attempt | None:
    """For the headroom: the next speed, for as long as the last was sustained."""
    study = space.study
    last = max(study.by_command[leader.command.key], key=lambda each: each.load)
    sustained = study.is_feasible(last) and last.result.metrics.kept_up
    faster = [load for load in space.unmeasured_loads(leader.settings) if load > last.load]
    return space.trial(leader.settings, faster[0]) if sustained and faster else None
