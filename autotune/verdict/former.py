"""The verdict of an earlier study, and whether this one bears it out."""

from autotune.core.objective import NEAR_BEST
from autotune.core.study import Study
from autotune.engine.command import ServeCommand, Settings, Value, same
from autotune.verdict.front import lead
from autotune.verdict.standing import baseline_point

# One trial of each side can differ from their rounds by this factor, with nothing changed.
_AS_BEFORE = 1.15


def former_winner(study: Study) -> Settings | None:
    """Its changes, as far as this study may make them."""
    if not (winner := study.spec.warm_start.winner):
        return None
    if not (work := study.work):
        return winner.settings

    def is_allowed(name: str, value: Value) -> bool:
        is_listed = any(same(value, each) for each in (work.space | work.parameters).get(name, ()))
        return is_listed or (name in work.space and not study.spec.space and study.spec.chooses_parameters)

    return {name: value for name, value in winner.settings.items() if is_allowed(name, value)}


def is_as_before(study: Study) -> bool:
    """Whether the former winner leads the baseline as it did, so that what lost to it then is unlikely to win now."""
    winner, answer, baseline = study.spec.warm_start.winner, former_answer(study), baseline_point(study)
    if not (winner and answer and baseline):
        return False
    leads = [lead(study, trial, baseline)[1] for trial in study.feasible if trial.command.key == answer.key]
    if not study.is_feasible(baseline) or not winner.settings:
        return bool(leads)
    return any(each > max(winner.gain.ratio / _AS_BEFORE if winner.gain else 1, 1 + NEAR_BEST) for each in leads)


def was_beaten(study: Study, name: str, value: Value) -> bool:
    winner = study.spec.warm_start.winner
    return bool(winner and any(same(value, each) for each in winner.beaten.get(name, ())) and is_as_before(study))


def former_answer(study: Study) -> ServeCommand | None:
    """The command that was confirmed for this very question, if this study may have all of it."""
    winner = study.spec.warm_start.winner
    is_whole = winner and winner.is_answer and former_winner(study) == winner.settings
    return study.command_for(winner.settings) if winner and is_whole else None
