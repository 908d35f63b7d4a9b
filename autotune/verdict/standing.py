"""Which stored decisions still hold, and which trials are still in the running."""

from autotune.core.confirmation import Confirmation, Decision
from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.space import every_setting, size
from autotune.verdict.answers import is_unchecked
from autotune.verdict.exclusions import is_barred
from autotune.verdict.front import choose, eligible, nearest_miss
from autotune.verdict.goals import goal_of

Decided = tuple[Confirmation, Decision]

# A larger space is not walked just to count it.
_COUNTED_WHOLE = 4096


def decided(study: Study) -> list[Decided]:
    """Those that answer today's objective, the latest last."""
    objective = study.spec.objective
    return [
        (each, each.decision)
        for each in study.confirmations
        if each.decision and each.objective.asks_the_same(objective)
    ]


def standing(study: Study) -> list[Decided]:
    """Those whose winner nothing has discredited since. A better trial does not: only rounds can beat it."""
    return [(terms, decision) for terms, decision in decided(study) if _holds(study, decision)]


def _holds(study: Study, decision: Decision) -> bool:
    if decision.winner is None or is_barred(study, winner := study.trials[decision.winner]):
        return False
    if is_unchecked(study, winner):
        return False
    if decision.finding == "baseline unfit" and not decision.theirs and baseline_point(study):
        return False
    return study.is_above_floor(winner) and all(study.counts(study.checks[number]) for number in decision.ours)


def contenders(study: Study) -> list[Measurement]:
    """The feasible trials that no confirmation has turned down."""
    fallen = {terms.finalist for terms, decision in decided(study) if decision.finding in ("rejected", "simpler")}
    trials = eligible(study, study.feasible)
    return [trial for trial in trials if trial.number not in fallen and not is_barred(study, trial)]


def baseline_point(study: Study) -> Measurement | None:
    """The baseline at the load that suits it best, even if that misses the limits."""
    own = [trial for trial in study.measured if trial.baseline and not is_barred(study, trial)]
    return choose(study, [trial for trial in own if study.is_feasible(trial)]) or nearest_miss(study, own)


def todays_point(study: Study) -> Measurement | None:
    """The baseline at the load that the user runs it with, if they have said so, and it bears that."""
    own = (trial for trial in study.measured if trial.baseline and trial.load == study.own_load)
    return next((trial for trial in own if not is_barred(study, trial)), None)


def compared_with(study: Study, trial: Measurement) -> Measurement | None:
    """The baseline's trial that a gain of this one is stated over."""
    if today := todays_point(study):
        return None if today is trial else today
    return None if trial.baseline else baseline_point(study)


def untried(study: Study) -> int | None:
    """How many settings of the space have no trial. None until the space is known."""
    if study.work is None:
        return None
    space, tried = study.work.space, study.by_command.keys() | {study.spec.baseline.key}
    if size(space) > _COUNTED_WHOLE:
        return max(0, size(space) - len(tried) + 1)
    return len({study.command_for(settings).key for settings in every_setting(space)} - tried)


def has_answer(study: Study) -> bool:
    """Whether any alternative to the baseline was measured, or none can be. A job tries only what pays."""
    return bool(study.spec.job) or any(not trial.baseline for trial in compared(study)) or untried(study) == 0


def compared(study: Study) -> list[Measurement]:
    """The trials that ran, at a load that can tell settings apart."""
    return goal_of(study).telling([trial for trial in study.counted if trial.state in ("complete", "stopped")])


def under_way(study: Study) -> Confirmation | None:
    """The last confirmation, if it is undecided, and nothing that its terms rest on has changed."""
    if not study.confirmations or (last := study.confirmations[-1]).decision:
        return None
    unchanged = last.objective.asks_the_same(study.spec.objective) and last.asked == study.spec.rounds
    sides_stand = all(study.is_above_floor(study.trials[side]) for side in last.sides)
    return last if unchanged and sides_stand and last.trials == len(study.trials) else None
