"""How a measurement ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from autotune.engine.logs import Bound
from autotune.guard.gpu import GpuUse
from autotune.replay.answers import Drift
from autotune.replay.metrics import Metrics, Timing
from autotune.replay.watch import EngineUse

State = Literal["complete", "unsafe", "failed", "invalid", "stopped", "interrupted"]


@dataclass(frozen=True)
class Outcome:
    state: State
    reason: str | None = None
    """One sentence, for every state but `complete`."""
    at_start: bool = False
    """Whether it ended before any load was applied, so that no load can do better."""
    metrics: Metrics | None = None
    engine: EngineUse | None = None
    gpu: GpuUse | None = None
    lowest_memory: int | None = None
    out_of_memory: bool = False
    bound: Bound | None = None
    timings: Sequence[Timing] = ()
    drift: Drift | None = None
    suspect: Literal["neighbour", "node"] | None = None
    """What interrupted it, if the settings themselves may have been the cause."""

    def __post_init__(self) -> None:
        if isinstance(self.timings, list):  # As it comes from JSON.
            object.__setattr__(self, "timings", tuple(self.timings))
        if (self.state == "complete") != (self.reason is None) or (self.reason is None and not self.metrics):
            raise ValueError("A complete outcome has metrics, and any other has a reason.")


PENDING = Outcome("interrupted", "Not measured yet.")


class Aborted(Exception):
    """The launch cannot go on. `kind` is that of the failure in the engine's log, if it had one."""

    def __init__(self, outcome: Outcome, kind: str = "other") -> None:
        super().__init__(outcome.reason)
        self.outcome = outcome
        self.kind = kind

    def __reduce__(self) -> tuple[type["Aborted"], tuple[Outcome, str]]:
        return Aborted, (self.outcome, self.kind)
