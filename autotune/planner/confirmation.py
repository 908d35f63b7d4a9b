"""The next step of the confirmation: open one, measure a side, decide, burst, test the highest load."""

from dataclasses import replace

from autotune.core.confirmation import Confirmation
from autotune.core.measurement import Attempt, Measurement, Purpose
from autotune.core.study import Study
from autotune.estimates.contest import contest_for, contest_of
from autotune.estimates.costs import BURST, Costs
from autotune.planner.launches import may_open_rounds
from autotune.planner.load_search import is_worth_testing, next_test
from autotune.planner.warm_start import as_first_round
from autotune.verdict.answers import is_unchecked
from autotune.verdict.decision import decide
from autotune.verdict.exclusions import weakness
from autotune.verdict.finalist import best_of, can_be_compared, next_finalist, terms_for
from autotune.verdict.judge import burst_of, in_flight
from autotune.verdict.rounds import sittings, whole_rounds
from autotune.verdict.standing import contenders, standing, under_way


def next_step(study: Study, costs: Costs, worker: str, time_left: float) -> Confirmation | Attempt | None:
    """An attempt that is a trial asks for the baseline at the finalist's load, which the search did not reach."""
    if study.spec.rounds and (terms := under_way(study)):
        return step_within(study, terms, costs, worker, time_left)
    held = standing(study)
    winner = study.trials[number] if held and (number := held[-1][1].winner) is not None else None
    if study.spec.rounds and winner and not burst_of(study, winner):
        return burst(study, winner)
    finalist = next_finalist(study)
    if finalist and (rounds := contest_for(study, finalist).rounds_within(study, costs, time_left)):
        if finalist.baseline or can_be_compared(study, finalist):
            return terms_for(study, finalist, rounds)
        return Attempt(command=study.spec.baseline, load=finalist.load, baseline=True)
    if study.spec.rounds and winner and held[-1][0].tests_headroom and (wanted := next_test(study, winner)):
        test = _check(study, "headroom", *wanted)
        return test if is_worth_testing(study, costs.job_s(study, test, launch=False)) else None
    # With no rounds, the best trial is recommended as it is, but not unchecked.
    leader = None if winner else best_of(study, contenders(study))
    return _check(study, "answers", leader, leader.load) if leader and is_unchecked(study, leader) else None


def step_within(
    study: Study, terms: Confirmation, costs: Costs, worker: str, time_left: float
) -> Confirmation | Attempt:
    """Of an undecided confirmation: its decision, the burst, or a side of a round."""
    made = len(whole_rounds(study, terms))
    # A second analysis counts only when it is whole, and must leave time for the winner's burst.
    rounds_s = (2 * terms.rounds - made) * contest_of(study, terms).round_s(study, costs)
    rest_s = rounds_s + costs.launch_s(study) + costs.burst_s(study)
    if decision := decide(study, terms, may_extend=rest_s <= time_left):
        return replace(terms, decision=decision)
    finalist = study.trials[terms.finalist]
    # The burst comes as soon as a round leaves its engine running, so a finalist that cannot take it falls early.
    engine, opens = study.engine_of(worker), _finalist_opens(study, terms, worker)
    if made and not burst_of(study, finalist) and (not opens or (engine and engine.is_plain(finalist.command))):
        return burst(study, finalist)
    side = _side(study, terms, made, worker, opens)
    return as_first_round(study, terms, side, worker) or side


def _finalist_opens(study: Study, terms: Confirmation, worker: str) -> bool:
    """It goes first if its launch is still running."""
    finalist = study.trials[terms.finalist]
    if first := next((each for each in study.checks if each.confirmation == terms.number), None):
        return first.point == finalist.point
    return may_open_rounds(study, study.engine_of(worker), finalist.command)


def _side(study: Study, terms: Confirmation, number: int, worker: str, finalist_opens: bool) -> Attempt:
    """Sides go first equally often, so that drift favours neither. The baseline's loads rise within one launch."""
    sides = [study.trials[side] for side in terms.sides]
    baselines = sorted((side for side in sides if side.baseline), key=lambda side: side.load)
    others = [side for side in sides if not side.baseline]
    is_reversed = bool(number.bit_count() % 2) != finalist_opens
    order = [*reversed(others), *baselines] if is_reversed else [*baselines, *others]
    done = sittings(study, terms).get((number, study.spec.run, worker), {})
    side = next(side for side in order if side.number not in done)
    return replace(_check(study, "round", side, side.load), confirmation=terms.number, round=number)


def burst(study: Study, trial: Measurement) -> Attempt:
    """No burst repeats what the search found unsafe."""
    least = study.spec.recheck.burst if study.spec.recheck else 0 if weakness(study, trial.command) else BURST
    return _check(study, "burst", trial, max(least or 0, in_flight(study, trial)))


def _check(study: Study, purpose: Purpose, trial: Measurement, load: float) -> Attempt:
    return Attempt(
        purpose=purpose,
        command=study.exported(trial),
        load=load,
        settings=trial.settings,
        baseline=trial.baseline,
        run=study.spec.run,
    )
