"""The next step of `autotune check`: the pilot, a side of a round, or the burst."""

from dataclasses import replace

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.core.study import Study
from autotune.engine.rules import suspect_changes
from autotune.runner.sizing import PILOT_IN_FLIGHT
from autotune.verdict.recheck import conclude, engines_gain, failure_of, owes_burst, rounds_of, terms_of


def next_attempt(study: Study) -> Attempt | None:
    terms, run = terms_of(study), study.spec.run
    if not (sides := _open_sides(study)):
        return None
    if study.work is None:
        # The baseline gives the answers and the lengths that the recommendation is held to.
        load = min(sides[0].load, PILOT_IN_FLIGHT) if study.spec.load_kind == "concurrency" else sides[0].load
        return Attempt(command=sides[0].command, load=load, run=run)
    if terms.burst and owes_burst(study) and rounds_of(study, terms.ours):
        return replace(terms.ours, purpose="burst", load=terms.burst, run=run)
    number = max((check.round for check in study.checks if check.run == run), default=0)
    if not (waiting := [side for side in sides if not _has_round(study, side, number)]):
        number, waiting = number + 1, sides
    # Sides go first equally often, so that drift favours none.
    return replace(waiting[-1 if number.bit_count() % 2 else 0], round=number, run=run)


def serves(study: Study, engine: LaunchRecord | None, attempt: Attempt) -> bool:
    """Each round has launches of its own, and the first takes over the pilot's."""
    if engine is None or engine.command != attempt.command or engine.ignores_salt:
        return False
    served = (check for check in study.checks if check.launch == engine.number and check.purpose != "burst")
    return attempt.purpose == "burst" or all(check.round == attempt.round for check in served)


def needs_quality_check(study: Study, attempt: Attempt) -> bool:
    """A new engine can break the kernels and the drafts that were sound in the old."""
    terms, spec = terms_of(study), study.spec
    if not terms.theirs or failure_of(study, terms.theirs) or attempt.command != terms.ours.command:
        return False
    is_suspect = spec.quality_check or suspect_changes(attempt.command, terms.theirs.command)
    return bool(is_suspect) and not rounds_of(study, terms.ours)


def _open_sides(study: Study) -> list[Attempt]:
    terms, conclusion = terms_of(study), conclude(study)
    if conclusion and conclusion.finding in ("fails", "dead flags"):
        return []
    old = terms.old and not engines_gain(study) and len(rounds_of(study, terms.old)) < 2 * study.spec.rounds
    wanted = [None if conclusion else terms.theirs, terms.ours, terms.old if old else None]
    sides = [side for side in wanted if side and not failure_of(study, side)]
    return [] if conclusion and sides == [terms.ours] else sides


def _has_round(study: Study, side: Attempt, number: int) -> bool:
    return any((each.round, each.run) == (number, study.spec.run) for each in rounds_of(study, side))
