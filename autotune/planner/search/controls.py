"""The trials that a verdict needs beside its finalist: the baseline at its load, and itself less each change."""

import math

from scipy.special import ndtr

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt, Measurement
from autotune.engine.command import Settings
from autotune.planner.search.belief import Belief
from autotune.planner.search.loads import next_speed
from autotune.planner.search.space import SearchSpace
from autotune.verdict.finalist import (
    best_of,
    is_worth_rounds,
    less_one_change,
    needs_control,
    next_finalist,
)
from autotune.verdict.former import former_winner, is_as_before
from autotune.verdict.goals import SLIGHT_LEAD
from autotune.verdict.judge import judge
from autotune.verdict.rounds import is_dear
from autotune.verdict.standing import contenders, standing

# Where trials are dear, a change is measured apart only if it is at least this likely to earn nothing.
_IN_DOUBT = 0.15


def controls(space: SearchSpace, belief: Belief, engine: LaunchRecord | None) -> list[Attempt]:
    study = space.study
    if not (best := best_of(study, contenders(study))):
        return []
    if space.study.searches_concurrency:
        if best.baseline or not is_worth_rounds(study, best):
            return []
        simpler = [each for each in _ablations(space, belief, best) if each]
        return _unmeasured(space, simpler + [{}] * needs_control(study, best), best.load)
    finalist, verdict = next_finalist(study), judge(study)
    if not (leader := finalist or (verdict.winner if verdict else None)):
        return []
    is_open = finalist or not study.spec.rounds
    trials = _unmeasured(space, _ablations(space, belief, leader), leader.load) if is_open else []
    if space.searches_loads:
        return trials or [
            each for each in [next_speed(space, leader)] if each and _scouts_headroom(space, leader, engine)
        ]
    return trials + [space.trial(leader.settings, load) for load in space.unmeasured_loads(leader.settings)]


def capacity_controls(space: SearchSpace, belief: Belief) -> list[Attempt]:
    """All at the best trial's load, with the winner of an earlier confirmation too."""
    study = space.study
    if not (best := best_of(study, contenders(study))) or best.baseline:
        return []
    winners = [study.trials[each.winner].command for _, each in standing(study)[-1:] if each.winner is not None]
    return _unmeasured(space, [*_ablations(space, belief, best), *map(study.changes, winners), {}], best.load)


def _scouts_headroom(space: SearchSpace, leader: Measurement, engine: LaunchRecord | None) -> bool:
    """Long replays bound it in any case. Unless it was asked for, a first idea is not worth a dear launch or window."""
    spec = space.study.spec
    if spec.objective.wants_max_load or not spec.rounds or not is_dear(space.study, leader):
        return True
    return bool(engine and engine.serves(leader.command)) and not leader.result.window


def _unmeasured(space: SearchSpace, choices: list[Settings], load: float) -> list[Attempt]:
    trials = (space.trial(each, load) for each in choices if load in space.unmeasured_loads(each))
    return list({trial.point: trial for trial in trials}.values())


def _ablations(space: SearchSpace, belief: Belief, trial: Measurement) -> list[Settings]:
    """The trial's changes less one, for each that has yet to earn its place."""
    study = space.study
    if not study.spec.rounds and not (study.work and study.work.parameters):
        # Nothing is confirmed, and the user has listed every change.
        return []
    if study.changes(trial.command) == former_winner(study) and is_as_before(study):
        return []
    simpler = [study.changes(each) for each in less_one_change(study, trial.command)]
    if len(simpler) < 2 or not is_dear(study, trial):
        return simpler
    return [each for each in simpler if _chance_as_good(belief, space.trial(each, trial.load), trial) > _IN_DOUBT]


def _chance_as_good(belief: Belief, simpler: Attempt, trial: Measurement) -> float:
    posterior = belief.posterior([simpler, trial])
    (ours, shared), (_, theirs) = posterior.covariance
    spread = math.sqrt(max(ours + theirs - 2 * shared, 1e-12))
    return float(ndtr((posterior.mean[0] - posterior.mean[1] + math.log(SLIGHT_LEAD)) / spread) * posterior.chance[0])
