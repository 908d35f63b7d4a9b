"""The most that a lever is likely to gain, by where the best trial's time went. These only order and spare launches."""

from dataclasses import dataclass

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.command import CHECKPOINT
from autotune.engine.levers import ATTENTION, CACHE_TYPE, EAGER, EXPERTS, LINEAR, PREFIX_CACHING
from autotune.engine.memory import KV_BYTES, SHARE
from autotune.engine.rules import TENSOR
from autotune.planner.capacity import cached_share
from autotune.planner.drafting import drafting_of

EARNED = 0.05
"""A further change is kept only if its trial leads by this much, so a lever with a lower ceiling gets no launch."""
CACHE_LEVERS = (KV_BYTES, SHARE, CACHE_TYPE)
# What launching a step's kernels one by one takes, and what scheduling it takes.
_LAUNCHING_S, _SCHEDULING_S = 0.01, 0.003
# One API server streams about this many tokens a second before it holds the engine back.
_BUSY_FRONT_END = 5000
# Of two kernels that the engine offers, the better is seldom faster by more than this share.
_KERNEL = 0.25
_NEARLY_FULL = 0.8
# Sessions that find less than this share of their histories in the cache evict one another.
_KEPT = 0.8
# Attention's share of reading a prompt of a few thousand tokens.
_OF_READING = 0.1


@dataclass(frozen=True)
class Ceiling:
    gain: float
    """As a share."""
    because: str


def ceiling(study: Study, best: Measurement, name: str) -> Ceiling:
    work, result = study.work, best.result
    assert work
    step_s = max((result.metrics.tpot.mean or 0) * drafting_of(study, best.command).tokens, 1e-3)
    reading = min(0.9, result.throughput * work.means.prompt / work.means.answer * work.pace.token_s)
    batch = result.throughput * (result.metrics.tpot.mean or 0)
    contexts = batch * (work.means.running_prompt + work.means.running_age) * work.token_weight
    attention = (1 - reading) * (contexts / (1 + contexts) if work.token_weight else 0.5) + _OF_READING * reading
    in_attention = f"attention takes about {attention:.0%} of the time"
    if name in CACHE_LEVERS:
        if fills_cache(study, best):
            return Ceiling(0.5, "the KV cache is the limit")
        roomy = "the KV cache is not the limit"
        return Ceiling(attention / 2, f"{roomy}, and {in_attention}") if name == CACHE_TYPE else Ceiling(0, roomy)
    if name in ("api-server-count", "stream-interval"):
        is_busy = result.throughput > _BUSY_FRONT_END
        return Ceiling(0.2 * is_busy, f"the front end streams only {result.throughput:,.0f} tokens a second")
    saved = reading * work.prefix_sharing
    return {
        EAGER: Ceiling(min(1, 0.05 + _LAUNCHING_S / step_s), ""),
        "async-scheduling": Ceiling(
            _SCHEDULING_S / step_s, f"scheduling is little of a step of {1000 * step_s:.0f} ms"
        ),
        PREFIX_CACHING: Ceiling(saved / (1 - saved), f"reading shared prefixes takes about {saved:.0%} of the time"),
        ATTENTION: Ceiling(_KERNEL * attention, in_attention),
        EXPERTS: Ceiling(_KERNEL * (1 - attention), in_attention),
        LINEAR: Ceiling(_KERNEL * (1 - attention), in_attention),
        TENSOR: Ceiling(0.5, ""),
        CHECKPOINT: Ceiling(1, ""),
        "quantization": Ceiling(0.8 * (1 - attention), in_attention),
    }.get(name, Ceiling(0.1, ""))


def fills_cache(study: Study, trial: Measurement) -> bool:
    """A search of the loads stops just short of a full cache."""
    if not (use := trial.result.engine) or not study.work:
        return False
    return (
        use.is_full
        or evicts(study, trial)
        or (study.work.ladder and not study.fixed_load and use.peak_kv_use > _NEARLY_FULL)
    )


def evicts(study: Study, trial: Measurement) -> bool:
    """The engine counts only running requests as use of its cache, so sessions that lose theirs show in the hits."""
    hits = trial.result.engine.cache_hit_rate if trial.result.engine else None
    return study.has_sessions and hits is not None and hits < _KEPT * cached_share(study, trial.command)
