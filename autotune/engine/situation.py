"""What decides which values of a flag are valid, and could help."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from autotune.engine.command import ServeCommand, to_number
from autotune.engine.features import refused_while_drafting
from autotune.engine.flags import Catalogue
from autotune.engine.live import TOKENS
from autotune.engine.shape import ModelShape
from autotune.engine.space import Space


@dataclass(frozen=True, kw_only=True)
class Situation:
    baseline: ServeCommand
    flags: Catalogue
    shape: ModelShape | None
    unified: bool
    spare_bytes: int
    """Of host RAM, above the floor."""
    fits: Callable[[ServeCommand], bool | None]
    """Whether a command is within the guard's budget. None if that cannot be told."""
    can_start: Callable[[ServeCommand], bool]
    fills_the_gpu: bool
    on_cpu: bool
    space: Space
    """What is searched anyway."""
    longest_prompt: int
    prefix_sharing: float
    real_text: bool
    """Whether the prompts have text, and the answers their natural lengths."""
    sampling_keys: frozenset[str] = frozenset()
    kv_pressure: float | None = None
    """The KV cache that the highest load fills, as a share of the baseline's. None if it is not known yet."""
    allow_lossy: bool = False
    drafters: tuple[str, ...] = ()
    adapters: int = 0
    """How many the workload uses."""
    backends: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By flag: the one that the baseline's launch chose, and then the others that it could have."""
    even_batch: float = 0
    """Under arrivals, the batch whose tokens cost as much as the rest of a step. 0 for a concurrency."""

    @property
    def hybrid(self) -> bool:
        return bool(self.shape and self.shape.hybrid)

    @property
    def token_budget(self) -> float:
        """The highest that is searched, or 0 if it is left to the engine."""
        return max(to_number(value) or 0 for value in self.space.get(TOKENS, [self.baseline.setting(TOKENS)]))

    @property
    def why_no_drafting(self) -> str | None:
        refused = sorted(self.sampling_keys & refused_while_drafting(self.flags))
        return f"this vLLM would refuse the requests that use {refused[0]}" if refused else None

    def sets(self, *names: str) -> bool:
        return any(flag.subject.partition(".")[0] in names for flag in self.baseline.flags)
