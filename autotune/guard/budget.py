"""Counts the bytes that a command will take, before it is launched."""

import math
from dataclasses import dataclass

from autotune.engine.command import ServeCommand, Settings
from autotune.engine.memory import DEFAULT_SHARE, KV_BYTES, SHARE
from autotune.engine.model import ModelShape
from autotune.engine.rules import context_length, gpus_used
from autotune.guard.machine import Machine
from autotune.units import GIB, MIB, format_size

# Outside the engine's own budget: on a DGX Spark at 0.90 about 4 GiB more was in use, load added up to
# 2.5 GiB, and start-up peaks higher still. On the CPU back end the API server and engine core hold 2 GiB.
_MARGIN_BYTES = 2 * GIB
_MARGIN_SHARE = 0.10
# A kernel compiler takes 3 to 8 GiB, and about twenty start at once unless MAX_JOBS is set.
_COMPILER_BYTES = 8 * GIB


@dataclass(frozen=True)
class Budget:
    """Bytes in the pool that holds the model: host RAM, or one GPU."""

    pool: str
    room: int
    """What is available in the pool, less the floor if the pool is host RAM."""
    engine: int
    """Weights, activations and KV cache: what the command's memory flag lets vLLM take."""
    margin: int
    weights: int | None
    activations: int
    one_request: int | None
    """The cache that one request of the full context needs. vLLM does not start with less."""

    @property
    def need(self) -> int:
        return self.engine + self.margin

    @property
    def cache(self) -> int | None:
        return None if self.weights is None else self.engine - self.weights - self.activations

    @property
    def least(self) -> int:
        return (self.weights or 0) + (self.one_request or 0)

    def too_much(self) -> str | None:
        if self.need <= self.room:
            return None
        margin = f" and a start-up margin of {format_size(self.margin)}" if self.margin else ""
        limit = "available above the floor" if self.margin else "free"
        return (
            f"It would take {format_size(self.engine)} of {self.pool}{margin}, and {format_size(self.room)} is {limit}."
        )

    def too_little(self) -> str | None:
        if self.weights is None or self.least <= self.engine:
            return None
        return (
            f"It allows {format_size(self.engine)} of {self.pool}, and the weights and one request of the "
            f"full context need {format_size(self.least)}."
        )


@dataclass(frozen=True)
class Accountant:
    """Budgets commands for one model on one machine."""

    machine: Machine
    floor: int
    shape: ModelShape | None

    def budget(self, command: ServeCommand) -> Budget | None:
        """None where the size of the pool is unknown, as for a GPU without NVML."""
        machine, shape = self.machine, self.shape
        used = machine.gpus[: gpus_used(command)]
        if machine.unified:
            pool, total, room = "host RAM", machine.total, machine.room(self.floor)
        elif used and all(gpu.total and gpu.free is not None for gpu in used):
            pool, total, room = "GPU memory", used[0].total or 0, min(gpu.free or 0 for gpu in used)
        else:
            return None
        # The workers that draw on this pool. The rest have GPUs of their own, here or on another host.
        workers = (len(used) or gpus_used(command)) if machine.unified else 1
        shards = max(1, gpus_used(command) // int(command.number("data-parallel-size") or 1))
        weights = one_request = None
        activations = 0
        # Weights that are quantized or offloaded while they load have a size that only the engine knows.
        reshaped = shape and shape.stored_width and command.get("quantization")
        if shape and not reshaped and not command.number("cpu-offload-gb"):
            # Data-parallel replicas divide the experts between them, and those are most of the weights.
            weights = workers * shape.weight_bytes(command) // (gpus_used(command) if shape.experts > 1 else shards)
            one_request = workers * shape.sequence_bytes(command, context_length(command, shape) or 0) // shards
            # About twenty vectors of the hidden size are alive for each token of a step.
            tokens = command.number("max-num-batched-tokens") or 2048
            activations = int(workers * 20 * tokens * shape.hidden * shape.width(command))
        if (fixed := self._fixed_cache(command)) is not None:
            engine = (weights or 0) + activations + workers * fixed
        else:
            engine = int((command.number(SHARE) or DEFAULT_SHARE) * total * workers)
        margin = _MARGIN_BYTES + int(_MARGIN_SHARE * engine) + _offloaded(command) if machine.unified else 0
        return Budget(pool, room, engine, margin, weights, activations, one_request)

    def why_not(self, command: ServeCommand, baseline: ServeCommand) -> str | None:
        """Why a candidate cannot fit. One that needs no more than the baseline has the same chance."""
        if not self.machine.unified and _offloaded(command) > (room := self.machine.room(self.floor)):
            return f"It offloads {format_size(_offloaded(command))}, and host RAM has {format_size(room)} to spare."
        budget, reference = self.budget(command), self.budget(baseline)
        if not budget or not reference:
            return None
        capped_higher = budget.need - budget.activations > reference.need - reference.activations + GIB // 8
        grown = capped_higher or budget.activations > reference.activations + _MARGIN_BYTES // 2
        return (budget.too_much() if grown else None) or budget.too_little()

    def safe_cap(self, command: ServeCommand) -> Settings:
        """The least change that makes the command fit, with its memory capped explicitly in host RAM."""
        budget = self.budget(command)
        if budget is None:
            return {}
        explicit = command.get(SHARE) is not None or self._fixed_cache(command) is not None
        if not budget.too_much():
            return {} if explicit or not self.machine.unified else {SHARE: DEFAULT_SHARE}
        if not self.machine.unified:
            return self._cap(command, budget, budget.room - GIB)
        return self._cap(
            command, budget, int((budget.room - _MARGIN_BYTES - _offloaded(command)) / (1 + _MARGIN_SHARE))
        )

    def retreat(self, command: ServeCommand) -> Settings:
        """A cap with half the KV cache, for a command that crossed the floor although its budget fitted."""
        budget = self.budget(command)
        if not self.machine.unified or not budget or not budget.cache or budget.cache < 2 * (budget.one_request or 0):
            return {}
        return self._cap(command, budget, budget.engine - budget.cache // 2)

    def compiler_jobs(self, command: ServeCommand) -> int:
        budget = self.budget(command)
        spare = self.machine.room(self.floor) - (budget.engine if budget and self.machine.unified else 0)
        jobs = max(1, min(self.machine.cores // self.machine.launches, spare // _COMPILER_BYTES))
        given = command.env.get("MAX_JOBS", "")
        return min(jobs, int(given)) if given.isdecimal() and int(given) else jobs

    def _cap(self, command: ServeCommand, budget: Budget, engine: int) -> Settings:
        """The flag that holds the engine to about these bytes, but never below what it needs to start."""
        if (fixed := self._fixed_cache(command)) is not None:
            cache = max(fixed - (budget.engine - engine), int(1.1 * (budget.one_request or 0)), 64 * MIB)
            return {KV_BYTES: cache // MIB * MIB} if cache < fixed else {}
        share = command.number(SHARE) or DEFAULT_SHARE
        per_percent = budget.engine / share / 100
        least = budget.least + budget.activations + (GIB if budget.weights else 0)
        percent = max(math.floor(engine / per_percent), math.ceil(least / per_percent), 1)
        return {SHARE: min(share, percent / 100)}

    def _fixed_cache(self, command: ServeCommand) -> int | None:
        """A KV cache of fixed size overrides the share."""
        if fixed := command.number(KV_BYTES):
            return int(fixed)
        space = command.env.get("VLLM_CPU_KVCACHE_SPACE", "")
        return int(space) * GIB if space.isdecimal() and not self.machine.gpus else None


def _offloaded(command: ServeCommand) -> int:
    return int(sum(command.number(flag) or 0 for flag in ("kv-offloading-size", "cpu-offload-gb")) * GIB)
