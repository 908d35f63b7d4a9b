"""Who is confirmed next, against whom, and at what risk of a false claim."""

import math
from dataclasses import replace

from autotune.core.confirmation import DEFAULT_ROUNDS, FIRST_RISK, LATER_RISK, Confirmation, Decision
from autotune.core.measurement import Measurement
from autotune.core.objective import NEAR_BEST
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.live import SEQS
from autotune.verdict.analysis import holds_throughput
from autotune.verdict.exclusions import is_barred, weakness
from autotune.verdict.front import choose, lead, why_off_front
from autotune.verdict.goals import CLEAR_LEAD, SLIGHT_LEAD, goal_of
from autotune.verdict.rounds import is_dear
from autotune.verdict.standing import (
    baseline_point,
    compared_with,
    contenders,
    decided,
    has_answer,
    standing,
    todays_point,
)

_MOST_FALLEN = 5


def next_finalist(study: Study) -> Measurement | None:
    if not study.spec.rounds or not has_answer(study):
        return None
    past, held = decided(study), standing(study)
    if held and study.spec.rounds > held[-1][0].asked and _is_open_to_proof(held[-1][1]):
        return study.trials[held[-1][0].finalist]
    spent = {terms.finalist for terms, decision in past if decision.finding == "not better"}
    spent |= {terms.finalist for terms, _ in held}
    pool = [trial for trial in contenders(study) if trial.number not in spent]
    fallen = sum(decision.winner is None and terms.trials >= study.spec.retried.trials for terms, decision in past)
    alternatives = [trial for trial in pool if not trial.baseline]
    best = best_of(study, alternatives) if fallen < _MOST_FALLEN else None
    if not held:
        own = choose(study, [trial for trial in pool if trial.baseline])
        if own and (today := todays_point(study)) in pool and today and not _leads_enough(study, own, today):
            own = today
        return best if best and (is_worth_rounds(study, best) or not own) else own
    terms, decision = held[-1]
    assert decision.winner is not None
    if best and terms.spares_rounds and best.number < terms.trials and not study.spec.interim_analyses:
        # The rounds that were spared have now been asked for.
        return best
    least = goal_of(study).to_unseat([study.checks[number].result for number in decision.ours], terms.metric)
    if not best or lead(study, best, study.trials[decision.winner])[1] < least:
        return None
    # The winner's own trial may have been an unlucky one. Its rounds had other requests, so they only veto.
    if all(lead(study, best, study.checks[number])[1] < 1 / CLEAR_LEAD for number in decision.ours):
        return None
    # A finalist that proved nothing may have been the lucky one, so the runner-up gets a turn. No third does.
    is_runner_up = decision.finding in ("no gain", "load") and len(held) == 1
    return best if is_runner_up or best.number >= terms.trials else None


def is_worth_rounds(study: Study, trial: Measurement) -> bool:
    """Dear rounds are not spent on a trial that is like the baseline's, unless a number of them was asked for."""
    baseline = baseline_point(study)
    if study.seeks_capacity:
        return not (baseline and study.is_feasible(baseline))
    if not (study.spec.interim_analyses and baseline and study.is_feasible(baseline) and is_dear(study, baseline)):
        return True
    same_load = [each for each in study.feasible if each.baseline and each.load == trial.load]
    return all(_leads_enough(study, trial, each) for each in (baseline, *same_load))


def _leads_enough(study: Study, trial: Measurement, baseline: Measurement) -> bool:
    metric, factor = lead(study, trial, baseline)
    if metric == "throughput":
        return factor > 1 + NEAR_BEST
    return factor > SLIGHT_LEAD and goal_of(study).keeps_throughput(trial, baseline)


def best_of(study: Study, trials: list[Measurement]) -> Measurement | None:
    """The best, less any change whose removal the trials can hardly tell."""
    trials = [trial for trial in trials if not why_off_front(study, trial)] or trials
    if study.spec.rounds:
        trials = [trial for trial in trials if not weakness(study, trial.command)] or trials
    best = simplest = choose(study, trials)
    if best is None or simplest is None:
        return best
    by_point = {trial.point: trial for trial in trials}
    least = goal_of(study).least_lead
    own = by_point.get((study.spec.baseline.key, best.load))
    if study.seeks_capacity and own and lead(study, best, own)[1] <= least:
        return own
    while True:
        simpler = [by_point.get((command.key, best.load)) for command in less_one_change(study, simplest.command)]
        leads = {each.number: lead(study, best, each)[1] for each in simpler if each}
        if not leads or min(leads.values()) > least:
            return simplest
        simplest = study.trials[min(leads, key=leads.__getitem__)]


def less_one_change(study: Study, command: ServeCommand) -> list[ServeCommand]:
    changes = study.changes(command)
    simpler = (study.command_for({name: value for name, value in changes.items() if name != out}) for out in changes)
    return [each for each in simpler if len(study.changes(each)) < len(changes)]


def terms_for(study: Study, finalist: Measurement, rounds: int) -> Confirmation:
    """Everything is fixed before the first round, so that no choice can follow its luck."""
    spec, held = study.spec, standing(study)
    baseline, incumbent = compared_with(study, finalist), None

    def usable(command: ServeCommand) -> list[Measurement]:
        own = (trial for trial in study.by_command.get(command.key, ()) if trial.load == finalist.load)
        return [
            trial for trial in own if not trial.failure and study.is_above_floor(trial) and not is_barred(study, trial)
        ]

    if held and baseline and (number := held[-1][1].winner) not in (None, finalist.number):
        winner = study.trials[number or 0]
        # For capacity, all sides run at one load.
        for side in usable(winner.command)[:1] if study.seeks_capacity else [winner]:
            if side.baseline and not todays_point(study):
                baseline = side
            elif held[-1][1].finding != "unproven" and side not in (finalist, baseline):
                incumbent = side.number
    objective = replace(spec.objective, latency=goal_of(study).axis(baseline or finalist))
    control = usable(spec.baseline) if baseline and not finalist.baseline and needs_control(study, finalist) else []
    return Confirmation(
        number=len(study.confirmations),
        objective=objective,
        metric=lead(study, finalist, baseline or finalist)[0],
        # With nothing to compare, one round on fresh requests shows that the figures hold.
        rounds=rounds if baseline else 1,
        asked=spec.rounds,
        interim_analyses=spec.interim_analyses and rounds == DEFAULT_ROUNDS and baseline is not None,
        risk=risk_left(study),
        trials=len(study.trials),
        finalist=finalist.number,
        baseline=baseline.number if baseline else None,
        control=control[0].number if control else None,
        incumbent=incumbent,
        spares_rounds=finalist.baseline and spec.interim_analyses,
        tests_headroom=spec.traffic.is_recorded or (objective.wants_max_load and not study.is_batch_job),
    )


def risk_left(study: Study) -> float:
    """Each test that could have claimed a gain, and did not, has used up its share."""
    looked = {check.confirmation for check in study.checks if check.round and check.purpose == "round"}
    tests = sum(
        each.decision.finding in ("no gain", "load", "not better") and each.rounds > 1
        if each.decision
        else each.number in looked
        for each in study.confirmations
    )
    return LATER_RISK / 2**tests if tests else FIRST_RISK


def _is_open_to_proof(decision: Decision) -> bool:
    return decision.finding in ("no gain", "load", "unproven") or not holds_throughput(decision)


def needs_control(study: Study, trial: Measurement) -> bool:
    """Whether the trial's load could explain its lead.

    Where the baseline had its pick of the loads, a lower one adds no throughput, nor a higher one that only queues.
    """
    if not (baseline := todays_point(study) or baseline_point(study)):
        return True
    had_its_pick = study.work and study.work.ladder and baseline is baseline_point(study)
    metric, factor = lead(study, trial, baseline)
    if not (had_its_pick and study.is_feasible(baseline) and metric == "throughput"):
        return trial.load != baseline.load
    use = baseline.result.engine
    is_full = baseline.load >= (baseline.command.number(SEQS) or math.inf) or (use and use.is_full)
    return trial.load > baseline.load and not (is_full and factor > CLEAR_LEAD and not study.traffic.has_arrivals)


def can_be_compared(study: Study, trial: Measurement) -> bool:
    """Whether it is known how the baseline does at the trial's load, if only that it fails."""
    own = (each for each in study.counted if each.baseline)
    return (bool(baseline_point(study)) and not needs_control(study, trial)) or any(
        each.load == trial.load or (each.failure and each.failure.at_start) for each in own
    )
