"""The first trials of a study that follows another: the comparison that won there."""

import math

from autotune.core.measurement import Attempt
from autotune.planner.hints import former_winner
from autotune.planner.search.loads import steps_to
from autotune.planner.search.space import SearchSpace


def hinted_baseline(space: SearchSpace) -> Attempt | None:
    """Where loads are searched. For capacity the climb starts there by itself."""
    winner = space.study.spec.hints.winner
    if not (winner and space.searches_concurrency):
        return None
    trials = (space.trial({}, _nearest(space, load)) for load in sorted(winner.baseline_loads))
    return next(filter(None, (_first_step(space, trial) for trial in trials)), None)


def hinted_winner(space: SearchSpace) -> Attempt | None:
    study, winner = space.study, space.study.spec.hints.winner
    if not (winner and study.work and (settings := former_winner(study))):
        return None
    command = study.command_for(settings)
    if command.key == study.spec.baseline.key or command.key in space.taken:
        return None
    if study.seeks_capacity:
        load = max(winner.load or 0, space.load_to_beat or 0)
        is_new = load and command.key not in study.by_command
        return trial if is_new and not space.why_not(trial := space.trial(settings, load)) else None
    wanted = study.fixed_load or winner.load or next(iter(space.open_loads(settings)), None)
    return _first_step(space, space.trial(settings, _nearest(space, wanted))) if wanted else None


def _nearest(space: SearchSpace, load: float) -> float:
    return min(space.loads, key=lambda each: abs(math.log(each / load)))


def _first_step(space: SearchSpace, trial: Attempt) -> Attempt | None:
    """A load that was confirmed on these very requests is no leap."""
    if trial.load not in space.unmeasured_loads(trial.settings) or space.why_not(trial):
        return None
    winner = space.study.spec.hints.winner
    return trial if winner and winner.is_answer else steps_to(space, trial)[0]
