"""What one server did in a stretch of time."""

from dataclasses import dataclass, field

from autotune.engine.command import to_number
from autotune.monitor import series as s
from autotune.monitor.histogram import Histogram


@dataclass(frozen=True)
class Look:
    """One moment."""

    running: float
    waiting: float
    kv_use: float
    deferred: float = 0
    """Of those that wait, the ones that the scheduler passed over."""
    adapters: int = 0
    """Those that run. vLLM's front end hears of a request's adapter only with its first token."""
    time: float = 0


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """None, or an empty histogram, is unknown."""

    name: str = ""
    looks: tuple[Look, ...]
    seconds: float = 0
    requests: float = 0
    """Those that ended."""
    restarts: int = 0
    preemptions: float = 0
    prompts: Histogram = field(default_factory=Histogram)
    queue: Histogram = field(default_factory=Histogram)
    prefill: Histogram = field(default_factory=Histogram)
    gaps: Histogram = field(default_factory=Histogram)
    """Between one request's tokens."""
    step_tokens: float | None = None
    hit_rate: float | None = None
    usual_hit_rate: float | None = None
    caches_prefixes: bool | None = None
    cache_tokens: float | None = None
    acceptance: float | None = None
    """The share of drafted tokens that were accepted."""
    drafted_share: float = 0
    """Of a request's steps, those that had drafts."""
    max_sequences: float | None = None
    """No metric has it."""
    max_loras: float | None = None
    adapters: int = 0
    """All that ran at some time."""


# Fewer say little of a cache or a drafter.
_ENOUGH_TOKENS = 500


def snapshot_of(replica: s.Replica) -> Snapshot:
    looks, gaps = looks_of(replica), Histogram.of([replica], s.GAPS)
    earlier = replica.before(s.QUERIES)
    is_earlier_telling = earlier >= (replica.increase(s.QUERIES) or 0)
    return Snapshot(
        name=replica.name,
        looks=looks,
        seconds=looks[-1].time - looks[0].time if looks else 0,
        requests=replica.increase(s.FINISHED) or 0,
        restarts=max(
            (sum(map(float.__gt__, each.values, each.values[1:])) for each in replica.named(s.FINISHED)), default=0
        ),
        preemptions=replica.increase(s.PREEMPTIONS) or 0,
        prompts=Histogram.of([replica], s.PROMPTS),
        queue=Histogram.of([replica], s.QUEUE),
        prefill=Histogram.of([replica], s.PREFILL),
        gaps=gaps,
        step_tokens=Histogram.of([replica], s.STEPS).mean,
        hit_rate=share([replica], s.HITS, s.QUERIES),
        usual_hit_rate=replica.before(s.HITS) / earlier if earlier >= _ENOUGH_TOKENS and is_earlier_telling else None,
        caches_prefixes={"True": True, "False": False}.get(
            replica.label(s.CACHE_CONFIG, "enable_prefix_caching") or ""
        ),
        cache_tokens=_cache_tokens(replica),
        acceptance=share([replica], s.ACCEPTED, s.DRAFTED),
        drafted_share=min(1, (replica.increase(s.DRAFTS) or 0) / gaps.count) if gaps.count else 1,
        max_loras=to_number(replica.label(s.ADAPTERS, "max_lora") or ""),
        adapters=len(set[str]().union(*replica.active_adapters().values())),
    )


def looks_of(replica: s.Replica) -> tuple[Look, ...]:
    waiting, kv_use, adapters = replica.levels(s.WAITING), replica.levels(s.KV_USE), replica.active_adapters()
    deferred = replica.levels(s.BY_REASON, reason="deferred")
    return tuple(
        Look(
            sum(running),
            sum(waiting[time]),
            max(kv_use[time]),
            sum(deferred.get(time, ())),
            len(adapters.get(time, ())),
            time,
        )
        for time, running in replica.levels(s.RUNNING).items()
        if time in waiting and time in kv_use
    )


def share(replicas: list[s.Replica], part: str, whole: str) -> float | None:
    """Of two counters of tokens."""
    some, every = (sum(each.increase(name) or 0 for each in replicas) for name in (part, whole))
    return min(1, some / every) if every >= _ENOUGH_TOKENS else None


def _cache_tokens(replica: s.Replica) -> float | None:
    tokens, blocks, size = (
        to_number(replica.label(s.CACHE_CONFIG, name) or "")
        for name in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
    )
    return tokens or (blocks and size and blocks * size)
