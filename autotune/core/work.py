"""The work of a study. The pilot fixes it, so that every trial does the same."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from autotune.engine.kv_cache import CacheNeed
from autotune.engine.space import Space
from autotune.replay.answers import Answer
from autotune.replay.calls import Sampling, Slot
from autotune.replay.wave import Lengths

LONGER = 4
"""A test of headroom has this many times the requests of a trial."""


@dataclass(frozen=True)
class Pace:
    """A first idea of the engine's speed: a step costs `step_s`, plus `token_s` for each token in it."""

    step_s: float
    token_s: float
    sequence_s: float = 0
    """What each decoding sequence adds beside its token. Only probes show that."""

    def request_s(self, lengths: Lengths, batch: float) -> float:
        """The engine's time for a typical request, when this many share each step."""
        return lengths.prompt * self.token_s + lengths.answer * (self.token_s + self.sequence_s + self.step_s / batch)


@dataclass(frozen=True)
class Reference:
    """The baseline's greedy answers, for the quality gate."""

    answers: tuple[Answer, ...]
    noise: float
    """Their distance from a second set."""
    parses: tuple[bool, ...] = ()
    """For each answer. Empty in a study that was stored when the gate had only beginnings."""
    score: float | None = None
    """What the user's check printed."""


@dataclass(frozen=True, kw_only=True)
class Work:
    slots: tuple[Slot, ...]
    """The requests of a pass, or those that a window is taken from and stands for."""
    held_out: tuple[Slot, ...]
    """For the rounds. Empty if the workload has no requests to spare."""
    longest: tuple[Slot, ...]
    long_replay: tuple[Slot, ...] = ()
    """For timed traffic, a longer stretch that tests the headroom."""
    loads: tuple[int | float, ...]
    ladder: bool = False
    """Whether the loads are searched. Otherwise each is wanted, as those that the user lists are."""
    window_s: float | None = None
    """The longest steady part of a window. None if trials are whole passes."""
    space: Space
    levers: Space = field(default_factory=dict)
    """Other values for flags that need a launch. Each is tried on the best settings so far, if it could gain."""
    sampling: Sampling
    pace: Pace
    kv_tokens: int | None
    need: CacheNeed = field(default_factory=CacheNeed)
    prefix_sharing: float = 0
    token_weight: float = 0
    """The bytes of a token in the KV cache, over those of the weights. 0 if that is not known."""
    token_ratio: float = 1
    """Real prompt tokens for each one that is estimated without a tokenizer."""
    lengths: str
    """Where the output lengths came from."""
    warnings: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    """The levers, and the flags of the presets, that are not searched, each with the reason."""
    split_gpus: int = 0
    """If set, data parallelism takes whatever tensor parallelism leaves of this many GPUs."""
    reference: Reference | None = None

    @cached_property
    def means(self) -> Lengths:
        return Lengths.of(self.slots)

    def headroom_slots(self) -> list[Slot]:
        """The long replay, going round again where the workload is too short for it."""
        stretch = self.long_replay or self.held_out or self.slots
        span = (stretch[-1].arrival or 0) - (stretch[0].arrival or 0)
        period = span * len(stretch) / max(len(stretch) - 1, 1)
        laps = -(-LONGER * len(self.slots) // len(stretch))
        return [replace(slot, arrival=(slot.arrival or 0) + lap * period) for lap in range(laps) for slot in stretch]
