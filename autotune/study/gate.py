"""The quality gate: with --allow-lossy, each kind of engine must answer nearly as the baseline does."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.engine.command import ServeCommand, Settings, describe_settings
from autotune.engine.live import LIVE_FLAGS
from autotune.engine.rules import is_lossy
from autotune.errors import InputError
from autotune.replay.answers import Drift, NoAnswer, compare
from autotune.replay.calls import Call
from autotune.runner.outcome import Aborted, Outcome
from autotune.study.record import Record
from autotune.study.spec import Reference

if TYPE_CHECKING:
    from autotune.runner.launch import Launch

_IN_FLIGHT = 4


def lossy_changes(command: ServeCommand, baseline: ServeCommand) -> Settings:
    return {name: value for name, value in sorted(command.changes_from(baseline).items()) if is_lossy(name, value)}


def flavour(command: ServeCommand, baseline: ServeCommand) -> str:
    """Equal for commands that share one check: the lossy changes, or else all but those of the batch limits."""
    changes = lossy_changes(command, baseline) or command.without(*LIVE_FLAGS).changes_from(
        baseline.without(*LIVE_FLAGS)
    )
    return describe_settings(dict(sorted(changes.items())))


def known_drifts(record: Record) -> dict[str, Drift]:
    baseline = record.spec.baseline
    return {flavour(each.command, baseline): each.outcome.drift for each in record.trials if each.outcome.drift}


def take_reference(launch: "Launch", calls: Sequence[Call], in_flight: int) -> Reference:
    """The answers twice, in a batch and alone, since rounding depends on the shape of the batch."""
    try:
        answers, again = launch.answers(calls, min(in_flight, _IN_FLIGHT)), launch.answers(calls, 1)
    except NoAnswer as error:
        raise InputError(
            f"The quality of answers cannot be checked: {error}.",
            "Remove --allow-lossy, or what keeps the baseline from giving log-probabilities, such as --max-logprobs.",
        ) from None
    return Reference(tuple(answers), compare(answers, again).distance)


def measure_drift(launch: "Launch", calls: Sequence[Call], in_flight: int, reference: Reference) -> Drift:
    try:
        return compare(reference.answers, launch.answers(calls, min(in_flight, _IN_FLIGHT)), reference.noise)
    except NoAnswer as error:
        raise Aborted(Outcome("failed", f"Its quality cannot be checked: {error}.", at_start=True)) from None
