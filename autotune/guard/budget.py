"""Counts the bytes that a command will take, before it is launched.

An estimate warns. Only what cannot be in doubt refuses, and a launch that started overrules both.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from autotune.engine import adapters
from autotune.engine.command import UNSET, ServeCommand, Settings
from autotune.engine.container import memory_limit
from autotune.engine.host_memory import host_claims, offloaded_weights
from autotune.engine.kv_cache import KvCache
from autotune.engine.live import SEQS, TOKENS
from autotune.engine.memory import BLOCKS, COMPILERS, DEFAULT_SHARE, EXTENSIBLE, KV_BYTES, LOADER, SHARE
from autotune.engine.overheads import batch_limits, on_cpu, on_gpu
from autotune.engine.rules import context_length, gpus_used
from autotune.engine.shape import ModelShape
from autotune.engine.speculation import drafting_model
from autotune.guard.figures import MemoryBudget, Needs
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
# The eager loader holds a file's bytes, its tensors, and those of the file before.
_FILES_AT_ONCE, _SLOW_TO_LOAD = 3, 8 * GIB
# The tokens of a block, unless the command says: on older engines, on those whose cache can grow, and on a CPU.
OLDER_BLOCK, _NEWER_BLOCK, _CPU_BLOCK = 16, 64, 128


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

    def budget(self, command: ServeCommand) -> MemoryBudget | None:
        """None where the size of the pool is unknown, as for a GPU without NVML."""
        machine = self.machine
        used = machine.gpus[: gpus_used(command)]
        if machine.unified:
            pool, total, room = "host RAM", machine.total, machine.room(self.floor)
            # A cgroup does not count what a GPU takes.
            room = room if machine.gpus else min(room, memory_limit(command) or room)
        elif used and all(gpu.total and gpu.free is not None for gpu in used):
            pool, total, room = "GPU memory", used[0].total or 0, min(gpu.free or 0 for gpu in used)
        else:
            return None
        # The workers that draw on this pool. The rest have GPUs of their own, here or on another host.
        local = len(used) or gpus_used(command)
        workers = local if machine.unified else 1
        needs = self._needs(command, shape, workers, total) if (shape := self.shape_of(command)) else None
        if (fixed := self._fixed_cache(command)) is not None:
            fixed *= workers
            engine = fixed + (needs.besides_cache if needs else 0)
        elif self.fills_the_gpu(command):
            engine = max(0, room - (needs.outside if needs else GIB))
        else:
            engine = int((command.number(SHARE) or DEFAULT_SHARE) * total * workers)
        margin = _MARGIN_BYTES + int(_MARGIN_SHARE * engine) if machine.unified else 0
        claims, host_room = host_claims(command, shape, local), None if machine.unified else machine.room(self.floor)
        unknown = (*self._unknown(command), *(claim.by for claim in claims if claim.size is None))
        return MemoryBudget(
            pool, total, room, engine, margin, needs, fixed, claims, host_room, unknown, room == memory_limit(command)
        )

    def fills_the_gpu(self, command: ServeCommand) -> bool:
        unbounded = command.get(SHARE) is None and command.get(EXTENSIBLE) is not False
        return self.takes_what_is_free and unbounded and not self.machine.unified

    def why_not(
        self, command: ServeCommand, baseline: ServeCommand, started: Iterable[ServeCommand] = ()
    ) -> str | None:
        """Why a candidate cannot fit. One that needs no more than the baseline has the same chance."""
        if refusal := self.refusal(command):
            return refusal
        budget, reference = self.budget(command), self.budget(baseline)
        if not budget or not reference:
            claimed = sum(each.size or 0 for each in host_claims(command, None, gpus_used(command)) if each.at_start)
            room = self.machine.room(self.floor)
            return (
                f"It offloads {format_size(claimed)}, and {format_size(room)} is to spare." if claimed > room else None
            )
        if self.machine.unified and not set(budget.unknown) <= set(reference.unknown):
            return budget.uncounted()
        if budget.claimed > reference.claimed and budget.too_much():
            return budget.too_much()
        more_activations = (
            budget.needs.activations - reference.needs.activations if budget.needs and reference.needs else 0
        )
        capped_higher = budget.need - reference.need - more_activations > GIB // 8
        if (capped_higher or more_activations > _MARGIN_BYTES // 2) and budget.too_much():
            return budget.too_much()
        if (shortage := budget.too_little()) and not any(map(self.cannot_start, started)):
            return shortage
        return None

    def refusal(self, command: ServeCommand) -> str | None:
        """Why vLLM would refuse the command's batch limits, with this GPU's defaults for those that it leaves out."""
        seqs, tokens = self._limits(command)
        if (most := adapters.most_sequences(command, tokens)) is None or seqs <= most:
            return None
        return (
            f"With LoRA, {TOKENS} ({tokens}) must hold every sequence with its drafts. That allows a {SEQS} of "
            f"{most}, and it is {seqs}."
        )

    def sequences_that_start(self, command: ServeCommand) -> Settings:
        """A lower limit, if adapters or a hybrid model's states leave no room for the command's own."""
        seqs, tokens = self._limits(command)
        most = adapters.most_sequences(command, tokens) or seqs
        if (budget := self.budget(command)) and (needs := budget.needs) and needs.state_block:
            states = ((budget.cache or 0) - needs.doubt) // needs.state_block
            most = min(most, states) if states > 0 else most
        return {SEQS: most} if most < seqs else {}

    def cannot_start(self, command: ServeCommand) -> bool:
        return bool((budget := self.budget(command)) and budget.too_little())

    def safe_cap(self, command: ServeCommand) -> Settings:
        """The least change that makes the command fit, with its memory capped explicitly in host RAM."""
        budget = self.budget(command)
        if budget is None:
            return {}
        explicit = command.get(SHARE) is not None or budget.fixed_cache is not None
        if command.get(BLOCKS) and not budget.needs and self.machine.unified:
            # Nothing bounds blocks of an unknown size, and a share does.
            capped = command.without(BLOCKS)
            return {BLOCKS: UNSET} | self.safe_cap(capped)
        if budget.need <= budget.room:
            return {} if explicit or not self.machine.unified else {SHARE: DEFAULT_SHARE}
        if not self.machine.unified:
            return self._cap(command, budget, budget.room - (budget.needs.outside if budget.needs else GIB))
        return self._cap(command, budget, int((budget.room - _MARGIN_BYTES - budget.claimed) / (1 + _MARGIN_SHARE)))

    def share_that_is_free(self, command: ServeCommand) -> Settings:
        """Even with a cache of fixed size, vLLM starts on a GPU only if its share of the memory is free."""
        if not self.machine.gpus or not (budget := self.budget(command)) or budget.fixed_cache is None:
            return {}
        free = self.machine.available // self.machine.launches if self.machine.unified else budget.room
        # The server's own processes and their CUDA context come first.
        percent = math.floor(100 * (free - (2 * _MARGIN_BYTES if self.machine.unified else GIB)) / budget.total)
        return {SHARE: max(percent, 1) / 100} if percent < 100 * (command.number(SHARE) or DEFAULT_SHARE) - 1e-6 else {}

    def quicker_loader(self, command: ServeCommand) -> Settings:
        """On a GPU in host RAM, whole files are read sooner than mapped. They borrow the cache's room."""
        shapes, budget = (self.shape, *self.named.values()), self.budget(command)
        if not (self.machine.unified and self.machine.gpus and budget and self.shape) or budget.too_much():
            return {}
        if self.shape.stored_bytes < _SLOW_TO_LOAD or command.get(LOADER) or command.get("load-format"):
            return {}
        # What is not downloaded yet may be one file.
        largest = max((each.largest_file or each.stored_bytes) if each else math.inf for each in shapes)
        return {LOADER: "eager"} if _FILES_AT_ONCE * largest * gpus_used(command) < (budget.cache or 0) else {}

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
            after -= budget.engine + budget.claimed
        cores = self.machine.cores // self.machine.launches
        jobs = max(1, min(cores, before // _LARGE_COMPILER, after // _SMALL_COMPILER))
        given = command.env.get(COMPILERS, "")
        return min(jobs, int(given)) if given.isdecimal() and int(given) else jobs

    def _limits(self, command: ServeCommand) -> tuple[int, int]:
        if not (gpus := self.machine.gpus):
            return batch_limits(command, None, 0)
        return batch_limits(command, gpus[0].name, gpus[0].total or self.machine.total)

    def _unknown(self, command: ServeCommand) -> Iterator[str]:
        """A share caps the weights and the cache together. A cache of fixed size caps nothing else."""
        shape, fixed = self.shape_of(command), self._fixed_cache(command) is not None
        if command.get(BLOCKS) and (not shape or shape.unknown):
            yield f"the blocks of --{BLOCKS}"
        if fixed and not shape:
            yield f"the weights of {command.model}"
        if fixed and (drafter := drafting_model(command)) and not self.named.get(drafter):
            yield f"the weights of {drafter}"

    def _needs(self, command: ServeCommand, shape: ModelShape, workers: int, total: int) -> Needs:
        gpus = self.machine.gpus
        overheads = on_gpu(command, shape, gpus[0].name, total) if gpus else on_cpu(command, shape)
        # Data-parallel replicas divide the experts between them, and those are most of the weights.
        replicas = 1 if shape.experts > 1 else int(command.number("data-parallel-size") or 1)
        drafter = self.named.get(drafting_model(command) or "")
        stored = shape.weight_bytes(command) + (drafter.stored_bytes if drafter else 0)
        weights = stored * replicas // max(1, gpus_used(command))
        weights -= offloaded_weights(command, weights)
        loaded = _SURELY_LOADED_MULTIMODAL if shape.multimodal else _SURELY_LOADED
        reshaped = shape.stored_width and command.get("quantization")
        measured = not (shape.guessed or reshaped or command.get("offload-group-size"))
        cache, context = KvCache(shape, command), context_length(command, shape) or 0
        caches = [cache, KvCache(drafter, command)] if drafter else [cache]
        return Needs(
            weights=workers * weights,
            activations=workers * overheads.activations,
            fixed=workers * overheads.fixed,
            outside=overheads.outside,
            one_request=workers * sum(each.one_request(context, overheads.tokens) for each in caches) if context else 0,
            seqs=overheads.seqs,
            state_block=workers * cache.state_block_bytes if gpus else 0,
            doubt=int(_DOUBT_BYTES + _DOUBT_SHARE * weights) if gpus else 0,
            surely_weights=int(workers * weights * loaded / shape.padding) if measured else 0,
            surely_cache=0 if shape.unknown or not context else workers * cache.least(context),
            adapters=workers * adapters.slot_bytes(command, shape),
        )

    def _cap(self, command: ServeCommand, budget: MemoryBudget, engine: int) -> Settings:
        """The flag that holds the engine to about these bytes, but never below what it needs to start."""
        needs = budget.needs
        if (fixed := self._fixed_cache(command)) is not None:
            cache = max(fixed - (budget.engine - engine), int(1.1 * needs.one_request) if needs else 0, 64 * MIB)
            if cache >= fixed:
                return {}
            blocks = command.number(BLOCKS)
            return {BLOCKS: int(blocks * cache / fixed)} if blocks and needs else {KV_BYTES: cache // MIB * MIB}
        share = command.number(SHARE) or DEFAULT_SHARE
        per_percent = budget.engine / share / 100
        # An estimate that is too high must not keep the cap above what the pool can give.
        least = min(needs.besides_cache + needs.one_request + GIB, budget.room) if needs else 0
        percent = max(math.floor(engine / per_percent), math.ceil(least / per_percent - 1), 1)
        return {SHARE: min(share, percent / 100)}

    def _fixed_cache(self, command: ServeCommand) -> int | None:
        """A KV cache of fixed size overrides the share."""
        if (blocks := command.number(BLOCKS)) and (shape := self.shape_of(command)):
            default = _NEWER_BLOCK if self.takes_what_is_free else OLDER_BLOCK
            tokens = command.number("block-size") or (default if self.machine.gpus else _CPU_BLOCK)
            return int(blocks * KvCache(shape, command).block_bytes(int(tokens)))
        if fixed := command.number(KV_BYTES):
            return int(fixed)
        space = command.env.get("VLLM_CPU_KVCACHE_SPACE", "")
        return int(space) * GIB if space.isdecimal() and not self.machine.gpus else None
