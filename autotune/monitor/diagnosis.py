"""What limits a server, from its metrics alone. `watch`, `replay` and a study's report all ask here."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, get_args

import numpy as np

from autotune.monitor.snapshot import Look, Snapshot
from autotune.units import count, format_duration

# A cause comes before those that it can bring about.
Cause = Literal[
    "uneven replicas",
    "prefix cache misses",
    "KV capacity",
    "adapter slots",
    "the sequence limit",
    "no prefix cache",
    "too much traffic",
    "long prompts",
    "rejected drafts",
]

_FEWEST_REQUESTS, _FEWEST_LOOKS = 10, 3
_NOTICED_S = 0.1
_MOSTLY = 0.6
_DEFAULT_SEQUENCES = (128, 256, 1024)
# A GPU's step of this many tokens is bound by arithmetic, so a larger batch makes hardly more in a second.
_FULL_STEP = 512
_LONG_PROMPT = 512
_STALL, _STALLED_SHARE = 4, 0.25
_POOR_ACCEPTANCE = 0.25


@dataclass(frozen=True)
class Finding:
    cause: Cause
    evidence: str
    advice: str
    replicas: tuple[str, ...] = ()


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    """The one to act on comes first."""
    doubts: list[str]
    """Why there may be a cause that was not found."""

    @property
    def limiter(self) -> str:
        return self.findings[0].cause if self.findings else "cannot tell" if self.doubts else "nothing"

    def finding(self, cause: Cause) -> Finding | None:
        return next((each for each in self.findings if each.cause == cause), None)


def diagnose(snapshots: Sequence[Snapshot]) -> Diagnosis:
    """Of a service's replicas. A cause's evidence is that of the replica with the longest queue."""
    usable = sorted((each for each in snapshots if each.looks and not _is_several(each)), key=_waiting, reverse=True)
    found = defaultdict(list)
    for each in usable:
        checks = (_uneven(each, usable), _prefix_cache(each), _queue(each), _stalls(each), _drafts(each))
        for finding in filter(None, checks):
            found[finding.cause].append((each.name, finding))
    findings = [
        replace(found[cause][0][1], replicas=tuple(name for name, _ in found[cause]))
        for cause in get_args(Cause)
        if cause in found
    ]
    return Diagnosis(findings, _doubts(snapshots, usable))


def _doubts(snapshots: Sequence[Snapshot], usable: Sequence[Snapshot]) -> list[str]:
    doubts = [f"{each.name} has no metrics of its queue and its KV cache." for each in snapshots if not each.looks]
    doubts += [
        f"The counters of {each.name} fell {each.restarts} times. If it does not keep restarting, it is a load "
        "balancer: name each replica."
        for each in snapshots
        if _is_several(each)
    ]
    if usable and (requests := sum(each.requests for each in usable)) < _FEWEST_REQUESTS:
        doubts.append(f"Only {count(round(requests), 'request')} ended. Watch for longer, or at a busier time.")
    for each in (each for each in usable if each.requests >= _FEWEST_REQUESTS):
        if _is_wait_long(each) and not _queued_looks(each):
            wait = format_duration(_wait_s(each) or 0)
            doubts.append(f"Requests waited {wait} at {each.name}, in bursts too brief to show their cause.")
        if not (each.gaps.buckets or each.prefill.count):
            doubts.append(f"{each.name} has no histograms of its latency, so stalls would not show.")
    return doubts


def _is_several(snapshot: Snapshot) -> bool:
    return snapshot.restarts >= 2 and snapshot.restarts > snapshot.seconds / 60


def _waiting(snapshot: Snapshot) -> float:
    return fmean(look.waiting for look in snapshot.looks)


def _wait_s(snapshot: Snapshot) -> float | None:
    """The histogram has only requests that have ended. A queue that grows shows first by Little's law."""
    if not snapshot.seconds:
        return None
    return max(snapshot.queue.mean or 0, _waiting(snapshot) * snapshot.seconds / max(snapshot.requests, 1))


def _is_wait_long(snapshot: Snapshot) -> bool:
    """Waiting for one other prompt to be read is the lot of a healthy server."""
    wait = _wait_s(snapshot)
    return wait is not None and wait >= max(_NOTICED_S, snapshot.prefill.mean or 0)


def _queued_looks(snapshot: Snapshot) -> list[Look]:
    """Empty unless the queue matters. A snapshot with no duration has the peaks of a pass as its one look."""
    queued = [look for look in snapshot.looks if look.waiting]
    return queued if not snapshot.seconds or (_is_wait_long(snapshot) and len(queued) >= _FEWEST_LOOKS) else []


def _mostly(queued: Sequence[Look], holds: Sequence[bool]) -> bool:
    return bool(queued and np.average(holds, weights=[look.waiting for look in queued]) >= _MOSTLY)


def _queue(snapshot: Snapshot) -> Finding | None:
    queued = _queued_looks(snapshot)
    wait = _wait_s(snapshot)
    waited = f"Up to {max(look.waiting for look in snapshot.looks):,.0f} requests waited"
    waited += f", for {format_duration(wait)} on average" if wait else ""
    if _fills_cache(snapshot, queued):
        size = f" of {snapshot.cache_tokens:,.0f} tokens" if snapshot.cache_tokens else ""
        return Finding(
            "KV capacity",
            f"The KV cache{size} was up to {max(look.kv_use for look in snapshot.looks):.0%} full, with "
            f"{count(round(snapshot.preemptions), 'preemption')}. {waited}.",
            "Raise --gpu-memory-utilization if there is room, or add a replica. --kv-cache-dtype fp8 doubles the "
            "cache, and changes answers.",
        )
    if not queued:
        return None
    top = max(look.running for look in snapshot.looks)
    is_capped = _is_capped(snapshot, queued, top)
    if _lacks_slots(snapshot, queued, is_capped):
        adapters = snapshot.adapters if snapshot.adapters > (snapshot.max_loras or 0) else 0
        return Finding(
            "adapter slots",
            f"{waited}, while {adapters or 'the'} adapters took turns under --max-loras {snapshot.max_loras:g}.",
            f"Raise --max-loras{f' to {adapters}' * bool(adapters)}, or send each adapter to replicas of its own.",
        )
    if is_capped and (snapshot.step_tokens or 0) < _FULL_STEP:
        return Finding(
            "the sequence limit",
            f"{waited}, while the number that ran stood at {top:,.0f} and the KV cache had room.",
            f"Raise --max-num-seqs above {top:,.0f}. Each token then comes a little slower.",
        )
    steps = f" A step had {snapshot.step_tokens:,.0f} tokens on average." if snapshot.step_tokens else ""
    is_budget_low = (snapshot.step_tokens or _FULL_STEP) < _FULL_STEP
    return Finding(
        "too much traffic",
        f"{waited}, though the KV cache had room and no limit on sequences holds the engine back.{steps}",
        f"{'Raise --max-num-batched-tokens if it is that low, or else add' if is_budget_low else 'Add'} a replica. "
        "`autotune study --goal capacity` finds what one can take.",
    )


def _fills_cache(snapshot: Snapshot, queued: Sequence[Look]) -> bool:
    """A request is let in only if its whole prompt fits, so with long prompts a cache is full well below 100%."""
    longest = snapshot.prompts.quantile(0.95) or 0
    full = float(np.clip(1 - longest / snapshot.cache_tokens, 0.5, 0.9)) if snapshot.cache_tokens else 0.9
    preempts = snapshot.preemptions > max(1, 0.01 * snapshot.requests)
    return preempts or _mostly(queued, [look.kv_use >= full for look in queued])


def _is_capped(snapshot: Snapshot, queued: Sequence[Look], top: float) -> bool:
    if snapshot.max_sequences or not snapshot.seconds:
        return top >= snapshot.max_sequences if snapshot.max_sequences else top in _DEFAULT_SEQUENCES
    # A few requests that do nothing but read their prompts also make a level line.
    reading = snapshot.prefill.total / snapshot.seconds
    slack = top // 8 and max(1, 0.03 * top)
    return top > 2 * reading and _mostly(queued, [look.running >= top - slack for look in queued])


def _lacks_slots(snapshot: Snapshot, queued: Sequence[Look], is_capped: bool) -> bool:
    """Older engines do not say why a request waits."""
    if not (slots := snapshot.max_loras):
        return False
    if any(look.deferred for look in queued):
        return _mostly(queued, [2 * look.deferred >= look.waiting and not 0 < look.adapters < slots for look in queued])
    is_busy = is_capped or (snapshot.step_tokens or 0) >= _FULL_STEP
    return not is_busy and snapshot.adapters > slots and _mostly(queued, [look.adapters >= slots for look in queued])


def _uneven(snapshot: Snapshot, replicas: Sequence[Snapshot]) -> Finding | None:
    queued = _queued_looks(snapshot)
    times, loads = [look.time for look in queued], np.array([look.running + look.waiting for look in queued])
    for other in (each for each in replicas if queued and each is not snapshot):
        busy = loads.max()
        seen = [busy if look.waiting else look.running for look in other.looks]
        theirs = np.interp(times, [look.time for look in other.looks], seen, left=busy, right=busy)
        if _mostly(queued, (is_spare := 3 * theirs <= loads).tolist()):
            return Finding(
                "uneven replicas",
                f"While {snapshot.name} had {loads[is_spare].mean():,.0f} requests and a queue, {other.name} had "
                f"{theirs[is_spare].mean():,.0f} and none.",
                "Route each request to the replica with the fewest. A Kubernetes Service balances connections, and "
                "clients keep theirs open.",
            )
    return None


def _prefix_cache(snapshot: Snapshot) -> Finding | None:
    """Few hits alone are no fault, since the prompts may share nothing."""
    prompt, now, usual = snapshot.prompts.mean or 0, snapshot.hit_rate, snapshot.usual_hit_rate
    if prompt < _LONG_PROMPT or snapshot.requests < _FEWEST_REQUESTS:
        return None
    read = f"Prompts have {prompt:,.0f} tokens, and take {format_duration(snapshot.prefill.mean or 0)} to read."
    if snapshot.caches_prefixes is False:
        return Finding(
            "no prefix cache",
            f"Prefix caching is off. {read}",
            "If prompts begin alike, as a chat's turns do, set --enable-prefix-caching.",
        )
    # Half as many tokens again must be read.
    if now is not None and usual is not None and usual - now >= 0.15 and 1 - now >= 1.5 * (1 - usual):
        return Finding(
            "prefix cache misses",
            f"{now:.0%} of prompt tokens came from the cache, where {usual:.0%} did before. {read}",
            "Look for new text at the start of the prompts, such as a time. Else keep each session on one replica, "
            "or enlarge the cache with --gpu-memory-utilization.",
        )
    return None


def _stalls(snapshot: Snapshot) -> Finding | None:
    """A step that reads a long prompt delays the next token of every request that runs."""
    longest = snapshot.prompts.quantile(0.99) or 0
    if not snapshot.gaps.buckets or longest < 2 * _LONG_PROMPT or snapshot.requests < _FEWEST_REQUESTS:
        return None
    gaps = snapshot.gaps.spread(1000)
    usual = float(np.quantile(gaps, 0.25))
    stalls = gaps[gaps >= max(_STALL * usual, _NOTICED_S)]
    if (stalled := stalls.sum() / gaps.sum()) < _STALLED_SHARE:
        return None
    known = max((edge for edge in snapshot.prompts.buckets if edge < longest), default=_LONG_PROMPT)
    return Finding(
        "long prompts",
        f"A token usually takes {format_duration(usual)}, but answers spend {stalled:.0%} of their time in stalls of "
        f"about {format_duration(stalls.mean())}. The longest prompts have over {known:,.0f} tokens.",
        "Lower --max-num-batched-tokens, so that they are read in smaller pieces. Their first token then comes later.",
    )


def _drafts(snapshot: Snapshot) -> Finding | None:
    """A drafter that seldom drafts, as an n-gram one may, costs little however it fares."""
    if snapshot.acceptance is None or snapshot.acceptance >= _POOR_ACCEPTANCE or snapshot.drafted_share < 0.2:
        return None
    return Finding(
        "rejected drafts",
        f"Only {snapshot.acceptance:.0%} of the drafted tokens were accepted, and each one costs time.",
        "Lower num_speculative_tokens in --speculative-config, or remove that flag.",
    )
