"""The points that are measured whatever is believed of them, since the user or an earlier study has named them."""

import math
import random
from itertools import islice

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.engine.command import Settings
from autotune.engine.space import every_setting
from autotune.planner.launches import can_reuse
from autotune.planner.search.loads import steps_to
from autotune.planner.search.space import SearchSpace
from autotune.planner.search.twins import roomiest_first
from autotune.planner.site import is_live
from autotune.verdict.former import former_winner

# While nothing has run, so many of a large space's settings are looked at.
_MOST_SETTINGS = 1024


def baseline_at_listed_loads(space: SearchSpace) -> list[Attempt]:
    """Where the concurrency is searched, only at the load that the user runs it with, or an earlier study did."""
    study, winner = space.study, space.study.spec.warm_start.winner
    if not space.study.searches_concurrency:
        return [space.trial({}, load) for load in _wanted_loads(space, {})]
    named = [study.own_load] if study.own_load else sorted(winner.baseline_loads if winner else ())
    return [step for load in named for step in _first_step(space, {}, load)]


def former_settings(space: SearchSpace) -> Settings | None:
    """Of an earlier study's winner, unless that was the baseline or another worker has it."""
    study = space.study
    if not (study.work and (settings := former_winner(study))):
        return None
    return None if study.command_for(settings).key in (study.spec.baseline.key, *space.taken) else settings


def warm_start(space: SearchSpace) -> list[Attempt]:
    study, winner = space.study, space.study.spec.warm_start.winner
    if not (winner and (settings := former_settings(space))):
        return []
    load = study.fixed_load or winner.load or (space.leader.load if space.leader else space.loads[-1])
    return _first_step(space, settings, load)


def interrupted(space: SearchSpace) -> list[Attempt]:
    """One event decides nothing. A launch that never took load may have been made only to serve others, though."""
    study, shares_launches = space.study, is_live(space.study, space.site)
    lost = (each for each in study.trials if each.state == "interrupted" or (each.live and each.state == "unsafe"))
    begun = (each for each in lost if not shares_launches or study.launches[each.launch or 0].loaded)
    return [
        space.trial(each.settings, each.load) for each in begun if each.load in space.unmeasured_loads(each.settings)
    ]


def grid(space: SearchSpace, engine: LaunchRecord | None) -> list[Attempt]:
    """The open points of the space, in an order that needs few launches."""
    study = space.study
    every = list(islice(every_setting(space.values), _MOST_SETTINGS))
    if study.measured:
        # Until then the least demanding settings have the best chance.
        random.Random(study.spec.seed).shuffle(every)
        first = roomiest_first(study, engine, [each for each in every if _wanted_loads(space, each)])
        every.sort(key=lambda each: each not in first)
    trials = [space.trial(each, load) for each in every for load in _wanted_loads(space, each)]
    last = next((each.command.key for each in reversed(study.trials) if engine and each.launch == engine.number), None)
    return sorted(trials, key=lambda each: (each.command.key != last, not can_reuse(study, engine, each)))


def _wanted_loads(space: SearchSpace, settings: Settings) -> list[float]:
    return space.deciding_loads(settings) if space.searches_loads else space.unmeasured_loads(settings)


def _first_step(space: SearchSpace, settings: Settings, wanted: float) -> list[Attempt]:
    """To the nearest of the loads. One that was confirmed on these very requests is no leap."""
    trial = space.trial(settings, min(space.loads, key=lambda each: abs(math.log(each / wanted))))
    if trial.load not in space.unmeasured_loads(settings) or space.why_not(trial):
        return []
    winner = space.study.spec.warm_start.winner
    return [trial if winner and winner.is_answer else steps_to(space, trial)[0]]
