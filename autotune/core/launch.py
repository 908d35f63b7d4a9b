"""What is kept of one life of an engine."""

from dataclasses import dataclass
from typing import Literal

from autotune.core.measurement import Attempt
from autotune.engine.command import ServeCommand
from autotune.engine.live import limits_for
from autotune.engine.logs import Facts


@dataclass(frozen=True)
class Probe:
    """Identical requests that were sent at once, with their mean first-token time and median time per token."""

    sequences: int
    prompt_tokens: int
    output_tokens: int
    ttft: float
    tpot: float
    kv_use: float | None = None
    """The share of the KV cache that each took."""


@dataclass(frozen=True, kw_only=True)
class LaunchRecord:
    """Stored before the engine starts and before each pass, so that a frozen host leaves its cause."""

    number: int
    command: ServeCommand
    purpose: Literal["search", "confirmation"] = "search"
    worker: str = ""
    """Where it ran, if the study had several places."""
    host: str = ""
    """The machine's name. Format 1 kept it for Ray's nodes only."""
    boot_id: str = ""
    identity: str = ""
    floor: int = 0
    started: float = 0
    """Seconds since the epoch."""
    attempt: Attempt | None = None
    """What to record if the run dies now."""
    loaded: bool = False
    """Whether the engine has got as far as taking load."""
    seconds: float = 0
    start_s: float | None = None
    facts: Facts | None = None
    limits: dict[str, int] | None = None
    """The batch limits that the engine resolved, if the scheduler subclass reported them."""
    not_live: str | None = None
    """Why the scheduler subclass did not work."""
    ignores_salt: bool = False
    """Whether its prefix cache lasts from one pass to the next, whatever their `cache_salt`."""
    probes: tuple[Probe, ...] = ()
    token_ratio: float = 1
    """For another checkpoint: its tokens for the prompts, over the baseline's."""
    idle_memory: int | None = None
    memory: tuple[tuple[float, int], ...] = ()
    """Seconds since the start, and the lowest available bytes."""
    ended: bool = False
    reason: str | None = None

    @property
    def until(self) -> float:
        return self.started + self.seconds

    def is_plain(self, command: ServeCommand) -> bool:
        """Whether it is just what an export of the command starts, without the scheduler subclass."""
        return command.key == self.command.key and not (self.limits or self.not_live)

    def serves(self, command: ServeCommand) -> bool:
        """Whether it is this command's engine, or can act as it."""
        if self.ignores_salt:
            return False
        return command.key == self.command.key or bool(limits_for(command, self.command, self.limits))
