"""Measures sessions that are under way on a launch."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from autotune.core.job import StopRule
from autotune.core.outcome import Outcome, Result
from autotune.replay.calls import Call, Slot
from autotune.replay.load import Load
from autotune.replay.metrics import Metrics, SessionTimes, spread
from autotune.replay.sessions import sessions_of
from autotune.runner.calls import must_complete
from autotune.runner.launch import Launch

_PRIMERS_IN_FLIGHT = 2


def measure_sessions(
    launch: Launch,
    primers: Sequence[Call],
    calls: Sequence[Call],
    load: Load,
    stop: StopRule | None,
    sample: Sequence[Slot],
) -> Outcome:
    """The primers have a pass of their own, so that they count in no figure."""
    salt = secrets.token_hex(8)
    if primers:
        must_complete(launch, [replace(call, salt=salt) for call in primers], _PRIMERS_IN_FLIGHT)
    outcome = launch.measure([replace(call, salt=salt) for call in calls], load, None, stop)
    if isinstance(outcome, Result):
        return replace(outcome, metrics=replace(outcome.metrics, sessions=_projected(outcome.metrics, sample)))
    return outcome


def _projected(metrics: Metrics, sample: Sequence[Slot]) -> SessionTimes:
    """Only short sessions are seen whole, so each of the sample is timed at the pace that the turns had."""

    def answer_s(turn: Slot) -> float:
        return (metrics.ttft.mean or 0) + (metrics.tpot.mean or 0) * ((turn.output_tokens or 1) - 1)

    seconds = [session.seconds for session in sessions_of(sample, answer_s)]
    return SessionTimes(len(seconds), spread(seconds), projected=True)
