"""What limits a workload, read from one measurement."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from autotune.core.measurement import Measurement
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.replay.metrics import Metrics
from autotune.units import format_duration

Limiter = Literal["the client", "KV capacity", "the sequence limit", "the arrival rate", "prefill", "decode"]

_DEFAULT_SEQS = (128, 256, 1024)

_MEANING: dict[Limiter, str] = {
    "the client": "The load generator could not keep pace, so the server may be faster than these figures. "
    "Give the client a core of its own, or lower the load.",
    "KV capacity": "The KV cache filled, so requests waited or were preempted and computed again. More memory "
    "for the cache, shorter requests or fewer sequences at once would help.",
    "the sequence limit": "More requests were in flight than the engine may run at once, so the rest queued. "
    "A higher --max-num-seqs admits them, at the price of slower tokens for each.",
    "the arrival rate": "The server kept up with the arrivals, so they set the throughput, and flags can change "
    "only the latency.",
    "prefill": "By the estimate below, reading prompts takes most of the engine's time. Batching shares little "
    "of that work; shorter prompts, shared prefixes or more compute would help.",
    "decode": "By the estimate below, generating tokens takes most of the engine's time. Requests share each "
    "step, so more of them at once raises throughput until compute or the KV cache runs out.",
}


@dataclass(frozen=True)
class Bottleneck:
    limiter: Limiter
    meaning: str
    evidence: list[tuple[Limiter, str]]
    """The figures for and against each candidate."""


def bottleneck(study: Study, trial: Measurement) -> Bottleneck:
    """For a complete trial. The first limiter that applies wins, since it hides those after it."""
    result, metrics, seqs = trial.result, trial.result.metrics, trial.command.number("max-num-seqs")
    prefill = _prefill_share(study, result, metrics)
    findings: dict[Limiter, tuple[bool, str]] = {
        "the client": _client(metrics),
        "KV capacity": _cache(result),
        "the sequence limit": _sequences(result, metrics, seqs),
    }
    if study.spec.load_kind != "concurrency":
        findings["the arrival rate"] = _arrivals(metrics)
    findings["prefill"] = (
        prefill > 0.5,
        f"{metrics.prompt_tokens:,} prompt tokens{_hits(result)}; median first-token time "
        f"{format_duration(metrics.ttft.p50 or 0)}. Estimated share of the engine's time: up to {prefill:.0%}.",
    )
    pace = f"; median time per token {format_duration(metrics.tpot.p50)}" if metrics.tpot.p50 else ""
    findings["decode"] = (
        True,
        f"{metrics.output_tokens:,} output tokens{pace}. "
        f"Estimated share of the engine's time: {1 - prefill:.0%} or more.",
    )
    limiter = next(name for name, (applies, _) in findings.items() if applies)
    return Bottleneck(limiter, _MEANING[limiter], [(name, text) for name, (_, text) in findings.items()])


def _client(metrics: Metrics) -> tuple[bool, str]:
    lag = f"{1000 * metrics.send_lag_p99:,.1f} ms"
    return metrics.client_limited, f"It used {metrics.client_cpu:.0%} of a core; p99 delay in sending {lag}."


def _cache(result: Result) -> tuple[bool, str]:
    if not (engine := result.engine):
        return False, "Unknown: the engine gave no metrics."
    use = f"Peak use {engine.peak_kv_use:.1%}" if engine.peak_running else "The pass was too short to sample its use"
    return engine.is_full, f"{use}; preemptions: {engine.preemptions:,}."


def _sequences(result: Result, metrics: Metrics, seqs: float | None) -> tuple[bool, str]:
    limit = f"{seqs:,.0f}" if seqs else "the engine's default"
    text = f"Up to {metrics.peak_in_flight:,} in flight, and --max-num-seqs is {limit}."
    engine = result.engine
    if not engine or not engine.peak_running:
        return bool(seqs and metrics.peak_in_flight > seqs), text
    reached = engine.peak_running >= seqs if seqs else engine.peak_running in _DEFAULT_SEQS
    queued = engine.peak_waiting > 0 and metrics.peak_in_flight > engine.peak_running
    return reached and queued, f"{text} At most {engine.peak_running:,} ran and {engine.peak_waiting:,} waited."


def _arrivals(metrics: Metrics) -> tuple[bool, str]:
    rate = f"It answered {metrics.completed / metrics.duration_s:,.2f} requests a second"
    ending = {True: " and kept up.", False: " and fell behind.", None: ", in a pass too short to show a backlog."}
    return bool(metrics.kept_up), rate + ending[metrics.kept_up]


def _hits(result: Result) -> str:
    rate = result.engine and result.engine.cache_hit_rate
    return f", {rate:.0%} of them from the prefix cache" if rate else ""


def _prefill_share(study: Study, result: Result, metrics: Metrics) -> float:
    """Steps mix prefill with decode, so its share cannot be timed. This is the tightest of three ceilings."""
    if result.window and (work := study.work):
        read = work.means.prompt * (1 - ((result.engine and result.engine.cache_hit_rate) or 0))
        return min(read / (read + work.means.answer), result.throughput * read / work.means.answer * work.pace.token_s)
    prompt = metrics.prompt_tokens * (1 - ((result.engine and result.engine.cache_hit_rate) or 0))
    # A prompt token costs no more than an output token.
    ceilings = [prompt / max(prompt + metrics.output_tokens, 1)]
    done = [timing for timing in result.timings if timing.ok]
    if busy := _covered((timing.due, timing.due + timing.e2e) for timing in done):
        # Prefill happens only while some request awaits its first token.
        ceilings.append(_covered((timing.due, timing.due + (timing.ttft or 0)) for timing in done) / busy)
        if study.work:
            # It is no dearer in a batch than it was for a lone request.
            ceilings.append(prompt * study.work.pace.token_s / busy)
    return min(ceilings)


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
