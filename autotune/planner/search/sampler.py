"""Asks Optuna for settings that have not been tried."""

import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.command import UNSET, Settings, Value, same, to_number
from autotune.engine.space import Space, is_ordered

if TYPE_CHECKING:  # Commands that only read a study are spared Optuna's import.
    import optuna
    from optuna.distributions import BaseDistribution

_ASKS = 8


def propose(study: Study, space: Space, loads: Sequence[float], candidates: Sequence[Settings]) -> Settings:
    """The candidate that Optuna asks for, or else the one nearest to what it asks for."""
    from autotune.planner.search.optuna_trials import quiet

    if len(candidates) == 1:
        return candidates[0]
    with quiet():
        told, distributions = tell(study, space, loads)
        places, wishes = [_place(snapped(settings, space), space) for settings in candidates], []
        for _ in range(_ASKS):
            asked = told.ask(distributions).params
            wishes.append({name: asked[name] for name in space})
            if wishes[-1] in places:
                return candidates[places.index(wishes[-1])]
    return candidates[min(range(len(places)), key=lambda at: _distance(places[at], wishes[0], space))]


def tell(study: Study, space: Space, loads: Sequence[float]) -> tuple["optuna.Study", dict[str, "BaseDistribution"]]:
    """An Optuna study with every trial that counts. It is rebuilt each time, so a resumed search goes on unbroken."""
    import optuna

    from autotune.planner.search.optuna_trials import DIRECTIONS, frozen

    axes = {name: _with_own(values, study.spec.baseline.setting(name)) for name, values in space.items()}
    axes["load"] = tuple(loads)
    distributions = {name: _distribution(values) for name, values in axes.items()}
    seed = random.Random(f"{study.spec.seed} {len(study.counted)}").getrandbits(32)
    sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, n_startup_trials=max(6, 2 * len(loads)))
    told = optuna.create_study(directions=DIRECTIONS, sampler=sampler)
    for trial in study.counted:
        place = _place(snapped({**_resolved(study, trial), **trial.settings, "load": trial.load}, axes), axes)
        told.add_trial(frozen(study, trial, {name: (at, distributions[name]) for name, at in place.items()}))
    return told, distributions


def _with_own(values: tuple[Value, ...], baseline: Value) -> tuple[Value, ...]:
    """Among choices that have no order, the baseline's is one of its own."""
    return values if is_ordered(values) or any(same(baseline, each) for each in values) else (*values, baseline)


def _resolved(study: Study, trial: Measurement) -> Settings:
    """The limits that the engine chose where the trial left them to it."""
    limits = None if trial.launch is None else study.launches[trial.launch].limits
    return {name: value for name, value in (limits or {}).items() if value}


def snapped(settings: Settings, space: Space) -> Settings:
    """The nearest settings in the space. A limit that is left to the engine counts as its highest value."""
    place = _place(settings, space)
    return {name: values[place.get(name, -1 if is_ordered(values) else 0)] for name, values in space.items()}


def _distribution(values: Sequence[Value]) -> "BaseDistribution":
    """Over positions, so that doublings are equal steps."""
    from optuna.distributions import CategoricalDistribution, IntDistribution

    last = len(values) - 1
    return IntDistribution(0, last) if is_ordered(values) else CategoricalDistribution(range(last + 1))


def _place(settings: Settings, space: Space) -> dict[str, int]:
    """Positions in the space. A number that is off the grid, as the baseline's may be, takes the nearest."""
    place = {}
    for name, values in space.items():
        value = settings.get(name, UNSET)
        if matches := [at for at, each in enumerate(values) if same(each, value)]:
            place[name] = matches[0]
        elif (number := to_number(value)) is not None and is_ordered(values):
            gaps = [abs((to_number(each) or 0) - number) for each in values]
            place[name] = gaps.index(min(gaps))
    return place


def _distance(first: dict[str, int], second: dict[str, int], space: Space) -> float:
    return math.hypot(
        *(
            (first[name] - second[name]) / len(values) if is_ordered(values) else first[name] != second[name]
            for name, values in space.items()
        )
    )
