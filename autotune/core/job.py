"""What the planner hands to a worker. It is plain data."""

from dataclasses import dataclass

from autotune.core.measurement import Attempt
from autotune.core.objective import Objective
from autotune.core.spec import Spec
from autotune.core.work import Work
from autotune.replay.answers import Drift


@dataclass(frozen=True)
class Rival:
    """A feasible trial at the same load."""

    number: int
    latency: float
    finishes: tuple[float, ...]
    """When each of its requests ended, in order."""
    kept_up: bool


@dataclass(frozen=True)
class StopRule:
    """When a running trial is not worth finishing."""

    objective: Objective
    rivals: tuple[Rival, ...]
    most_running: float
    """Requests beyond this many only queue."""


@dataclass(frozen=True, kw_only=True)
class Job:
    attempt: Attempt
    spec: Spec
    work: Work | None
    """None makes it the pilot, which fixes the work and measures no trial."""
    host: Attempt | None
    """The launch to make for it. None uses the worker's running engine."""
    subclass: bool = False
    """Whether that launch loads the scheduler subclass, so that its limits can be lowered."""
    alone: bool = False
    """Whether no other launch may run beside it."""
    stagger_s: float = 0
    """For how long its start keeps the host's other launches from starting."""
    check_quality: bool = False
    known_drift: Drift | None = None
    """That of the same changes in an earlier trial, which spares the check."""
    stop: StopRule | None = None
    burst_s: float | None = None
    time_left_s: float | None = None
