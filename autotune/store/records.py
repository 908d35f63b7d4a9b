"""What is stored, as plain values. A field that is added later needs a default, so old files still load."""

from dataclasses import dataclass
from typing import Literal

from autotune.engine.command import ServeCommand, Settings
from autotune.engine.logs import Facts
from autotune.runner.outcome import Outcome

Purpose = Literal["search", "confirmation"]


@dataclass(frozen=True)
class Trial:
    number: int
    settings: Settings
    """The tuned flags that the command sets. The baseline may leave them to the engine."""
    command: ServeCommand
    load: int | float
    outcome: Outcome
    baseline: bool = False
    launch: int | None = None
    live: bool = False
    """Whether the limits were lowered in a running engine, so that this command was never launched."""


@dataclass(frozen=True)
class Check:
    """A measurement of the confirmation: one side of a round, or a burst."""

    kind: Literal["round", "burst"]
    command: ServeCommand
    load: int | float
    outcome: Outcome
    contest: str = ""
    round: int = 0
    launch: int | None = None


@dataclass(frozen=True)
class LaunchRecord:
    """Written before the engine starts and before each pass, so that a frozen host leaves its cause."""

    number: int
    command: ServeCommand
    purpose: Purpose
    boot_id: str
    identity: str
    floor: int
    started: float
    """Seconds since the epoch."""
    attempt: Trial | Check | None = None
    """What to record if the run dies now."""
    seconds: float = 0
    start_s: float | None = None
    facts: Facts | None = None
    limits: dict[str, int] | None = None
    """The batch limits that the engine resolved, if the scheduler subclass reported them."""
    memory: tuple[tuple[float, int], ...] = ()
    """Seconds since the start, and the lowest available bytes."""
    ended: bool = False
    reason: str | None = None
    seat: str = ""
    """Where it ran, if the study had several places."""
    node: str = ""
    """The host name of a Ray node, whose boot id this launch has."""
