"""When a large space has been searched enough: when the goal has stopped improving."""

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.space import Space
from autotune.planner.hints import is_as_before
from autotune.verdict.standing import compared, has_answer

_ENOUGH = 1.02
# In settings that gained nothing. More flags can hide a gain for longer.
_PATIENCE_A_FLAG, _LEAST_PATIENCE, _MOST_PATIENCE = 4, 8, 16


def settings_to_go(study: Study, space: Space) -> int:
    """How many more settings are tried if none of them gains."""
    flags = sum(len(values) > 1 for values in space.values())
    patience = min(max(_PATIENCE_A_FLAG * flags, _LEAST_PATIENCE), _MOST_PATIENCE)
    if is_as_before(study):
        # The earlier study has had the patience. Without an alternative there would be no answer.
        patience = 0 if has_answer(study) else 1
    level, fruitless = 0.0, set[str]()
    for trial in compared(study):
        # Small gains add up, since the level moves only when they have.
        if study.is_feasible(trial) and (merit := _merit(study, trial)) > _ENOUGH * level:
            level, fruitless = merit, set()
        elif not trial.baseline:
            fruitless.add(trial.command.key)
    return max(0, patience - len(fruitless)) if level else patience


def _merit(study: Study, trial: Measurement) -> float:
    if study.seeks_capacity:
        return trial.load
    speed, latency = trial.result.throughput, study.latency(trial.result)
    return {"throughput": speed, "latency": 1 / latency, "knee": speed / latency}[study.spec.objective.goal]
