"""Fills in the defaults that vLLM derives at start-up, and applies its validity rules."""

from fake_vllm.config import Config

KV_BYTES_PER_TOKEN = 46_080  # SmolLM2-135M in float32
MODEL_CONTEXT = 8192


def resolve(parsed: dict, config: Config) -> dict:
    """Returns every flag by its dashed name."""
    flags = {name.replace("_", "-"): value for name, value in parsed.items()}

    def default(name: str, value: object) -> None:
        if flags[name] in (None, -1):
            flags[name] = value

    flags["model"] = flags.pop("model-tag") or flags["model"]
    default("served-model-name", [flags["model"]])
    default("enable-prefix-caching", True)
    default("enable-chunked-prefill", True)
    default("block-size", 128 if config.on_cpu else 16)
    default("max-model-len", min(MODEL_CONTEXT, kv_capacity(flags, config)))
    seqs = 128 if config.on_cpu else 256
    tokens = 2048 if flags["enable-chunked-prefill"] else max(2048, flags["max-model-len"])
    default("max-num-batched-tokens", min(tokens, (flags["max-num-seqs"] or seqs) * flags["max-model-len"]))
    default("max-num-seqs", min(seqs, flags["max-num-batched-tokens"]))
    return flags


def kv_capacity(flags: dict, config: Config) -> int:
    if config.kv_tokens is not None:
        return config.kv_tokens
    if fixed := flags["kv-cache-memory-bytes"]:
        return fixed // KV_BYTES_PER_TOKEN // flags["block-size"] * flags["block-size"]
    return 2**20


def problem(flags: dict, config: Config) -> str | None:
    """The real engine's reason for refusing these flags, if it has one."""
    seqs, tokens, context = flags["max-num-seqs"], flags["max-num-batched-tokens"], flags["max-model-len"]
    active, threshold = flags["max-num-active-seqs"] or seqs, flags["long-prefill-token-threshold"]
    capacity = kv_capacity(flags, config)
    if min(seqs, tokens) < 1:
        return "Input should be greater than or equal to 1"
    if tokens < context and not flags["enable-chunked-prefill"]:
        return f"max_num_batched_tokens ({tokens}) is smaller than max_model_len ({context})."
    if tokens < seqs:
        return f"max_num_batched_tokens ({tokens}) must be greater than or equal to max_num_seqs ({seqs})."
    if active > seqs:
        return f"max_num_active_seqs ({active}) cannot be greater than max_num_seqs ({seqs})."
    if threshold > context:
        return f"long_prefill_token_threshold ({threshold}) cannot be greater than the max_model_len ({context})."
    if capacity == 0:
        return "No available memory for the cache blocks."
    if capacity < context:
        return (
            f"To serve at least one request with the model's max seq len ({context}), "
            f"({kv_gib(context)} GiB KV cache is needed, which is larger than the available KV cache "
            f"memory ({kv_gib(capacity)} GiB). Based on the available memory, the estimated maximum "
            f"model length is {capacity}."
        )
    return None


def kv_gib(tokens: int) -> float:
    return round(tokens * KV_BYTES_PER_TOKEN / 2**30, 2)
