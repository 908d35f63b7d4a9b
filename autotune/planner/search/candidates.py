"""The points among which the search chooses: those around the leader, one launch away at most."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from autotune.core.measurement import Attempt, Measurement
from autotune.engine.command import CHECKPOINT, ServeCommand, Settings, Value
from autotune.engine.live import LIVE_FLAGS, SEQS
from autotune.engine.parameters import CACHE_FLAGS
from autotune.engine.space import Space, every_setting, size
from autotune.engine.speculation import SPECULATION, drafter_of
from autotune.estimates.batch import most_sequences
from autotune.estimates.model import place_of
from autotune.estimates.priors import prior
from autotune.planner.cures import within_bounds
from autotune.planner.search.acquisition import MARGIN
from autotune.planner.search.dimensions import Dimension, effects_of
from autotune.planner.search.space import SearchSpace
from autotune.verdict.former import is_as_before, was_beaten
from autotune.verdict.standing import has_answer

# These make a checkpoint, so one takes the other's place.
_WEIGHTS = (CHECKPOINT, "quantization")
# Of the batch limits, each choice looks at this many settings at most.
_MOST_LIMITS = 64


def candidates(space: SearchSpace) -> list[Attempt]:
    study = space.study
    own = study.changes(space.leader.command) if space.leader else {}
    # An earlier study has searched the limits and the loads, and its winner leads as it did.
    is_settled = is_as_before(study) and has_answer(study)
    ran = [] if is_settled else [own, *(study.changes(each.command) for each in study.measured)]
    points = [*_on_engines_that_ran(space, ran), *_one_change_away(space, own)]
    return list({trial.point: trial for trial in points if not is_discredited(space, trial.command)}.values())


def alternatives(space: SearchSpace, among: Sequence[Attempt]) -> list[Attempt]:
    """Other commands at the leader's load, with a smaller batch among them, which needs no launch."""
    study, others = space.study, [each for each in among if not each.baseline]
    if not (leader := space.leader):
        return others
    sizes = space.table[SEQS].values if SEQS in space.table and space.study.searches_concurrency else ()
    smaller = [
        each for size in sizes if int(size) < leader.load for each in at_loads(space, {SEQS: size}, [leader.load])
    ]
    unlike = (
        each for each in others if place_of(study, each) != place_of(study, leader) or effects_of(study, each.command)
    )
    return [*(each for each in unlike if each.load == leader.load), *smaller[-1:]] or others


def at_loads(space: SearchSpace, settings: Settings, loads: Iterable[float] | None = None) -> list[Attempt]:
    """The open points of these settings."""
    wanted = set(space.loads if loads is None else loads) | {space.common_load}
    if not (open_loads := [load for load in space.deciding_loads(settings) if load in wanted]):
        return []
    first = space.trial(settings, open_loads[0])
    return [trial for load in open_loads if not space.why_not(trial := replace(first, load=load))]


def is_discredited(space: SearchSpace, command: ServeCommand) -> bool:
    """A change that has failed, and never worked, gets no other launch.

    A drafter that was refused at start-up may have been too deep, so its shallowest depth still gets one.
    """
    study, drafter = space.study, drafter_of(command)
    if not (failed := [each for each in study.counted if _has_failed(space, each)]):
        return False
    worked = [each for each in study.counted if each.state in ("complete", "stopped") and each not in failed]
    proven = frozenset().union(*(effects_of(study, each.command) for each in worked))
    own = effects_of(study, command)
    for trial in failed:
        theirs, other = effects_of(study, trial.command), drafter_of(trial.command)
        if drafter and other and trial.failure and trial.failure.at_start and theirs <= own:
            if drafter.depth >= other.depth or (theirs - proven and drafter.depth > _least_depth(space, drafter.name)):
                return True
        elif (suspects := theirs - proven) and suspects <= own:
            return True
    return False


def _has_failed(space: SearchSpace, trial: Measurement) -> bool:
    """A bound that the engine has stated is kept instead."""
    failure = trial.failure
    return bool(space.study.drift_against(trial.command)) or bool(
        failure and failure.state in ("failed", "unsafe") and not failure.bound
    )


def _least_depth(space: SearchSpace, name: str) -> int:
    configs = space.table[SPECULATION].values if SPECULATION in space.table else ()
    drafters = (drafter_of(space.study.command_for({SPECULATION: each})) for each in configs)
    return min((each.depth for each in drafters if each and each.name == name), default=0)


def _on_engines_that_ran(space: SearchSpace, ran: Sequence[Settings]) -> Iterator[Attempt]:
    """The leader's engine at all its limits and loads, and the others at other loads."""
    engines = {str(sorted(_launched(each).items())): each for each in reversed(ran)}
    for settings in engines.values():
        if settings is not ran[0]:
            yield from _at_limits(space, settings, _kept(space, settings))
        elif space.study.searches_concurrency and space.leader:
            # The limits on tokens matter little beside the load, so they are varied only near the leader's.
            limits, load = _limits(space), space.leader.load
            yield from _at_limits(space, settings, {SEQS: limits[SEQS]} if SEQS in limits else {})
            yield from _at_limits(
                space, settings, limits, [each for each in space.loads if load / 2 <= each <= 4 * load]
            )
        else:
            yield from _at_limits(space, settings, _limits(space))


def _one_change_away(space: SearchSpace, own: Settings) -> Iterator[Attempt]:
    """Each other value beside the leader's changes. It is also offered alone, since two changes can clash."""
    study, alone = space.study, {name: value for name, value in own.items() if name in LIVE_FLAGS}
    for parameter in (each for each in space.table.values() if each.needs_launch and _could_gain(space, each)):
        name = parameter.name
        beside = {flag: value for flag, value in own.items() if not (name in _WEIGHTS and flag in _WEIGHTS)}
        for value in (each for each in parameter.values if not was_beaten(study, name, each)):
            for rest in [beside] if beside == alone else [beside, alone]:
                settings = _launchable(space, rest | {name: value})
                yield from _at_limits(space, settings, _kept(space, settings), _loads_for(space, name))


def _could_gain(space: SearchSpace, parameter: Dimension) -> bool:
    """Otherwise its launch would only be one more draw of the noise, and a lucky one would be exported."""
    return parameter.is_listed or prior(space.study, space.leader, parameter.name).gain > MARGIN


def _launchable(space: SearchSpace, settings: Settings) -> Settings:
    study = space.study
    settings = within_bounds(study, settings)
    if SPECULATION in settings and SEQS not in study.spec.space:
        settings |= space.site.accountant.sequences_that_start(study.command_for(settings))
    return settings


def _loads_for(space: SearchSpace, name: str) -> Sequence[float]:
    """The engine model knows which load suits a drafter. A larger cache pays only at a higher one."""
    if not space.leader:
        return space.loads
    load = space.leader.load
    if name == SPECULATION:
        return [each for each in space.loads if load / 4 <= each <= 2 * load]
    return [max(each for each in (load, *space.loads) if each <= 2 * load)] if name in CACHE_FLAGS else [load]


def _at_limits(
    space: SearchSpace, settings: Settings, limits: Space, loads: Sequence[float] | None = None
) -> Iterator[Attempt]:
    study = space.study
    if not space.study.searches_concurrency or SEQS not in limits:
        for each in _some_settings(space, limits):
            yield from at_loads(space, within_bounds(study, settings | each), loads)
        return
    # A limit on sequences that is above the load changes nothing, so each load gets the first that runs all of it.
    for others in _some_settings(space, {name: values for name, values in limits.items() if name != SEQS}):
        choices = [within_bounds(study, settings | others | {SEQS: each}) for each in limits[SEQS]]
        sizes = [most_sequences(study, study.command_for(each)) for each in choices]
        left = set(space.loads if loads is None else loads)
        for choice, sequences in zip(choices, sizes, strict=True):
            fitting = {load for load in left if load <= sequences or sequences == max(sizes)}
            if fitting and _may_run(space, space.trial(choice, min(fitting))):
                yield from at_loads(space, choice, fitting)
                left -= fitting


def _may_run(space: SearchSpace, trial: Attempt) -> bool:
    return not (space.why_not(trial) or space.is_blamed(trial.command, trial.load))


def _limits(space: SearchSpace) -> Space:
    """Unless the user has listed its values, a limit may also stay as it is."""
    baseline = space.study.spec.baseline
    live = (each for each in space.table.values() if not each.needs_launch)
    return {each.name: each.values if each.is_listed else (baseline.setting(each.name), *each.values) for each in live}


def _kept(space: SearchSpace, settings: Settings) -> Space:
    """The settings' own limits, but for more sequences where a higher load needs them."""
    if not space.study.searches_concurrency or SEQS not in space.table:
        return {}
    command = space.study.command_for(settings)
    higher: list[Value] = [
        each for each in space.table[SEQS].values if int(each) > most_sequences(space.study, command)
    ]
    return {SEQS: (command.setting(SEQS), *higher)}


def _some_settings(space: SearchSpace, limits: Space) -> list[Settings]:
    """Of many, another random draw for each choice."""
    if size(limits) <= _MOST_LIMITS:
        return list(every_setting(limits))
    draw = random.Random(f"{space.study.spec.seed} {len(space.study.counted)}")
    return [{name: draw.choice(values) for name, values in limits.items()} for _ in range(_MOST_LIMITS)]


def _launched(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if name not in LIVE_FLAGS}
