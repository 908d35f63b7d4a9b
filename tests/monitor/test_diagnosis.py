"""Each cause, from snapshots that are made up. benchmarks/watch.py plants them in an engine."""

from dataclasses import replace

import pytest

from autotune.monitor.diagnosis import diagnose
from autotune.monitor.histogram import Histogram
from autotune.monitor.snapshot import Look, Snapshot


def looks(running, waiting=0, kv_use=0.2, **more):
    """`running` is a number, or a range that it moves through."""
    each = running if isinstance(running, range) else [running]
    return tuple(Look(each[at % len(each)], waiting, kv_use, time=at, **more) for at in range(61))


HEALTHY = Snapshot(
    name="a",
    looks=looks(range(5, 12)),
    seconds=60,
    requests=300,
    prompts=Histogram(300, 300 * 800, {500: 0, 1000: 300}),
    prefill=Histogram(300, 300 * 0.05),
    gaps=Histogram(1000, 1000 * 0.017, {0.01: 0, 0.025: 1000}),
    step_tokens=40,
    hit_rate=0,
    cache_tokens=100_000,
)
LONG = Histogram(300, 300 * 7000, {5000: 0, 10_000: 300})
STALLS = Histogram(1000, 16 + 22, {0.01: 0, 0.025: 950, 0.4: 0, 0.5: 50})


@pytest.mark.parametrize(
    ("limiter", "changes"),
    [
        ("nothing", {}),
        ("nothing", {"prompts": LONG}),
        ("nothing", {"preemptions": 2}),
        ("nothing", {"looks": looks(range(5, 12), kv_use=0.95)}),
        ("nothing", {"acceptance": 0.1, "drafted_share": 0.05}),
        ("nothing", {"hit_rate": 0.1, "usual_hit_rate": 0.3}),
        ("nothing", {"looks": looks(range(5, 12), adapters=2), "max_loras": 2}),
        ("the sequence limit", {"looks": looks(16, 9)}),
        ("too much traffic", {"looks": looks(256, 90), "step_tokens": 2000}),
        ("too much traffic", {"looks": looks(range(20, 60), 30), "step_tokens": 2000}),
        ("too much traffic", {"looks": looks(2, 30), "prefill": Histogram(300, 100), "step_tokens": None}),
        ("KV capacity", {"looks": looks(16, 9, 0.97)}),
        ("KV capacity", {"looks": looks(3, 9, 0.7), "prompts": LONG, "cache_tokens": 28_000}),
        ("KV capacity", {"preemptions": 40}),
        ("adapter slots", {"looks": looks(range(2, 9), 9, deferred=9, adapters=1), "max_loras": 1}),
        ("adapter slots", {"looks": looks(range(2, 9), 9, adapters=1), "max_loras": 1, "adapters": 3}),
        ("the sequence limit", {"looks": looks(16, 9, adapters=1), "max_loras": 1, "adapters": 3}),
        ("long prompts", {"prompts": LONG, "gaps": STALLS}),
        ("no prefix cache", {"caches_prefixes": False}),
        ("prefix cache misses", {"hit_rate": 0.3, "usual_hit_rate": 0.8, "looks": looks(16, 9)}),
        ("rejected drafts", {"acceptance": 0.1, "drafted_share": 1}),
        ("cannot tell", {"requests": 3}),
        ("cannot tell", {"looks": ()}),
        ("cannot tell", {"queue": Histogram(300, 900)}),
        ("cannot tell", {"gaps": Histogram(), "prefill": Histogram()}),
        ("cannot tell", {"restarts": 20, "looks": looks(16, 9)}),
    ],
)
def test_what_limits_one_server(limiter, changes):
    found = diagnose([replace(HEALTHY, **changes)])
    assert found.limiter == limiter
    assert all(each.evidence and each.advice for each in found.findings)


def test_replicas():
    queued = replace(HEALTHY, name="b", looks=looks(16, 30))
    found = diagnose([HEALTHY, queued])
    assert [(each.cause, each.replicas) for each in found.findings] == [
        ("uneven replicas", ("b",)),
        ("the sequence limit", ("b",)),
    ]
    assert diagnose([replace(HEALTHY, looks=looks(16, 2)), queued]).limiter == "the sequence limit"


def test_a_histogram_gives_values_in_its_buckets_with_its_mean():
    values = Histogram(100, 100 * 1200, {500: 0, 1000: 50, 2000: 40, float("inf"): 10}).spread(100)
    assert values.mean() == pytest.approx(1200, rel=1e-3)
    assert [(values <= edge).sum() for edge in (499, 1000, 2000)] == [0, 50, 90]
