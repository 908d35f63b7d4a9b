"""Counts the bytes that a command will take, before it is launched.

An estimate warns. Only what cannot be in doubt refuses, and a launch that started overrules both.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from autotune.engine.command import ServeCommand, Settings
from autotune.engine.kv_cache import KvCache
from autotune.engine.memory import COMPILERS, DEFAULT_SHARE, EXTENSIBLE, KV_BYTES, SHARE
from autotune.engine.overheads import on_cpu, on_gpu
from autotune.engine.rules import context_length, gpus_used
from autotune.engine.shape import ModelShape
from autotune.engine.speculation import drafter_of
from autotune.guard.machine import Machine
from autotune.units import GIB, MIB, format_size

# Outside the engine's own budget: on a DGX Spark at 0.90 about 4 GiB more was in use, load added up to
# 2.5 GiB, and start-up peaks higher still. On the CPU back end the API server and engine core hold 2 GiB.
_MARGIN_BYTES = 2 * GIB
_MARGIN_SHARE = 0.10
# A kernel compiler takes 3 to 8 GiB, and about twenty start at once unless MAX_JOBS is set. The large builds come
# with the first step, before the KV cache is allocated.
_LARGE_COMPILER, _SMALL_COMPILER = 8 * GIB, 3 * GIB
# A checkpoint may hold a draft head or an encoder that is never loaded.
_SURELY_LOADED, _SURELY_LOADED_MULTIMODAL = 0.9, 0.7
# On a GPU, an estimate of the cache can be off by this much, and by this share of the weights.
_DOUBT_BYTES, _DOUBT_SHARE = GIB, 0.02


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

    @property
    def besides_cache(self) -> int:
        return self.weights + self.activations + self.fixed


@dataclass(frozen=True)
class Budget:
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

    @property
    def need(self) -> int:
        return self.engine + self.margin

    @property
    def cache(self) -> int | None:
        return self.engine - self.needs.besides_cache if self.needs else None

    @property
    def least(self) -> int:
        """What the weights and one request take beyond doubt."""
        return self.needs.surely_weights + self.needs.surely_cache if self.needs else 0

    def too_much(self) -> str | None:
        if self.need <= self.room:
            return None
        margin = f" and a start-up margin of {format_size(self.margin)}" if self.margin else ""
        limit = "available above the floor" if self.margin else "free"
        return (
            f"It would take {format_size(self.engine)} of {self.pool}{margin}, and {format_size(self.room)} is {limit}."
        )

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


@dataclass(frozen=True)
class Accountant:
    """Budgets commands for one model, and those that the user named beside it, on one machine."""

    machine: Machine
    floor: int
    shape: ModelShape | None
    takes_what_is_free: bool = False
    """Whether this vLLM does so where the command sets no share."""
    named: Mapping[str, ModelShape | None] = field(default_factory=dict)
    """Other checkpoints, and drafters."""

    def shape_of(self, command: ServeCommand) -> ModelShape | None:
        return self.named.get(command.model, self.shape)

    def budget(self, command: ServeCommand) -> Budget | None:
        """None where the size of the pool is unknown, as for a GPU without NVML."""
        machine = self.machine
        used = machine.gpus[: gpus_used(command)]
        if machine.unified:
            pool, total, room = "host RAM", machine.total, machine.room(self.floor)
        elif used and all(gpu.total and gpu.free is not None for gpu in used):
            pool, total, room = "GPU memory", used[0].total or 0, min(gpu.free or 0 for gpu in used)
        else:
            return None
        # The workers that draw on this pool. The rest have GPUs of their own, here or on another host.
        workers = (len(used) or gpus_used(command)) if machine.unified else 1
        needs = self._needs(command, shape, workers, total) if (shape := self.shape_of(command)) else None
        if (fixed := self._fixed_cache(command)) is not None:
            fixed *= workers
            engine = fixed + (needs.besides_cache if needs else 0)
        elif self.fills_the_gpu(command):
            engine = max(0, room - (needs.outside if needs else GIB))
        else:
            engine = int((command.number(SHARE) or DEFAULT_SHARE) * total * workers)
        margin = _MARGIN_BYTES + int(_MARGIN_SHARE * engine) + _offloaded(command) if machine.unified else 0
        return Budget(pool, total, room, engine, margin, needs, fixed)

    def fills_the_gpu(self, command: ServeCommand) -> bool:
        unbounded = command.get(SHARE) is None and command.get(EXTENSIBLE) is not False
        return self.takes_what_is_free and unbounded and not self.machine.unified

    def why_not(
        self, command: ServeCommand, baseline: ServeCommand, started: Iterable[ServeCommand] = ()
    ) -> str | None:
        """Why a candidate cannot fit. One that needs no more than the baseline has the same chance."""
        if not self.machine.unified and _offloaded(command) > (room := self.machine.room(self.floor)):
            return f"It offloads {format_size(_offloaded(command))}, and host RAM has {format_size(room)} to spare."
        budget, reference = self.budget(command), self.budget(baseline)
        if budget and not budget.needs and budget.fixed_cache is not None and command.model != baseline.model:
            return "Its weights are of unknown size, and come on top of a KV cache of fixed size."
        if not budget or not reference:
            return None
        more_activations = (
            budget.needs.activations - reference.needs.activations if budget.needs and reference.needs else 0
        )
        capped_higher = budget.need - reference.need - more_activations > GIB // 8
        if (capped_higher or more_activations > _MARGIN_BYTES // 2) and budget.too_much():
            return budget.too_much()
        if (shortage := budget.too_little()) and not any(map(self.cannot_start, started)):
            return shortage
        return None

    def cannot_start(self, command: ServeCommand) -> bool:
        return bool((budget := self.budget(command)) and budget.too_little())

    def safe_cap(self, command: ServeCommand) -> Settings:
        """The least change that makes the command fit, with its memory capped explicitly in host RAM."""
        budget = self.budget(command)
        if budget is None:
            return {}
        explicit = command.get(SHARE) is not None or budget.fixed_cache is not None
        if not budget.too_much():
            return {} if explicit or not self.machine.unified else {SHARE: DEFAULT_SHARE}
        if not self.machine.unified:
            return self._cap(command, budget, budget.room - (budget.needs.outside if budget.needs else GIB))
        return self._cap(
            command, budget, int((budget.room - _MARGIN_BYTES - _offloaded(command)) / (1 + _MARGIN_SHARE))
        )

    def share_that_is_free(self, command: ServeCommand) -> Settings:
        """Even with a cache of fixed size, vLLM starts on a GPU only if its share of the memory is free."""
        if not self.machine.gpus or not (budget := self.budget(command)) or budget.fixed_cache is None:
            return {}
        free = self.machine.available // self.machine.launches if self.machine.unified else budget.room
        # The server's own processes and their CUDA context come first.
        percent = math.floor(100 * (free - (2 * _MARGIN_BYTES if self.machine.unified else GIB)) / budget.total)
        return {SHARE: max(percent, 1) / 100} if percent < 100 * (command.number(SHARE) or DEFAULT_SHARE) - 1e-6 else {}

    def retreat(self, command: ServeCommand) -> Settings:
        """A cap with half the KV cache, for a command that crossed the floor although its budget fitted."""
        budget = self.budget(command)
        if not self.machine.unified or not budget or not budget.needs or (budget.cache or 0) <= 0:
            return {}
        half = (budget.cache or 0) // 2
        return self._cap(command, budget, budget.engine - half) if half >= budget.needs.one_request else {}

    def compiler_jobs(self, command: ServeCommand) -> int:
        budget, before = self.budget(command), self.machine.room(self.floor)
        after = before
        if budget and self.machine.unified:
            before -= budget.needs.besides_cache if budget.needs else budget.engine
            after -= budget.engine
        cores = self.machine.cores // self.machine.launches
        jobs = max(1, min(cores, before // _LARGE_COMPILER, after // _SMALL_COMPILER))
        given = command.env.get(COMPILERS, "")
        return min(jobs, int(given)) if given.isdecimal() and int(given) else jobs

    def _needs(self, command: ServeCommand, shape: ModelShape, workers: int, total: int) -> Needs:
        gpus = self.machine.gpus
        overheads = on_gpu(command, shape, gpus[0].name, total) if gpus else on_cpu(command, shape)
        # Data-parallel replicas divide the experts between them, and those are most of the weights.
        replicas = 1 if shape.experts > 1 else int(command.number("data-parallel-size") or 1)
        offloaded = int((command.number("cpu-offload-gb") or 0) * GIB)
        drafter = (own := drafter_of(command)) and self.named.get(own.name)
        stored = shape.weight_bytes(command) + (drafter.stored_bytes if drafter else 0)
        weights = max(0, stored * replicas // max(1, gpus_used(command)) - offloaded)
        loaded = _SURELY_LOADED_MULTIMODAL if shape.multimodal else _SURELY_LOADED
        reshaped = shape.stored_width and command.get("quantization")
        measured = not (shape.guessed or reshaped or command.get("offload-group-size"))
        cache, context = KvCache(shape, command), context_length(command, shape) or 0
        return Needs(
            weights=workers * weights,
            activations=workers * overheads.activations,
            fixed=workers * overheads.fixed,
            outside=overheads.outside,
            one_request=workers * cache.one_request(context, overheads.tokens) if context else 0,
            seqs=overheads.seqs,
            state_block=workers * cache.state_block_bytes if gpus else 0,
            doubt=int(_DOUBT_BYTES + _DOUBT_SHARE * weights) if gpus else 0,
            surely_weights=int(workers * weights * loaded / shape.padding) if measured else 0,
            surely_cache=0 if shape.unknown or not context else workers * cache.least(context),
        )

    def _cap(self, command: ServeCommand, budget: Budget, engine: int) -> Settings:
        """The flag that holds the engine to about these bytes, but never below what it needs to start."""
        needs = budget.needs
        if (fixed := self._fixed_cache(command)) is not None:
            cache = max(fixed - (budget.engine - engine), int(1.1 * needs.one_request) if needs else 0, 64 * MIB)
            return {KV_BYTES: cache // MIB * MIB} if cache < fixed else {}
        share = command.number(SHARE) or DEFAULT_SHARE
        per_percent = budget.engine / share / 100
        # An estimate that is too high must not keep the cap above what the pool can give.
        least = min(needs.besides_cache + needs.one_request + GIB, budget.room) if needs else 0
        percent = max(math.floor(engine / per_percent), math.ceil(least / per_percent - 1), 1)
        return {SHARE: min(share, percent / 100)}

    def _fixed_cache(self, command: ServeCommand) -> int | None:
        """A KV cache of fixed size overrides the share."""
        if fixed := command.number(KV_BYTES):
            return int(fixed)
        space = command.env.get("VLLM_CPU_KVCACHE_SPACE", "")
        return int(space) * GIB if space.isdecimal() and not self.machine.gpus else None


def _offloaded(command: ServeCommand) -> int:
    return int(sum(command.number(flag) or 0 for flag in ("kv-offloading-size", "cpu-offload-gb")) * GIB)
