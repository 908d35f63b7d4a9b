"""The traffic of a service in figures, and how it differs from that of another range."""

from collections import Counter
from dataclasses import dataclass
from math import log
from statistics import fmean

from autotune.monitor import series as s
from autotune.monitor.histogram import Histogram
from autotune.monitor.snapshot import looks_of, share
from autotune.units import format_duration

_CHANGED = 1.25


@dataclass(frozen=True)
class Traffic:
    """Of all replicas together. Times are in seconds, and None is unknown."""

    replicas: int
    """The most that ran at once."""
    requests_per_s: float | None
    prompt_tokens: float | None
    prompt_tokens_p95: float | None
    answer_tokens: float | None
    queue_s: float | None
    ttft_p95: float | None
    token_gap_s: float | None
    peak_kv_use: float | None
    preemptions_per_request: float | None
    cache_hit_rate: float | None
    acceptance: float | None
    adapters: dict[str, float]
    """The estimated share of requests for each."""


_SHOWN = {
    "replicas": ("Replicas", "{:,}".format, 0),
    "requests_per_s": ("Requests a second", "{:,.3g}".format, 0),
    "prompt_tokens": ("Prompt tokens, mean", "{:,.0f}".format, 0),
    "prompt_tokens_p95": ("Prompt tokens, p95", "{:,.0f}".format, 0),
    "answer_tokens": ("Answer tokens, mean", "{:,.0f}".format, 0),
    "queue_s": ("Wait in the queue, mean", format_duration, 0.05),
    "ttft_p95": ("First token, p95", format_duration, 0.05),
    "token_gap_s": ("Between tokens, mean", format_duration, 0),
    "peak_kv_use": ("KV cache, peak", "{:.0%}".format, 0.1),
    "preemptions_per_request": ("Preemptions a request", "{:.2g}".format, 0.01),
    "cache_hit_rate": ("Prefix cache hits", "{:.0%}".format, 0.1),
    "acceptance": ("Drafts accepted", "{:.0%}".format, 0.1),
}
"""Each figure's title, its format, and the least difference that matters."""


def traffic_of(replicas: list[s.Replica]) -> Traffic:
    looks = list(filter(None, map(looks_of, replicas)))
    spans = [(each[0].time, each[-1].time) for each in looks]
    seconds = max(end for _, end in spans) - min(start for start, _ in spans) if spans else 0
    requests, preemptions = (sum(each.increase(name) or 0 for each in replicas) for name in (s.FINISHED, s.PREEMPTIONS))
    prompts = Histogram.of(replicas, s.PROMPTS)
    return Traffic(
        replicas=max((sum(start <= (low + high) / 2 <= end for start, end in spans) for low, high in spans), default=0),
        requests_per_s=requests / seconds if seconds else None,
        prompt_tokens=prompts.mean,
        prompt_tokens_p95=float(prompts.spread(100)[94]) if prompts.buckets else None,
        answer_tokens=Histogram.of(replicas, s.ANSWERS).mean,
        queue_s=Histogram.of(replicas, s.QUEUE).mean,
        ttft_p95=Histogram.of(replicas, s.FIRST_TOKEN).quantile(0.95),
        token_gap_s=Histogram.of(replicas, s.GAPS).mean,
        peak_kv_use=max((look.kv_use for each in looks for look in each), default=None),
        preemptions_per_request=preemptions / requests if requests else None,
        cache_hit_rate=share(replicas, s.HITS, s.QUERIES),
        acceptance=share(replicas, s.ACCEPTED, s.DRAFTED),
        adapters=_adapters(replicas, [look.running for each in looks for look in each]),
    )


def _adapters(replicas: list[s.Replica], running: list[float]) -> dict[str, float]:
    """vLLM says only which adapters run. With random arrivals, a mean of n leaves none e^-n of the time.

    Those that are never idle, and the base model, get equal parts of the rest.
    """
    moments = [names for each in replicas for names in each.active_adapters().values()]
    active = Counter(name for names in moments for name in names)
    if not (active and any(running)):
        return {}
    rare = {
        name: -log(1 - times / len(moments)) / fmean(running)
        for name, times in active.items()
        if times < 0.95 * len(moments)
    }
    known, busy = sum(rare.values()), active.keys() - rare.keys()
    shares = {name: each / max(known, 1) for name, each in rare.items()}
    return dict(sorted((shares | dict.fromkeys(busy, max(0, 1 - known) / (len(busy) + 1))).items()))


def changes(now: Traffic, before: Traffic) -> list[str]:
    """The names of the figures that differ by a quarter or more."""
    changed = []
    for name, (_, _, least) in _SHOWN.items():
        if None not in (pair := (getattr(now, name), getattr(before, name))):
            low, high = sorted(pair)
            changed += [name] * (high - low > least and high >= _CHANGED * low)
    return changed + ["adapters"] * (now.adapters.keys() != before.adapters.keys())


def described(traffic: Traffic) -> dict[str, tuple[str, str]]:
    """Each figure's title and text, by its name. An unknown one has no text."""
    figures = {name: (title, getattr(traffic, name), form) for name, (title, form, _) in _SHOWN.items()}
    texts = {name: (title, "" if value is None else form(value)) for name, (title, value, form) in figures.items()}
    return texts | {"adapters": ("Adapters", ", ".join(traffic.adapters))}
