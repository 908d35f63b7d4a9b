"""vLLM's metrics over time, whether they were scraped here or come from Prometheus."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

RUNNING, WAITING, BY_REASON = "num_requests_running", "num_requests_waiting", "num_requests_waiting_by_reason"
KV_USE, PREEMPTIONS, FINISHED = "kv_cache_usage_perc", "num_preemptions_total", "request_success_total"
QUERIES, HITS = "prefix_cache_queries_total", "prefix_cache_hits_total"
DRAFTS, DRAFTED, ACCEPTED = (f"spec_decode_num_{each}_total" for each in ("drafts", "draft_tokens", "accepted_tokens"))
CACHE_CONFIG, ADAPTERS = "cache_config_info", "lora_requests_info"
PROMPTS, ANSWERS, STEPS = "request_prompt_tokens", "request_generation_tokens", "iteration_tokens_total"
QUEUE, PREFILL = "request_queue_time_seconds", "request_prefill_time_seconds"
FIRST_TOKEN, GAPS = "time_to_first_token_seconds", "inter_token_latency_seconds"

LEVELS = (RUNNING, WAITING, BY_REASON, KV_USE, FINISHED)
"""These are needed at every moment. Of the rest, only the totals are."""
TOTALS = (
    *(PREEMPTIONS, QUERIES, HITS, DRAFTS, DRAFTED, ACCEPTED),
    *(f"{name}_{part}" for name in (STEPS, QUEUE, PREFILL) for part in ("sum", "count")),
    *(f"{name}_{part}" for name in (PROMPTS, ANSWERS, FIRST_TOKEN, GAPS) for part in ("sum", "count", "bucket")),
)
INFOS = (CACHE_CONFIG, ADAPTERS)
# Collectors that allow no colon write an underscore, and Ray puts its own name first.
PREFIX = "(?:ray_)?vllm[:_]"

Floats = NDArray[np.float64]


@dataclass
class Series:
    name: str
    """Without its prefix."""
    labels: Mapping[str, str]
    times: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    @property
    def steps(self) -> Floats:
        """A counter's increase from each sample to the next. One that falls has begun anew."""
        values = np.array(self.values)
        steps = np.diff(values)
        return np.where(steps < 0, values[1:], steps)

    def since(self, start: float) -> "Series":
        first = bisect_left(self.times, start)
        return Series(self.name, self.labels, self.times[first:], self.values[first:])


def short_name(metric: str) -> str:
    return re.sub(f"^{PREFIX}", "", metric)


@dataclass(frozen=True)
class Replica:
    """One server. With data parallelism, its engines are added up."""

    name: str
    series: list[Series]

    def since(self, start: float) -> "Replica":
        return Replica(self.name, [each.since(start) for each in self.series])

    def named(self, name: str, **labels: str) -> list[Series]:
        return [each for each in self.series if each.name == name and labels.items() <= each.labels.items()]

    def increase(self, name: str) -> float | None:
        found = self.named(name)
        return float(sum(each.steps.sum() for each in found)) if found else None

    def before(self, name: str) -> float:
        """What a counter had counted when it was first seen."""
        return sum(each.values[0] for each in self.named(name) if each.values)

    def levels(self, name: str, **labels: str) -> dict[float, list[float]]:
        """Each engine's value of a gauge, by the time."""
        return _by_time((each.times, each.values) for each in self.named(name, **labels))

    def increases(self, name: str) -> dict[float, list[float]]:
        return _by_time((each.times[1:], each.steps.tolist()) for each in self.named(name))

    def active_adapters(self) -> dict[float, frozenset[str]]:
        """vLLM keeps a series for every set of adapters that it ever had, whose value is when it last had it."""
        latest: dict[float, tuple[float, frozenset[str]]] = {}
        for each in self.named(ADAPTERS):
            listed = ",".join(each.labels.get(f"{kind}_lora_adapters", "") for kind in ("running", "waiting"))
            names = frozenset(listed.split(",")) - {""}
            for time, stamp in zip(each.times, each.values, strict=True):
                if time not in latest or stamp > latest[time][0]:
                    latest[time] = stamp, names
        return {time: names for time, (_, names) in latest.items()}

    def label(self, metric: str, name: str) -> str | None:
        """As it was last."""
        seen = [
            (each.times[-1], each.labels[name]) for each in self.named(metric) if each.times and name in each.labels
        ]
        return max(seen)[1] if seen else None


def _by_time(pairs: Iterable[tuple[list[float], list[float]]]) -> dict[float, list[float]]:
    found = defaultdict(list)
    for times, values in pairs:
        for time, value in zip(times, values, strict=True):
            found[time].append(value)
    return dict(sorted(found.items()))
