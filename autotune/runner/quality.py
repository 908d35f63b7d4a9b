"""The quality gate: with --allow-lossy, each kind of engine must answer nearly as the baseline does."""

from collections.abc import Sequence

from autotune.core.outcome import Failure
from autotune.core.work import Reference
from autotune.errors import InputError
from autotune.replay.answers import Drift, NoAnswer, compare
from autotune.replay.calls import Call
from autotune.runner.aborted import Aborted
from autotune.runner.launch import Launch

_IN_FLIGHT = 4


def take_reference(launch: Launch, calls: Sequence[Call], in_flight: int) -> Reference:
    """The answers twice, in a batch and alone, since rounding depends on the shape of the batch."""
    try:
        answers, again = launch.answers(calls, min(in_flight, _IN_FLIGHT)), launch.answers(calls, 1)
    except NoAnswer as error:
        raise InputError(
            f"The quality of answers cannot be checked: {error}.",
            "Remove --allow-lossy, or what keeps the baseline from giving log-probabilities, such as --max-logprobs.",
        ) from None
    return Reference(tuple(answers), compare(answers, again).distance)


def measure_drift(launch: Launch, calls: Sequence[Call], in_flight: int, reference: Reference) -> Drift:
    try:
        return compare(reference.answers, launch.answers(calls, min(in_flight, _IN_FLIGHT)), reference.noise)
    except NoAnswer as error:
        raise Aborted(Failure("failed", "refused", f"Its quality cannot be checked: {error}.", at_start=True)) from None
