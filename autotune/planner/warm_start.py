"""How the search uses what earlier studies learnt."""

from dataclasses import replace

from autotune.core.confirmation import Confirmation
from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt, Measurement
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.memory import as_demanding
from autotune.planner.answers import is_natural
from autotune.verdict.answers import is_unchecked
from autotune.verdict.former import former_answer, former_winner, is_as_before
from autotune.verdict.standing import baseline_point


def is_foretold(study: Study, command: ServeCommand) -> bool:
    """Whether it is one side of the comparison that won before. Then it gets a real launch, to count as a round."""
    if not (answer := former_answer(study)) or not study.spec.rounds or answer.key in study.by_command:
        return False
    return command.key in (study.spec.baseline.key, answer.key)


def with_known_gain(study: Study, terms: Confirmation) -> Confirmation:
    winner, answer = study.spec.warm_start.winner, former_answer(study)
    is_foreseen = answer and not terms.number and study.trials[terms.finalist].command.key == answer.key
    return (
        replace(terms, known=winner.gain)
        if is_foreseen and winner and winner.gain and winner.gain.metric == terms.metric
        else terms
    )


def early_burst(study: Study, engine: LaunchRecord | None) -> Measurement | None:
    """The trial of a command that was kept before, while its real launch is still there to take the burst."""
    baseline = baseline_point(study)
    if not (baseline and engine and engine.is_plain(baseline.command) and study.spec.rounds and is_as_before(study)):
        return None
    has_had_one = any(check.purpose == "burst" for check in study.checks)
    return None if has_had_one or former_winner(study) or study.seeks_capacity else baseline


def was_unsafe(study: Study, trial: Attempt) -> str | None:
    """No earlier study may decide that the baseline fails, so it is spared only the loads that nobody asked for."""
    is_searched = bool(study.work and study.work.ladder) and trial.load > min(study.loads, default=0)
    for each in study.spec.warm_start.unsafe:
        applies = not trial.baseline or (is_searched and each.load > 0)
        if applies and trial.load >= each.load and as_demanding(trial.command, each.command):
            return f"It needs at least as much memory as a launch that was unsafe in the study {each.study}."
    return None


def as_first_round(study: Study, terms: Confirmation, side: Attempt, worker: str) -> Measurement | None:
    """The side's trial. No luck has chosen a winner that was named beforehand, so its real launch is a fair round."""
    answer, trials = former_answer(study), [study.trials[number] for number in terms.sides]
    if terms.number or side.round:
        return None
    if not (study.spec.recheck or (answer and trials[-1].command.key == answer.key)):
        return None
    if any(trial.natural != is_natural(study, side) or is_unchecked(study, trial) for trial in trials):
        return None
    for trial in trials:
        launch = study.launches[trial.launch or 0]
        if not launch.is_plain(trial.command) or (trial.run, launch.worker) != (study.spec.run, worker):
            return None
    trial = next(each for each in trials if each.point == side.point)
    return replace(trial, purpose="round", confirmation=terms.number)
