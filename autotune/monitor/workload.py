"""Makes up one replica's requests from a service's metrics."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.errors import InputError
from autotune.files import write_whole
from autotune.monitor import series as s
from autotune.monitor.histogram import Histogram
from autotune.monitor.snapshot import looks_of
from autotune.monitor.traffic import traffic_of
from autotune.workload.formats.approximate import LINE_START

_FEWEST, _MOST = 10, 100_000


@dataclass(frozen=True)
class Written:
    path: str
    requests: int
    seconds: float
    replicas: int
    """It has one in this many of the service's requests."""
    service_requests_per_s: float
    is_part: bool
    """Whether it is only the busiest stretch of the range."""


def require_writable(path: Path) -> None:
    """Raises now, rather than after the watch."""
    if path.suffix.lower() != ".jsonl" or not path.resolve().parent.is_dir():
        raise InputError(f"--out {path} is no .jsonl file in a folder that exists.", "Write it like workload.jsonl.")
    try:
        with path.open(errors="replace") as file:
            is_ours = LINE_START.startswith(file.read(len(LINE_START)))
    except OSError as error:
        is_ours = isinstance(error, FileNotFoundError)
    if not is_ours:
        raise InputError(f"{path} was not written by `autotune watch`, so it is left alone.", "Choose another --out.")


def write_workload(path: Path, replicas: list[s.Replica]) -> Written:
    """Prompts and answers are paired by chance. All prompts for one model begin alike, as far as gives the hits."""
    chance, traffic = np.random.default_rng(0), traffic_of(replicas)
    prompts, answers = Histogram.of(replicas, s.PROMPTS), Histogram.of(replicas, s.ANSWERS)
    share = max(traffic.replicas, 1)
    times = _arrivals(replicas, share, chance)
    if len(times) < _FEWEST or not (prompts.buckets and answers.buckets):
        raise InputError(
            f"No workload was written: it needs {_FEWEST} requests a replica, and the histograms of their lengths.",
            f"Give a longer --for, and check that vllm:{s.PROMPTS}_bucket is collected.",
        )
    kept = _busiest(times)
    inputs, outputs = (chance.permutation(np.maximum(1, each.spread(len(kept)).round())) for each in (prompts, answers))
    shared, adapters = _shared_tokens(inputs, traffic.cache_hit_rate or 0), traffic.adapters
    models = [*adapters, None]
    chosen = np.searchsorted(np.cumsum(list(adapters.values())), chance.random(len(kept)))
    lines = []
    for time, prompt, answer, at in zip(kept - kept[0], inputs, outputs, chosen, strict=True):
        row = {"approximate": True, "arrival_s": round(time, 4), "input_tokens": int(prompt)}
        row |= {"output_tokens": int(answer), "shared_tokens": min(shared, int(prompt)), "model": models[at]}
        lines.append(json.dumps({name: value for name, value in row.items() if value is not None}) + "\n")
    try:
        write_whole(path, "".join(lines).encode())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.", "Choose another --out.") from None
    seconds = float(kept[-1] - kept[0])
    return Written(str(path), len(kept), seconds, share, share * len(kept) / seconds, len(kept) < len(times))


def _arrivals(replicas: list[s.Replica], share: int, chance: np.random.Generator) -> s.Floats:
    """What arrived between two samples has ended or is still there. Counting only the first would hide a rush."""
    times = [np.empty(0)]
    for replica in replicas:
        looks, ended = looks_of(replica), replica.increases(s.FINISHED)
        edges = np.array([look.time for look in looks])
        done = np.cumsum([sum(ended.get(look.time, ())) for look in looks])
        arrived = np.maximum.accumulate(done + [look.running + look.waiting for look in looks])
        counts = np.diff(np.floor(arrived / share + chance.random())).astype(int)
        times.append(chance.uniform(np.repeat(edges[:-1], counts), np.repeat(edges[1:], counts)))
    return np.sort(np.concatenate(times))


def _busiest(times: s.Floats) -> s.Floats:
    """Of too many, the stretch around the tenth of `_MOST` that came quickest."""
    if len(times) <= _MOST:
        return times
    rush = _MOST // 10
    middle = int((times[rush:] - times[:-rush]).argmin()) + rush // 2
    first = int(np.clip(middle - _MOST // 2, 0, len(times) - _MOST))
    return times[first : first + _MOST]


def _shared_tokens(inputs: s.Floats, hit_rate: float) -> int:
    lengths = np.append(0, np.sort(inputs))
    hits = np.cumsum(lengths) + lengths * np.arange(len(lengths))[::-1]
    return int(np.interp(hit_rate * inputs.sum(), hits, lengths))
