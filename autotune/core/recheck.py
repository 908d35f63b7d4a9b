"""The terms on which `autotune check` measures a stored recommendation again. They are fixed before any launch."""

from dataclasses import dataclass

from autotune.core.gain import KnownGain
from autotune.core.measurement import Attempt
from autotune.core.objective import Metric


@dataclass(frozen=True)
class DeadFlag:
    name: str
    reason: str
    is_refused: bool = True
    """False for a variable, which an engine merely ignores."""


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What the study found."""

    study: str
    engine_version: str
    metric: Metric
    gain: KnownGain | None
    keeps_throughput: bool
    """Whether a lower latency was claimed at about the same throughput."""
    throughput: float


@dataclass(frozen=True, kw_only=True)
class Recheck:
    """The sides have lost their dead flags."""

    claim: Claim
    changed: tuple[str, ...]
    """What is other than in the study."""
    dead: tuple[DeadFlag, ...]
    ours: Attempt
    theirs: Attempt | None
    """The baseline. None if it is what was recommended, or did not run in the study."""
    old: Attempt | None = None
    """The recommendation on another engine."""
    old_version: str = ""
    burst: int | None = None

    @property
    def is_moot(self) -> bool:
        """Whether the dead flags were all that the recommendation changed."""
        return self.theirs is not None and self.theirs.point == self.ours.point
