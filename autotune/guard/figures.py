"""The figures of one command's memory budget, and what follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.engine.host_memory import Claim
from autotune.errors import InputError
from autotune.units import format_size


@dataclass(frozen=True)
class Needs:
    """What the model takes of the pool."""

    weights: int
    activations: int
    fixed: int
    outside: int
    one_request: int
    """The cache of one request of the full context, without which vLLM does not start. 0 if the context is open."""
    seqs: int
    state_block: int
    doubt: int
    surely_weights: int
    surely_cache: int
    adapters: int = 0
    """The slots for LoRA."""

    @property
    def besides_cache(self) -> int:
        return self.weights + self.adapters + self.activations + self.fixed


@dataclass(frozen=True)
class MemoryBudget:
    """Bytes in the pool that holds the model: host RAM, or one GPU."""

    pool: str
    total: int
    room: int
    """What is available in the pool, less the floor if the pool is host RAM."""
    engine: int
    """What the command's memory flag lets vLLM take. With a fixed cache and unknown weights, the cache alone."""
    margin: int
    needs: Needs | None
    """None if the model is unknown."""
    fixed_cache: int | None = None
    claims: tuple[Claim, ...] = ()
    """On host RAM, beyond the engine's memory."""
    host_room: int | None = None
    """None where host RAM is the pool."""
    unknown: tuple[str, ...] = ()
    """What comes on top of all that, in a size that cannot be told."""
    is_container_limit: bool = False
    """Whether that is the room."""

    @property
    def claimed(self) -> int:
        return sum(claim.size or 0 for claim in self.claims)

    @property
    def need(self) -> int:
        return self.engine + self.margin + (self.claimed if self.host_room is None else 0)

    @property
    def cache(self) -> int | None:
        return self.engine - self.needs.besides_cache if self.needs else None

    @property
    def least(self) -> int:
        """What the weights and one request take beyond doubt."""
        return self.needs.surely_weights + self.needs.surely_cache if self.needs else 0

    def too_much(self) -> str | None:
        claims = [f"{format_size(claim.size)} for {claim.by}" for claim in self.claims if claim.size]
        if self.host_room is not None and self.claimed > self.host_room:
            return f"Of host RAM it would take {_listed(claims)}, and {format_size(self.host_room)} is to spare."
        if self.need <= self.room:
            return None
        parts = [f"{format_size(self.engine)} of {self.pool}"]
        if self.host_room is None:
            parts += [*claims, f"a start-up margin of {format_size(self.margin)}"]
        limit = "available above the floor" if self.host_room is None else "free"
        limit = "the container's limit" if self.is_container_limit else limit
        return f"It would take {_listed(parts)}, and {format_size(self.room)} is {limit}."

    def uncounted(self) -> str | None:
        """Why a command that fits by these figures may not fit."""
        return f"The budget lacks what has an unknown size: {_listed(self.unknown)}." if self.unknown else None

    def impossible(self) -> InputError | None:
        """If what is sure to be allocated does not fit, whatever the cap."""
        if self.least > self.room:
            return InputError(
                f"The model cannot fit: {self.model_needs()} of {self.pool}, and there is room for "
                f"{format_size(self.room)}.",
                "Use a smaller or quantized model, a shorter --max-model-len or more GPUs, or free some memory.",
            )
        pools = {claim.by: claim.size for claim in self.claims if claim.at_start and claim.size}
        room = self.room - self.least if self.host_room is None else self.host_room
        if pools and (size := sum(claim.size or 0 for claim in self.claims if claim.at_start)) > room:
            return InputError(
                f"This command is unsafe: it takes {format_size(size)} of host RAM for {_listed(list(pools))}, and "
                f"there is room for {format_size(room)}.",
                "Make that smaller, or leave it out.",
            )
        return None

    def too_little(self) -> str | None:
        """Why vLLM is sure not to start."""
        if self.needs and self.fixed_cache is not None and self.needs.surely_cache > self.fixed_cache:
            return (
                f"Its KV cache has {format_size(self.fixed_cache)}, and one request of the full context needs "
                f"{format_size(self.needs.one_request)}."
            )
        if self.needs and self.least > self.engine:
            return f"It allows {format_size(self.engine)} of {self.pool}, and {self.model_needs()}."
        return None

    def model_needs(self) -> str:
        assert self.needs
        size = format_size(self.needs.weights + self.needs.one_request)
        return f"the weights and one request of the full context need {size}"

    def tight(self) -> str | None:
        """Why vLLM may not start, by the estimates."""
        if not (needs := self.needs) or (cache := self.cache) is None:
            return None
        if cache < needs.one_request + (needs.doubt if self.fixed_cache is None else 0):
            return (
                f"About {format_size(max(cache, 0))} is left for the KV cache, and one request of the full context "
                f"needs about {format_size(needs.one_request)}."
            )
        if cache + needs.doubt < needs.seqs * needs.state_block:
            return (
                f"The cache has state for about {cache // needs.state_block:,} sequences, and max-num-seqs is "
                f"{needs.seqs:,}."
            )
        if not self.margin and 0 <= self.room - self.engine < needs.outside:
            return (
                f"It leaves {format_size(self.room - self.engine)} of {self.pool} free, and CUDA graphs and the "
                f"sampler's warm-up can take {format_size(needs.outside)}."
            )
        return None


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
