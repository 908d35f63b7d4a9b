"""The next step of the confirmation: open one, measure a side, decide, burst, test the edge."""

from dataclasses import replace

from autotune.core.confirmation import Confirmation
from autotune.core.measurement import Attempt, Measurement, Purpose
from autotune.core.study import Study
from autotune.planner.contest import contest_for, contest_of
from autotune.planner.costs import BURST, Costs
from autotune.planner.edge import is_worth_testing, next_test
from autotune.verdict.decision import decide
from autotune.verdict.exclusions import weakness
from autotune.verdict.finalist import next_finalist, terms_for
from autotune.verdict.judge import burst_of, in_flight
from autotune.verdict.rounds import sittings, whole_rounds
from autotune.verdict.standing import standing


def next_step(study: Study, costs: Costs, worker: str, time_left: float) -> Confirmation | Attempt | None:
    if not study.spec.rounds:
        return None
    if terms := under_way(study):
        made = len(whole_rounds(study, terms))
        # A second look counts only when it is whole, and must leave time for the winner's burst.
        rounds_s = (2 * terms.rounds - made) * contest_of(study, terms).round_s(study, costs)
        rest_s = rounds_s + costs.launch_s(study) + costs.burst_s(study)
        if decision := decide(study, terms, may_extend=rest_s <= time_left):
            return replace(terms, decision=decision)
        finalist = study.trials[terms.finalist]
        # The burst follows the first round, on its engine, so a finalist that cannot take it falls early.
        return burst(study, finalist) if made and not burst_of(study, finalist) else _side(study, terms, made, worker)
    held = standing(study)
    winner = study.trials[number] if held and (number := held[-1][1].winner) is not None else None
    if winner and not burst_of(study, winner):
        return burst(study, winner)
    finalist_to_be = next_finalist(study)
    if finalist_to_be and (rounds := contest_for(study, finalist_to_be).rounds_within(study, costs, time_left)):
        return terms_for(study, finalist_to_be, rounds)
    if winner and held[-1][0].tests_headroom and (wanted := next_test(study, winner)):
        test = _check(study, "headroom", *wanted)
        return test if is_worth_testing(study, costs.job_s(study, test, launch=False)) else None
    return None


def under_way(study: Study) -> Confirmation | None:
    """The last confirmation, if it is undecided, and nothing that its terms rest on has changed."""
    if not study.confirmations or (last := study.confirmations[-1]).decision:
        return None
    unchanged = last.objective.asks_the_same(study.spec.objective) and last.asked == study.spec.rounds
    sides_stand = all(study.is_above_floor(study.trials[side]) for side in last.sides)
    return last if unchanged and sides_stand and last.trials == len(study.trials) else None


def _side(study: Study, terms: Confirmation, number: int, worker: str) -> Attempt:
    """Sides go first equally often, so that drift favours neither. The baseline's loads rise within one launch."""
    sides = [study.trials[side] for side in terms.sides]
    baselines = sorted((side for side in sides if side.baseline), key=lambda side: side.load)
    others = [side for side in sides if not side.baseline]
    order = [*reversed(others), *baselines] if number.bit_count() % 2 else [*baselines, *others]
    done = sittings(study, terms).get((number, study.spec.run, worker), {})
    side = next(side for side in order if side.number not in done)
    return replace(_check(study, "round", side, side.load), confirmation=terms.number, round=number)


def burst(study: Study, trial: Measurement) -> Attempt:
    """No burst repeats what the search found unsafe."""
    recommended = in_flight(study, trial)
    return _check(study, "burst", trial, recommended if weakness(study, trial.command) else max(BURST, recommended))


def _check(study: Study, purpose: Purpose, trial: Measurement, load: float) -> Attempt:
    return Attempt(
        purpose=purpose,
        command=study.exported(trial),
        load=load,
        settings=trial.settings,
        baseline=trial.baseline,
        run=study.spec.run,
    )
