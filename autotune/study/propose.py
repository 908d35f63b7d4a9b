"""Asks Optuna for settings that have not been tried."""

import itertools
import math
import random
from collections.abc import Callable, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.engine.command import UNSET, Settings, Value, same, to_number
from autotune.study.front import Field
from autotune.study.optuna_trials import DIRECTIONS, frozen, quiet
from autotune.study.space import Space, is_ordered, size

_ASKS = 8
_POOL = 4096


def untried(space: Space, is_new: Callable[[Settings], bool], seed: int) -> list[Settings]:
    """All new settings of a small space, least demanding first, or a random draw of a large one's."""
    if size(space) <= _POOL:
        combinations: Sequence[Sequence[Value]] = list(itertools.product(*space.values()))
    else:
        draw = random.Random(seed)
        lowest = [values[0] for values in space.values()]
        combinations = [lowest, *([draw.choice(values) for values in space.values()] for _ in range(_POOL))]
    return [settings for values in combinations if is_new(settings := dict(zip(space, values, strict=True)))]


def propose(field: Field, space: Space, loads: Sequence[float], candidates: Sequence[Settings], seed: int) -> Settings:
    """The candidate that Optuna asks for, or else the one nearest to what it asks for.

    The sampler is rebuilt from the stored trials each time, so a resumed study goes on as if unbroken.
    """
    axes = {**space, "load": tuple(loads)}
    distributions = {name: _distribution(values) for name, values in axes.items()}
    sampler_seed = random.Random(f"{seed} {sum(trial.outcome.state != 'interrupted' for trial in field.trials)}")
    with quiet():
        sampler = optuna.samplers.TPESampler(
            seed=sampler_seed.getrandbits(32), multivariate=True, n_startup_trials=max(6, 2 * len(loads))
        )
        study = optuna.create_study(directions=DIRECTIONS, sampler=sampler)
        for trial in field.trials:
            place = _place({**trial.settings, "load": trial.load}, axes)
            if len(place) == len(axes):
                study.add_trial(frozen(trial, field, {name: (at, distributions[name]) for name, at in place.items()}))
        places = [_place(settings, space) for settings in candidates]
        wishes = []
        for _ in range(_ASKS):
            asked = study.ask(distributions).params
            wishes.append({name: asked[name] for name in space})
            if wishes[-1] in places:
                return candidates[places.index(wishes[-1])]
    return candidates[min(range(len(places)), key=lambda at: _distance(places[at], wishes[0], space))]


def snapped(settings: Settings, space: Space) -> Settings:
    """The nearest settings in the space. A limit that is left to the engine counts as its highest value."""
    place = _place(settings, space)
    return {name: values[place.get(name, -1 if is_ordered(values) else 0)] for name, values in space.items()}


def _distribution(values: Sequence[Value]) -> BaseDistribution:
    """Over positions, so that doublings are equal steps."""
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
