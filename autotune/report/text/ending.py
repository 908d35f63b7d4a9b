"""Whether a study came to its end, and how much of its space it covered."""

import math
from dataclasses import dataclass
from typing import Literal

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.report.text.advice import how_to_resume
from autotune.units import count, format_duration
from autotune.verdict.finalist import next_finalist
from autotune.verdict.judge import judge
from autotune.verdict.standing import under_way, untried

State = Literal["running", "killed", "interrupted", "error", "out of budget", "out of trials", "finished"]

_STORED: dict[str, State] = {
    "open": "killed",
    "interrupted": "interrupted",
    "error": "error",
    "budget": "out of budget",
    "trials": "out of trials",
    "finished": "finished",
}


@dataclass(frozen=True)
class Ending:
    state: State
    text: str
    """Empty for a study that finished."""


def ending(study: Study, running: bool) -> Ending:
    stored, spec = study.as_stored(), study.spec
    state = "running" if running else state_of(study)
    if state == "finished":
        return Ending(state, "")
    what, resume = {
        "running": ("The study is still running, so its verdict may change.", ""),
        "killed": (
            f"The study was cut short{_during(stored)}: autotune was killed, or the machine went down.",
            how_to_resume(study),
        ),
        "interrupted": (f"The study was interrupted{_during(stored)}.", how_to_resume(study)),
        "error": (f"An error ended the study{_during(stored)}.", how_to_resume(study)),
        "out of budget": (
            f"The budget of {format_duration(spec.budget_s or 0)} could not hold the rest, so the study ended "
            f"unfinished after {format_duration(study.spent_s)}.",
            how_to_resume(study, "a larger --budget"),
        ),
        "out of trials": (f"The study used up its --trials {spec.trials}.", how_to_resume(study, "more --trials")),
    }[state]
    return Ending(state, " ".join(filter(None, (what, coverage(study), resume))))


def coverage(study: Study) -> str:
    if study.spec.job:
        return ""
    if (left := untried(study)) is None:
        return "The settings to search were not chosen yet."
    ran = len({trial.command.key for trial in study.counted if trial.launch is not None and not trial.baseline})
    rest = f"{left:,} untried" if left else "none untried"
    return f"The search tried {count(ran, 'setting')} beside your command, and has {rest} in its space."


def state_of(study: Study) -> State:
    """How its latest run ended, if none is under way."""
    # Other limits can leave a finished study with work to do. That is no interruption.
    return _STORED[study.spec.ending] if study.spec.ending else _inferred(study.as_stored())


def _inferred(study: Study) -> State:
    """For the formats that did not store it."""
    spec, verdict = study.spec, judge(study)
    if study.activity or any(not launch.ended for launch in study.launches):
        return "killed"
    is_spent = bool(spec.trials and study.trials_used >= spec.trials and untried(study))
    latest = [*study.trials[-1:], *study.checks[-1:]]
    # A later run that found nothing to do leaves the interrupted launch as the last one.
    had_nothing_to_do = all(each.run < spec.run for each in latest) and (is_spent or (verdict and verdict.confirmed))
    if not study.trials or (_lost_last_launch(study) and not had_nothing_to_do):
        return "interrupted"
    has_more_to_do = verdict and (verdict.answer == "no answer yet" or under_way(study) or next_finalist(study))
    ran_out = any(each.failure and each.failure.cause == "budget" and each.run == spec.run for each in latest)
    if spec.budget_s and (ran_out or (study.spent_s >= spec.budget_s and untried(study))):
        return "out of budget"
    if is_spent:
        return "out of trials"
    if has_more_to_do:
        return "interrupted" if _had_time_to_spare(study) else "out of budget"
    return "finished"


def _had_time_to_spare(study: Study) -> bool:
    """For one more launch, two for each round, and the burst's."""
    longest_s = max((launch.seconds for launch in study.launches), default=0)
    return (study.spec.budget_s or math.inf) - study.spent_s > (2 + 2 * study.spec.rounds) * longest_s


def _lost_last_launch(study: Study) -> bool:
    """Whether it was ended from outside, which is when no failure of its own explains its end."""
    # With several workers, that may have hit an earlier launch than the last.
    if study.trials[-1].run == study.spec.run and _was_cut_off(study.trials[-1]):
        return True
    if not study.launches or not (last := study.launches[-1]).reason or last.not_live:
        return False
    own = [each for each in (*study.trials, *study.checks) if each.launch == last.number]
    return not own or own[-1].state in ("complete", "stopped") or _was_cut_off(own[-1])


def _was_cut_off(measurement: Measurement) -> bool:
    return bool(measurement.failure and measurement.failure.cause == "run ended")


def _during(study: Study) -> str:
    if study.spec.job:
        return " during the job"
    if study.work is None:
        return " before its first trial"
    is_confirming = under_way(study) or (study.launches and study.launches[-1].purpose == "confirmation")
    return " during the confirmation" if is_confirming else " during the search"
