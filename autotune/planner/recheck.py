"""The next step of `autotune check`: a study with no search, whose two trials are its confirmation's first round."""

import math
from dataclasses import replace

from autotune.core.confirmation import Confirmation
from autotune.core.measurement import Attempt, Measurement
from autotune.core.spec import Spec
from autotune.core.study import Study
from autotune.estimates.costs import Costs
from autotune.planner import confirmation
from autotune.runner.sizing import PILOT_IN_FLIGHT
from autotune.verdict.finalist import risk_left
from autotune.verdict.judge import burst_of
from autotune.verdict.recheck import conclude, decision_of, engines_gain, failure_of, rounds_of, terms_of
from autotune.verdict.standing import under_way


def next_step(study: Study, costs: Costs, worker: str) -> Spec | Confirmation | Attempt | None:
    terms = terms_of(study)
    if terms.conclusion:
        return None
    conclusion = conclude(study)
    step = None if conclusion else _to_conclusion(study, costs, worker)
    if rounds_of(study, terms.ours) and not failure_of(study, terms.ours):
        step = _with_old_engine(study, step)
    return step or replace(study.spec, recheck=replace(terms, conclusion=conclusion))


def _to_conclusion(study: Study, costs: Costs, worker: str) -> Confirmation | Attempt:
    terms, run = terms_of(study), study.spec.run
    sides = [side for side in (terms.theirs, terms.ours) if side and not failure_of(study, side)]
    if study.work is None:
        # The baseline gives the answers and the lengths that the recommendation is held to.
        load = study.traffic.at_most(sides[0].load, PILOT_IN_FLIGHT)
        return Attempt(command=sides[0].command, load=load, run=run)
    trials = []
    for side in sides:
        if not (trial := next((each for each in study.measured if each.point == side.point), None)):
            return replace(side, purpose="trial", settings=study.changes(side.command), run=run)
        trials.append(trial)
    if opened := under_way(study):
        return confirmation.step_within(study, opened, costs, worker, math.inf)
    if not decision_of(study):
        return _terms(study, trials[-1], trials[0] if len(trials) > 1 else None)
    if not burst_of(study, trials[-1]):
        return confirmation.burst(study, trials[-1])
    return replace(terms.ours, purpose="headroom", run=run)


def _terms(study: Study, ours: Measurement, theirs: Measurement | None) -> Confirmation:
    """The claim is the study's, so the check's own luck chooses nothing."""
    spec, claim = study.spec, terms_of(study).claim
    return Confirmation(
        number=len(study.confirmations),
        objective=spec.objective,
        metric=claim.metric,
        rounds=spec.rounds if theirs else 1,
        asked=spec.rounds,
        interim_analyses=spec.interim_analyses,
        risk=risk_left(study),
        trials=len(study.trials),
        finalist=ours.number,
        baseline=theirs.number if theirs else None,
        known=claim.gain,
    )


def _with_old_engine(study: Study, step: Confirmation | Attempt | None) -> Confirmation | Attempt | None:
    """It gets each round that the recommendation gets, and both get more until they are told apart."""
    terms, run = terms_of(study), study.spec.run
    if not terms.old or failure_of(study, terms.old) or engines_gain(study):
        return step
    if isinstance(step, Attempt) and step.purpose == "burst":
        return step
    ours, olds = (
        {each.round for each in rounds_of(study, side) if each.run == run} for side in (terms.ours, terms.old)
    )
    if ours - olds:
        return replace(terms.old, round=min(ours - olds), run=run)
    step = step or replace(terms.ours, round=max(ours, default=-1) + 1, run=run)
    # The two go first equally often.
    is_ours = isinstance(step, Attempt) and (step.purpose, step.point) == ("round", terms.ours.point)
    if isinstance(step, Attempt) and is_ours and step.round.bit_count() % 2 and step.round not in olds:
        return replace(terms.old, round=step.round, run=run)
    return step
