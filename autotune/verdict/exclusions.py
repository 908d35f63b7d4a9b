"""What failures rule out. Each rules out only what it proves."""

import math
from collections.abc import Iterable

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.memory import as_demanding, breaks_bound
from autotune.engine.rules import answer_changes
from autotune.replay.drift import Drift


def culprit(study: Study, mishap: Measurement) -> ServeCommand:
    """Memory belongs to the command that was launched, whatever limits it was running under."""
    if mishap.live and mishap.state == "unsafe" and mishap.launch is not None:
        return study.launches[mishap.launch].command
    return mishap.command


def ruled_out(study: Study, command: ServeCommand, load: float, by: Iterable[Measurement] | None = None) -> str | None:
    """Why the command is not worth running at this load."""
    for mishap in study.mishaps if by is None else by:
        failure = mishap.failure
        assert failure
        failed = culprit(study, mishap)
        which = f"trial {mishap.number}" if mishap.purpose == "trial" else "the confirmation"
        if failure.bound and breaks_bound(command, failure.bound, failed):
            value = command.get(failure.bound.flag) or "left to it"
            return f"The engine showed in {which} that {failure.bound.flag} cannot be {value}."
        in_burst = mishap.purpose == "burst"
        if not (failure.at_start or in_burst or load >= mishap.load):
            continue
        when = "at start-up" if failure.at_start else "in a burst" if in_burst else f"at load {mishap.load:g}"
        if failure.state == "unsafe" and as_demanding(command, failed):
            return f"It needs at least as much memory as the launch of {which}, which was unsafe {when}."
        if command.key == failed.key:
            return f"The engine failed with these settings {when}, in {which}."
    return None


def is_barred(study: Study, trial: Measurement) -> bool:
    """Whether a confirmation has shown that this complete trial cannot be relied on."""
    checks = (mishap for mishap in study.mishaps if mishap.purpose != "trial")
    return bool(ruled_out(study, trial.command, trial.load, checks))


def weakness(study: Study, command: ServeCommand) -> str | None:
    """Why the command is known not to survive every load."""
    return ruled_out(study, command, math.inf)


def known_drifts(study: Study) -> dict[str, Drift]:
    """By the changes that caused them."""
    drifts = ((trial.command, trial.observed and trial.observed.drift) for trial in study.trials)
    return {answer_changes(command, study.spec.baseline): drift for command, drift in drifts if drift}
