"""What a change that needs a launch may gain before it is measured, by where the best trial's time went."""

from dataclasses import dataclass

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.parameters import OTHER, PARAMETERS, Saving
from autotune.estimates.batch import NEARLY_FULL, cached_share
from autotune.estimates.drafting import drafting_of

# What launching a step's kernels one by one takes, and what scheduling it takes.
_LAUNCHING_S, _SCHEDULING_S = 0.01, 0.003
# One API server streams about this many tokens a second before it holds the engine back.
_BUSY_FRONT_END = 5000
# Sessions that find less than this share of their histories in the cache evict one another.
_KEPT = 0.8
# Attention's share of reading a prompt of a few thousand tokens.
_OF_READING = 0.1


@dataclass(frozen=True)
class Prior:
    gain: float
    """The most that is likely, as a share. For drafting, beyond what the engine model predicts."""
    because: str = ""


def prior(study: Study, best: Measurement | None, name: str) -> Prior:
    parameter = PARAMETERS.get(name, OTHER)
    if not best:
        return Prior(parameter.unseen)
    whole = _savings(study, best)[parameter.saves]
    return Prior(parameter.most * whole.gain, whole.because)


def _savings(study: Study, best: Measurement) -> dict[Saving, Prior]:
    work, result = study.work, best.result
    assert work
    step_s = max((result.metrics.tpot.mean or 0) * drafting_of(study, best.command).tokens, 1e-3)
    reading = min(0.9, result.throughput * work.means.prompt / work.means.answer * work.pace.token_s)
    batch = result.throughput * (result.metrics.tpot.mean or 0)
    contexts = batch * (work.means.running_prompt + work.means.running_age) * work.token_weight
    attention = (1 - reading) * (contexts / (1 + contexts) if work.token_weight else 0.5) + _OF_READING * reading
    in_attention = f"attention takes about {attention:.0%} of the time"
    full, roomy = fills_cache(study, best) and Prior(0.5, "the KV cache is the limit"), "the KV cache is not the limit"
    saved, streamed = reading * work.prefix_sharing, result.throughput
    return {
        "everything": Prior(1),
        "attention": Prior(attention, in_attention),
        "weights": Prior(1 - attention, in_attention),
        "cache": full or Prior(0, roomy),
        "cache and attention": full or Prior(attention / 2, f"{roomy}, and {in_attention}"),
        "prefixes": Prior(saved / (1 - saved), f"reading shared prefixes takes about {saved:.0%} of the time"),
        "kernel launches": Prior(min(1, 0.05 + _LAUNCHING_S / step_s)),
        "scheduling": Prior(_SCHEDULING_S / step_s, f"scheduling is little of a step of {1000 * step_s:.0f} ms"),
        "front end": Prior(streamed > _BUSY_FRONT_END, f"the front end streams only {streamed:,.0f} tokens a second"),
    }


def fills_cache(study: Study, trial: Measurement) -> bool:
    """A search of the loads stops just short of a full cache."""
    if not (use := trial.result.engine) or not study.work:
        return False
    is_short_of_it = study.work.ladder and not study.fixed_load and use.peak_kv_use > NEARLY_FULL
    return use.is_full or evicts(study, trial) or is_short_of_it


def evicts(study: Study, trial: Measurement) -> bool:
    """The engine counts only running requests as use of its cache, so sessions that lose theirs show in the hits."""
    hits = trial.result.engine.cache_hit_rate if trial.result.engine else None
    return study.traffic.has_sessions and hits is not None and hits < _KEPT * cached_share(study, trial.command)
