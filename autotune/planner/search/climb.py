"""The search for capacity. The best settings climb to their edge, and others are tried just beyond it."""

from autotune.core.measurement import Attempt, Measurement
from autotune.core.study import Study
from autotune.planner.search.space import SearchSpace
from autotune.verdict.edge import fullness, searched_edge
from autotune.verdict.front import choose

# About this many trials take settings from the edge of others to their own, and twice as many from afar.
_STEPS = 4


def next_rung(space: SearchSpace) -> Attempt | None:
    """The baseline climbs first, so that its own edge is known."""
    study = space.study
    if not study.seeks_capacity or not study.work:
        return None
    leader = choose(study, study.feasible)
    for settings in ({}, *([leader.settings] if leader else [])):
        command = study.command_for(settings)
        edge = searched_edge(study, command)
        step = _step(study, edge.held) if edge.held else 2
        is_hopeless = any(each.failure and each.failure.at_start for each in edge.tries)
        if (load := edge.next_load(step)) and command.key not in space.taken and not is_hopeless:
            return space.trial(settings, load)
    return None


def _step(study: Study, held: Measurement) -> float:
    """Latencies and batches grow faster than the load does."""
    taken = max(held.result.strain(study.spec.objective), fullness(held))
    return float(taken**-0.5)


def rungs_to_expect(study: Study, is_searching: bool) -> int:
    if not study.seeks_capacity:
        return 0
    own = searched_edge(study, study.spec.baseline)
    return (0 if own.tries and not own.next_load() else max(1, 2 * _STEPS - len(own.tries))) + 2 * _STEPS * is_searching
