"""What each layer of a model keeps in the cache, by the many ways in which configs say so."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

Config = dict[str, Any]

_FULL, _SLIDING, _CHUNKED, _RECURRENT, _NONE = (
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "mamba",
    "mlp",
)
FEED_FORWARD = (_NONE, "moe", "E", "-")
_KINDS = {
    **dict.fromkeys((_FULL, "attention", "deepseek_sparse_attention", "*"), _FULL),
    **dict.fromkeys((_RECURRENT, "linear_attention", "M"), _RECURRENT),
    **dict.fromkeys(FEED_FORWARD, _NONE),
    _SLIDING: _SLIDING,
    _CHUNKED: _CHUNKED,
}


@dataclass(frozen=True)
class Attention:
    heads: int
    """Of keys and values. Tensor parallelism divides them, down to one."""
    values: float
    """For one token and one head."""
    window: int | None = None
    """How far back it looks, if not over the whole context."""
    index_bytes: int = 0
    """For one token, in the cache from which sparse attention picks its tokens."""
    width: int | None = None
    """Bytes a value, where `--kv-cache-dtype` does not decide them."""


@dataclass(frozen=True)
class Recurrent:
    state_bytes: int
    copies: int = 2
    """How many a request holds with prefix caching. Mamba also keeps one from inside its prompt."""


Layers = tuple[tuple[Attention | Recurrent, int], ...]
"""Each kind of layer, and how many there are."""


def cache_layers(text: Config) -> tuple[Layers, list[str]]:
    """Also returns the types of layer that are unknown, which count as full attention."""
    if text.get("compress_ratios"):
        return tuple(Counter(_compressed(text)).items()), []
    named = layer_types(text)
    # The last layers may read the cache of earlier ones.
    own = named[: len(named) - int(text.get("num_kv_shared_layers") or 0)]
    layers = (_layer(text, _KINDS.get(name, _FULL), at) for at, name in enumerate(own))
    return tuple(Counter(filter(None, layers)).items()), sorted(set(named) - _KINDS.keys())


def layer_types(text: Config) -> list[str]:
    if named := text.get("layer_types") or text.get("layers_block_type") or text.get("hybrid_override_pattern"):
        return list(map(str, named))[: text.get("num_hidden_layers")]
    if pattern := text.get("hybrid_layer_pattern"):
        return [_SLIDING if each else _FULL for each in pattern]
    if blocks := text.get("block_configs"):
        idle = ("no_op", "replace_with_linear")
        return [_NONE if any(map(block["attention"].get, idle)) else _FULL for block in blocks]
    numbers = range(1, min(int(text["num_hidden_layers"]), 10_000) + 1)
    if linear := text.get("linear_attn_config"):
        return [_FULL if number in linear["full_attn_layers"] else _RECURRENT for number in numbers]
    if period := text.get("full_attention_interval") or text.get("attn_layer_period"):
        other = _RECURRENT
    elif text.get("attention_chunk_size"):
        period, other = text.get("no_rope_layer_interval") or 4, _CHUNKED
    elif text.get("sliding_window") and text.get("use_sliding_window") is not False:
        period, other = text.get("sliding_window_pattern") or len(numbers) + 1, _SLIDING
    else:
        period, other = 1, _FULL
    period = len(period) if isinstance(period, str) else period
    return [other if number % period else _FULL for number in numbers]


def _layer(text: Config, kind: str, at: int) -> Attention | Recurrent | None:
    if kind == _NONE:
        return None
    if kind == _RECURRENT:
        return Recurrent(_state_bytes(text), 3 if text.get("mamba_num_heads") else 2)
    if text.get("kv_lora_rank"):
        return _latent(text, at)

    def own(name: str, of_global_layers: str = "") -> Any:
        return text.get(of_global_layers if kind == _FULL else f"swa_{name}") or text.get(name)

    queries = int(text["num_attention_heads"])
    heads = own("num_key_value_heads", "num_global_key_value_heads") or queries
    if blocks := text.get("block_configs"):
        heads = queries // blocks[at]["attention"]["n_heads_in_group"]
    key = own("head_dim", "global_head_dim") or text["hidden_size"] // queries
    window = {_SLIDING: "sliding_window", _CHUNKED: "attention_chunk_size"}.get(kind, "")
    return Attention(int(heads), int(key + (own("v_head_dim") or key)), text.get(window) and int(text[window]))


def _latent(text: Config, at: int) -> Attention:
    """One vector serves every head, so each GPU holds all of it."""
    layer = Attention(1, int(text["kv_lora_rank"]) + int(text.get("qk_rope_head_dim", 0)))
    borrows_index = (text.get("indexer_types") or [])[at : at + 1] == ["shared"]
    if not (index := text.get("index_head_dim")) or borrows_index:
        return layer
    # A byte a value, and a scale.
    return replace(layer, index_bytes=int(index) + 4)


def _compressed(text: Config) -> list[Attention]:
    """Each layer has a short window, and most a summary of the rest. Logs show two bytes a value, whatever the type."""
    ratios = text["compress_ratios"][: text["num_hidden_layers"]]
    values, index = int(text["head_dim"]), int(text.get("index_head_dim", 128))
    summaries = [Attention(1, (values + index * (ratio == 4)) / ratio, width=2) for ratio in ratios if ratio]
    return [*summaries, *(Attention(1, values, int(text["sliding_window"]), width=2) for _ in ratios)]


def _state_bytes(text: Config) -> int:
    """The state, and the last inputs of its convolution in 16 bits."""
    if heads := text.get("linear_num_value_heads"):
        key, value = text["linear_key_head_dim"], text["linear_value_head_dim"]
        state, channels = heads * key * value, 2 * text["linear_num_key_heads"] * key + heads * value
    elif linear := text.get("linear_attn_config"):
        inner = linear["num_heads"] * linear["head_dim"]
        state, channels = inner * linear["head_dim"], 3 * inner
    else:
        inner = text.get("mamba_num_heads", 0) * text.get("mamba_head_dim", 0) or 2 * text["hidden_size"]
        size = text.get("ssm_state_size") or text.get("mamba_d_state") or 128
        state, channels = inner * size, inner + 2 * size * text.get("n_groups", 0)
    width = 4 if (text.get("mamba_ssm_dtype") or text.get("mamba_ssm_cache_dtype") or "float32") == "float32" else 2
    return int(state * width + channels * ((text.get("linear_conv_kernel_dim") or text.get("conv_kernel", 4)) - 1) * 2)
