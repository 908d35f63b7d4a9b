"""For each flag, the values that are valid here and could help. None needs a download."""

from collections.abc import Callable, Sequence

from autotune.engine.adapters import SLOTS, slots
from autotune.engine.backends import EXPERTS, LINEAR
from autotune.engine.command import UNSET, ServeCommand, Value
from autotune.engine.memory import BLOCKS, DEFAULT_SHARE, KV_BYTES, SHARE
from autotune.engine.rules import DATA, TENSOR, context_length, gpus_used, why_invalid
from autotune.engine.situation import Situation
from autotune.engine.space import doublings
from autotune.units import GIB

Offer = Sequence[Value] | str | None
"""Values to try beside the baseline's, or why there are none. None if the flag is beside the point."""

PREFIX_CACHING, EAGER, CACHE_TYPE = "enable-prefix-caching", "enforce-eager", "kv-cache-dtype"
ASYNC, CHUNKED_PREFILL = "async-scheduling", "enable-chunked-prefill"

# Below this share of repeated prompt tokens, a prefix cache has next to nothing to reuse.
_SHARED = 0.05
_LONG_PROMPT = 512
_OTHER_BACKENDS = 2
# These exist for flexibility or as a reference, and never for speed.
_SLOW_BACKENDS = ("flex_attention", "torch", "emulation", "batched", "unfused")
_LINEAR_KERNELS = ("cutlass", "flashinfer_cutlass", "marlin")


def higher_shares(s: Situation) -> Offer:
    if s.sets(KV_BYTES, BLOCKS):
        return f"--{BLOCKS if s.sets(BLOCKS) else KV_BYTES} overrides it"
    if s.fills_the_gpu:
        return "this vLLM takes all the memory that is free"
    if s.kv_pressure is not None and s.kv_pressure < 0.8:
        return "the KV cache already holds the highest load"
    if s.fits(s.baseline) is None:
        return "the GPU's memory cannot be read, so no higher value is known to be safe"
    share = s.baseline.number(SHARE) or DEFAULT_SHARE
    higher = sorted({round(min(share + step, 0.96), 2) for step in (0.02, 0.05, 0.1, 0.2)} - {share})
    fitting = [value for value in higher if value > share and s.fits(s.baseline.with_settings({SHARE: value}))]
    return fitting[-2:] or "no higher value fits the guard's budget"


def chunks(s: Situation) -> Offer:
    if s.baseline.get(CHUNKED_PREFILL) is False:
        return "chunked prefill is off"
    if s.longest_prompt < _LONG_PROMPT:
        return f"no prompt reaches {_LONG_PROMPT} tokens"
    budget = s.token_budget or 2048
    # A hybrid model's blocks can be over a thousand tokens, and older engines refuse a threshold below one.
    sizes = doublings(2048 if s.hybrid else 128, 32768)
    return [size for size in sizes if size < min(s.longest_prompt, budget)][-3:] or "the token budget is cap enough"


def chunked_prefill(s: Situation) -> Offer:
    if s.baseline.get(CHUNKED_PREFILL) is False:
        return [True]
    if s.hybrid:
        return "a hybrid model needs it on"
    context = context_length(s.baseline, s.shape)
    budget = s.token_budget
    return [False] if context and context <= budget else "switching it off needs a token budget of the whole context"


def block_sizes(s: Situation) -> Offer:
    return "vLLM chooses it for a hybrid model" if s.hybrid else [32, 64]


def prefix_caching(s: Situation) -> Offer:
    given, shares = s.baseline.get(PREFIX_CACHING), s.prefix_sharing >= _SHARED
    # Engines differ in their default for hybrid models.
    if given is False or (given is None and s.hybrid and shares):
        return [True] if shares else "it is off, and the prompts share almost nothing"
    return f"the prompts share {s.prefix_sharing:.0%} of their tokens, so it stays on" if shares else [False]


def async_scheduling(s: Situation) -> Offer:
    if s.on_cpu:
        return "the CPU back end forces it off"
    if s.baseline.get(ASYNC) is False:
        return [UNSET]
    return "speculation decides it" if s.sets("speculative-config") else [False]


def graph_sizes(s: Situation) -> Offer:
    if s.on_cpu or s.baseline.get("enforce-eager"):
        return "the engine captures no CUDA graphs"
    if s.sets("cudagraph-capture-sizes", "compilation-config"):
        return "the command sets the compilation's sizes or options itself"
    return [512, 1024]


def offloading(s: Situation) -> Offer:
    if s.on_cpu or s.unified:
        return "the KV cache is in host RAM already"
    if s.hybrid or s.sets("kv-transfer-config"):
        return "a hybrid model or a KV connector rules it out"
    if s.prefix_sharing < _SHARED or s.baseline.get(PREFIX_CACHING) is False:
        return "it only keeps shared prefixes, and none are reused here"
    size = min(64, s.spare_bytes // GIB // 2)
    return [size] if size >= 4 else "host RAM has too little to spare"


def replica_gpus(command: ServeCommand) -> int:
    """The GPUs that tensor and data parallelism divide between them."""
    return gpus_used(command) // int(command.number("pipeline-parallel-size") or 1)


def parallelism(s: Situation) -> Offer:
    gpus, own = replica_gpus(s.baseline), s.baseline.number(TENSOR) or 1
    if gpus == 1:
        return f"the command uses one GPU; --{TENSOR} in it fixes a larger count"
    if DATA in s.space or DATA not in s.flags:
        return f"--{DATA} is tuned already, or this vLLM lacks it"
    sizes = [size for size in range(1, gpus + 1) if gpus % size == 0 and size != own]
    splits = {size: s.baseline.with_settings({TENSOR: size, DATA: gpus // size}) for size in sizes}
    return [
        size for size, command in splits.items() if not why_invalid(command, s.shape, 0) and s.can_start(command)
    ] or f"the model fits no other split of {gpus} GPUs"


def fp8_cache(s: Situation) -> Offer:
    return "it needs a GPU" if s.on_cpu else ["fp8"]


def async_on(s: Situation) -> Offer:
    return [UNSET] if s.baseline.get(ASYNC) is False and not s.on_cpu else None


def chunked_prefill_on(s: Situation) -> Offer:
    return [UNSET] if s.baseline.get(CHUNKED_PREFILL) is False else None


def api_servers(s: Situation) -> Offer:
    return None if s.on_cpu or s.sets("api-server-count", DATA) else [4]


def stream_interval(s: Situation) -> Offer:
    return None if s.on_cpu or s.even_batch or s.sets("stream-interval") else [8]


def cuda_graphs(s: Situation) -> Offer:
    if not s.baseline.get(EAGER):
        return None
    return "the CPU back end has no CUDA graphs to gain" if s.on_cpu else [UNSET]


def prefix_caching_on(s: Situation) -> Offer:
    offer = prefix_caching(s)
    return offer if offer == [True] or s.baseline.get(PREFIX_CACHING) is False else None


def larger_cache(s: Situation) -> Offer:
    if not (size := s.baseline.number(KV_BYTES)) or s.sets(BLOCKS):
        return None
    larger = (int(factor * size) for factor in (4, 2, 1.25))
    fitting = [each for each in larger if s.fits(s.baseline.with_settings({KV_BYTES: each}))]
    return fitting[:1] or "no larger cache is known to fit the guard's budget"


def highest_share(s: Situation) -> Offer:
    offer = None if s.sets(KV_BYTES) else higher_shares(s)
    return offer[-1:] if isinstance(offer, list) else offer


def adapter_slots(s: Situation) -> Offer:
    """vLLM wants a place in host RAM for each slot."""
    if not 0 < (own := slots(s.baseline)) < s.adapters:
        return None
    most = int(min(s.adapters, s.baseline.number("max-cpu-loras") or s.adapters))
    counts = sorted({most, *(2**power for power in range(most.bit_length()))}, reverse=True)
    fitting = [each for each in counts if each > own and s.can_start(s.baseline.with_settings({SLOTS: each}))]
    return fitting[:1] or "no more slots fit the memory and --max-cpu-loras"


def layouts(s: Situation) -> Offer:
    return parallelism(s) if gpus_used(s.baseline) > 1 else None


def expert_parallel(s: Situation) -> Offer:
    applies = gpus_used(s.baseline) > 1 and s.shape and s.shape.experts > 1
    return [UNSET if s.baseline.get("enable-expert-parallel") else True] if applies else None


def backends(name: str) -> Callable[[Situation], Offer]:
    def offer(s: Situation) -> Offer:
        if s.on_cpu or (name == EXPERTS and not (s.shape and s.shape.experts > 1)):
            return None
        others = [
            each for each in s.backends.get(name, ())[1:] if not any(slow in each.lower() for slow in _SLOW_BACKENDS)
        ]
        return others[:_OTHER_BACKENDS] or ([UNSET] if s.sets(name) else "the engine's log names no other")

    return offer


def linear_kernels(s: Situation) -> Offer:
    """Only quantized layers have several kernels, and the log names just the one that was chosen."""
    if s.on_cpu or not (chosen := s.backends.get(LINEAR)):
        return None
    listed = s.flags[LINEAR].choices if LINEAR in s.flags else ()
    others = [each for each in _LINEAR_KERNELS if not chosen[0].lower().startswith(each.replace("_", ""))]
    return [each for each in others if each in listed or not listed][:_OTHER_BACKENDS]


def quantization(s: Situation) -> Offer:
    if s.on_cpu or not (s.shape and s.shape.stored_width) or s.sets("quantization"):
        return None
    # Engines that have this flag have renamed quantizing while loading.
    return ["fp8_per_tensor" if "quantization-config" in s.flags else "fp8"]


def unset_cache_type(s: Situation) -> Offer:
    return None if s.on_cpu or s.sets(CACHE_TYPE) or (s.shape and s.shape.cache_type) else ["fp8"]
