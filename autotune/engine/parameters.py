"""The table of the flags that need a launch: what a study tries of each, and what that may gain."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from autotune.engine import offers
from autotune.engine.adapters import SLOTS
from autotune.engine.backends import ATTENTION, EXPERTS, LINEAR
from autotune.engine.command import CHECKPOINT, UNSET, Flag, Value, same
from autotune.engine.drafters import drafters, named_drafters, ngram
from autotune.engine.flags import problem_with
from autotune.engine.live import CHUNK
from autotune.engine.memory import KV_BYTES, SHARE
from autotune.engine.offers import ASYNC, CACHE_TYPE, CHUNKED_PREFILL, EAGER, PREFIX_CACHING, Offer
from autotune.engine.rules import TENSOR, is_lossy
from autotune.engine.situation import Situation
from autotune.engine.space import Space
from autotune.engine.speculation import SPECULATION
from autotune.errors import InputError

Saving = Literal[
    "everything", "attention", "weights", "cache", "cache and attention", "prefixes", "kernel launches", "scheduling",
    "front end",
]  # fmt: skip


def _nothing(s: Situation) -> Offer:
    return None


@dataclass(frozen=True)
class Parameter:
    by_default: Callable[[Situation], Offer] = _nothing
    in_preset: Callable[[Situation], Offer] = _nothing
    saves: Saving = "everything"
    most: float = 1
    """Its prior: the largest likely gain, as a share of what that part of the engine's time could give."""
    unseen: float = 0
    """The same before any trial has shown where the time goes, as a share of the speed."""


# Of two kernels that the engine offers, the better is seldom faster by more than this share.
_KERNEL = 0.25
OTHER = Parameter(most=0.15)
PARAMETERS = {
    EAGER: Parameter(offers.cuda_graphs, saves="kernel launches", unseen=0.3),
    PREFIX_CACHING: Parameter(offers.prefix_caching_on, offers.prefix_caching, saves="prefixes"),
    ASYNC: Parameter(offers.async_on, offers.async_scheduling, saves="scheduling"),
    CHUNKED_PREFILL: Parameter(offers.chunked_prefill_on, offers.chunked_prefill, most=OTHER.most),
    SLOTS: Parameter(offers.adapter_slots, unseen=1),
    KV_BYTES: Parameter(offers.larger_cache, saves="cache"),
    SHARE: Parameter(offers.highest_share, offers.higher_shares, saves="cache"),
    TENSOR: Parameter(offers.layouts, offers.parallelism, most=0.5, unseen=0.5),
    "enable-expert-parallel": Parameter(offers.expert_parallel, most=OTHER.most),
    ATTENTION: Parameter(offers.backends(ATTENTION), saves="attention", most=_KERNEL),
    EXPERTS: Parameter(offers.backends(EXPERTS), saves="weights", most=_KERNEL),
    LINEAR: Parameter(offers.linear_kernels, saves="weights", most=_KERNEL),
    "api-server-count": Parameter(offers.api_servers, saves="front end", most=0.2),
    "stream-interval": Parameter(offers.stream_interval, saves="front end", most=0.2),
    "quantization": Parameter(offers.quantization, saves="weights", most=0.8, unseen=0.3),
    CACHE_TYPE: Parameter(offers.unset_cache_type, offers.fp8_cache, saves="cache and attention"),
    # Beyond what the engine model predicts of drafting.
    SPECULATION: Parameter(lambda s: drafters(s)[0] or None, ngram, most=0.3, unseen=0.3),
    CHECKPOINT: Parameter(unseen=1),
    CHUNK: Parameter(in_preset=offers.chunks),
    "block-size": Parameter(in_preset=offers.block_sizes),
    "max-cudagraph-capture-size": Parameter(in_preset=offers.graph_sizes),
    "kv-offloading-size": Parameter(in_preset=offers.offloading),
}
PRESETS = {
    "memory": (SHARE,),
    "prefill": (CHUNK, CHUNKED_PREFILL),
    "block-size": ("block-size",),
    "prefix-caching": (PREFIX_CACHING,),
    "async": (ASYNC,),
    "cuda-graphs": ("max-cudagraph-capture-size",),
    "kv-offload": ("kv-offloading-size",),
    "ngram": (SPECULATION,),
    "parallelism": (TENSOR,),
    "kv-type": (CACHE_TYPE,),
}
CACHE_FLAGS = tuple(name for name, each in PARAMETERS.items() if each.saves.startswith("cache"))


def parse_presets(given: str | Sequence[str] | None) -> tuple[str, ...]:
    names = [name.strip() for text in ([given] if isinstance(given, str) else given or ()) for name in text.split(",")]
    for name in names:
        if name not in (*PRESETS, "all"):
            near = "".join(f"Did you mean {each}? " for each in difflib.get_close_matches(name, PRESETS, n=1))
            raise InputError(f"There is no preset {name!r}.", f"{near}Use all, or any of: {', '.join(PRESETS)}.")
    return tuple(name for name in PRESETS if name in names or "all" in names)


def offered(presets: Iterable[str], s: Situation) -> tuple[Space, list[str]]:
    """The presets' flags, each with the baseline's own value first, and a sentence for each that is left out."""
    names = (name for preset in presets for name in PRESETS[preset])
    space, left_out = _usable({name: PARAMETERS[name].in_preset(s) for name in names}, s)
    return {name: (s.baseline.setting(name), *values) for name, values in space.items()}, left_out


def parameters(s: Situation, wanted: bool) -> tuple[Space, list[str]]:
    """Each flag's other values, and a sentence for each that is left out. Unless `wanted`, only the named drafters."""
    configs, reasons = drafters(s)
    named: dict[str, Offer] = {SPECULATION: [each for each in configs if each in named_drafters(s)] or None}
    space, left_out = _usable({name: each.by_default(s) for name, each in PARAMETERS.items()} if wanted else named, s)
    undrafted = [f"{SPECULATION}: {reason}" for reason in reasons if wanted or (s.drafters and not configs)]
    return space, undrafted + left_out


def _usable(by_flag: dict[str, Offer], s: Situation) -> tuple[Space, list[str]]:
    open_offers = ((name, offer) for name, offer in by_flag.items() if offer is not None and name not in s.space)
    found = {name: _accepted(name, offer, s) for name, offer in open_offers}
    space = {name: tuple(values) for name, values in found.items() if not isinstance(values, str)}
    return space, [f"{name}: {reason}" for name, reason in found.items() if name not in space]


def _accepted(name: str, values: Sequence[Value] | str, s: Situation) -> Sequence[Value] | str:
    if name not in s.flags:
        return "this vLLM lacks it"
    if isinstance(values, str):
        return values
    if not s.allow_lossy and any(is_lossy(name, value) for value in values):
        return "it changes answers, so it needs --allow-lossy"
    new = [value for value in values if not same(value, s.baseline.setting(name))]
    accepted = [value for value in new if value == UNSET or not problem_with(Flag.of(name, value), s.flags)]
    return accepted or "this vLLM has no other value worth trying"
