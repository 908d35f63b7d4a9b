"""What limits a study's workload: the diagnosis of its metrics, with what the client and the other trials add."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from autotune.core.measurement import Measurement
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.live import SEQS
from autotune.engine.memory import DEFAULT_SHARE, KV_BYTES, SHARE
from autotune.engine.rules import DATA
from autotune.estimates.batch import cached_share, family
from autotune.estimates.priors import evicts, fills_cache
from autotune.monitor.diagnosis import Diagnosis, diagnose
from autotune.monitor.snapshot import Look, Snapshot
from autotune.replay.watch import client_holds_back
from autotune.report.blame import blames
from autotune.report.text.beyond import Beyond, beyond
from autotune.report.text.lines import settings_of
from autotune.units import format_duration
from autotune.verdict.front import nearest_miss
from autotune.verdict.judge import judge

Limiter = Literal[
    "the client",
    "KV capacity",
    "adapter slots",
    "the sequence limit",
    "the arrival rate",
    "rejected drafts",
    "prefill",
    "decode",
    "prefill and decode",
]

# Two passes that the same arrivals or the same client hold back differ by less in throughput.
_SAME_RATE = 1.15


@dataclass(frozen=True)
class Bottleneck:
    limiter: Limiter
    trial: int
    """The one that it was read from."""
    meaning: str
    advice: str
    """What the other trials showed of the way out, or else what to try."""
    evidence: list[tuple[Limiter, str]]
    """The figures for and against each candidate."""

    @property
    def line(self) -> str:
        return f"What limits it: {self.limiter}. {self.meaning} {self.advice}".rstrip()


def focus_of(study: Study) -> Measurement | None:
    """The verdict's trial, or else the one that came closest to being that."""
    verdict = judge(study)
    return verdict.winner if verdict else nearest_miss(study) or next(iter(study.measured), None)


def bottleneck(study: Study, trial: Measurement) -> Bottleneck:
    """For a complete trial. The first limiter that applies wins, since it hides those after it."""
    result, metrics = trial.result, trial.result.metrics
    most = _prefill_ceiling(study, result)
    least = min(most, _prefill_floor(study, result))
    findings: dict[Limiter, tuple[bool, str]] = {
        "KV capacity": _cache(study, trial),
        **_if_found(trial, "adapter slots"),
        "the sequence limit": _sequences(study, trial),
        "the client": _client(study, result),
    }
    # For capacity the question is what keeps the arrivals from rising.
    if study.traffic.has_arrivals and not study.seeks_capacity:
        findings["the arrival rate"] = _arrivals(study, trial)
    findings |= _if_found(trial, "rejected drafts")
    findings["prefill"] = (
        least > 0.5,
        f"{metrics.prompt_tokens:,} prompt tokens{_hits(result)}; median first-token time "
        f"{format_duration(metrics.ttft.p50 or 0)}. Estimated share of the engine's time: {least:.0%} to {most:.0%}.",
    )
    pace = f"; median time per token {format_duration(metrics.tpot.p50)}" if metrics.tpot.p50 else ""
    findings["decode"] = (
        most <= 0.5,
        f"{metrics.output_tokens:,} output tokens{pace}. "
        f"Estimated share of the engine's time: {1 - most:.0%} to {1 - least:.0%}.",
    )
    applying = [name for name, (applies, _) in findings.items() if applies]
    limiter: Limiter = applying[0] if applying else "prefill and decode"
    meaning, advice = _explained(study, trial, limiter)
    return Bottleneck(limiter, trial.number, meaning, advice, [(name, text) for name, (_, text) in findings.items()])


def _explained(study: Study, trial: Measurement, limiter: Limiter) -> tuple[str, str]:
    """No way out is advised that the trials have already taken."""
    match limiter:
        case "the client":
            meaning = "The load generator could not keep pace, so the server may be faster than these figures."
            return meaning, "Give the client a core of its own, or lower the load."
        case "KV capacity":
            untried = "More memory for the cache may help, if `autotune doctor` finds room for it."
            return _why_cache(study, trial), _larger_cache(study, trial).text or _more_load(
                study, trial
            ).danger or untried
        case "adapter slots" | "rejected drafts":
            found = _diagnosis(trial).finding(limiter)
            assert found
            return found.evidence, found.advice
        case "the sequence limit":
            meaning = "More requests were in flight than --max-num-seqs lets the engine run, so the rest queued."
            untried = "A higher value was not tried with these flags. It would admit them, with slower tokens."
            return meaning, _more_sequences(study, trial).text or _more_load(study, trial).danger or untried
        case "the arrival rate":
            meaning = "With these settings the server keeps up, so the arrivals set the throughput."
            return meaning, _slower_settings(study, trial) or "Faster settings can only lower the latency."
        case "prefill":
            meaning = "By estimate, reading prompts takes most of the engine's time, and a batch shares little of that."
            return meaning, _more_load(study, trial).text or "Shorter prompts or shared prefixes would help."
        case "decode" | "prefill and decode":
            meaning = (
                "By estimate, generating tokens takes most of the engine's time."
                if limiter == "decode"
                else "Steps mix reading prompts with generating tokens, and the timings do not show which takes longer."
            )
            if _is_at_limit(trial):
                return meaning, _more_sequences(study, trial).text
            untried = (
                "" if study.traffic.has_arrivals else "Requests share each step, so more at once may raise throughput."
            )
            return meaning, _more_load(study, trial).text or _more_sequences(study, trial).danger or untried


def _diagnosis(trial: Measurement) -> Diagnosis:
    """What the engine's own metrics say. Only their peaks are stored."""
    if not (use := trial.result.engine):
        return diagnose([])
    command = trial.command
    snapshot = Snapshot(
        looks=(Look(use.peak_running, use.peak_waiting, use.peak_kv_use, use.peak_deferred),),
        requests=trial.result.metrics.completed,
        preemptions=use.preemptions,
        acceptance=fmean(use.acceptance) if use.acceptance else None,
        drafted_share=use.drafted_share,
        max_sequences=_places(trial),
        max_loras=(command.number("max-loras") or 1) if command.get("enable-lora") else None,
    )
    return diagnose([snapshot])


def _if_found(
    trial: Measurement, cause: Literal["adapter slots", "rejected drafts"]
) -> dict[Limiter, tuple[bool, str]]:
    found = _diagnosis(trial).finding(cause)
    return {cause: (True, found.evidence)} if found else {}


def _cache(study: Study, trial: Measurement) -> tuple[bool, str]:
    if not (engine := trial.result.engine):
        return False, "Unknown: the engine gave no metrics."
    use = f"Peak use {engine.peak_kv_use:.1%}" if engine.peak_running else "The pass was too short to sample its use"
    text = f"{use}; preemptions: {engine.preemptions:,}."
    if evicts(study, trial):
        shared = cached_share(study, trial.command)
        text += f" {engine.cache_hit_rate:.0%} of prompt tokens came from the cache, where {shared:.0%} could."
    return fills_cache(study, trial), text


def _why_cache(study: Study, trial: Measurement) -> str:
    if trial.result.engine and trial.result.engine.is_full:
        return "The KV cache filled, so requests waited or were computed again."
    if evicts(study, trial):
        return "Sessions pushed each other's histories out of the KV cache, so those were read again."
    return "The KV cache was nearly full, so it has no room for a larger batch."


def _sequences(study: Study, trial: Measurement) -> tuple[bool, str]:
    seqs, engine = trial.command.number(SEQS), trial.result.engine
    limit = f"{seqs:,.0f}" if seqs else "the engine's default"
    text = f"Up to {trial.result.metrics.peak_in_flight:,} in flight, and --max-num-seqs is {limit}."
    if engine and engine.peak_running:
        text += f" At most {engine.peak_running:,} ran and {engine.peak_waiting:,} waited."
    if not _is_at_limit(trial):
        return False, text
    # A limit that can be raised to no effect is not what holds the engine back.
    if _more_sequences(study, trial).gained_nothing:
        return False, f"{text} But a higher value gained nothing."
    return True, text


def _places(trial: Measurement) -> float:
    return (trial.command.number(SEQS) or 0) * (trial.command.number(DATA) or 1)


def _is_at_limit(trial: Measurement) -> bool:
    engine, in_flight = trial.result.engine, trial.result.metrics.peak_in_flight
    if not engine or not engine.peak_running:
        return in_flight > _places(trial) > 0
    return in_flight > engine.peak_running and bool(_diagnosis(trial).finding("the sequence limit"))


def _client(study: Study, result: Result) -> tuple[bool, str]:
    metrics, engine = result.metrics, result.engine
    text = f"It used {metrics.client_cpu:.0%} of a core; p99 delay in sending {1000 * metrics.send_lag_p99:,.1f} ms."
    if not client_holds_back(metrics, engine):
        return False, text + " That did not leave the engine short of work." * metrics.client_limited
    others = (other for other in study.measured if not other.result.metrics.client_limited)
    if faster := next((other for other in others if other.result.throughput > _SAME_RATE * result.throughput), None):
        return False, f"{text} But it kept pace with the higher throughput of trial {faster.number}."
    return True, text


def _arrivals(study: Study, trial: Measurement) -> tuple[bool, str]:
    metrics = trial.result.metrics
    text = {
        True: "The server kept up with the arrivals.",
        False: "The server fell behind the arrivals.",
        None: "The pass was too short to show a backlog.",
    }[metrics.kept_up]
    best = max(_at_same_load(study, trial), key=lambda other: other.result.throughput, default=trial)
    if metrics.kept_up and (factor := best.result.throughput / trial.result.throughput) > _SAME_RATE:
        return False, f"{text} But trial {best.number} had {factor - 1:.0%} more throughput from the same arrivals."
    return bool(metrics.kept_up), text


def _slower_settings(study: Study, trial: Measurement) -> str:
    others = _at_same_load(study, trial)
    slower = [other for other in others if _SAME_RATE * other.result.throughput < trial.result.throughput]
    if not slower:
        return ""
    worst = min(slower, key=lambda other: (not other.baseline, other.result.throughput))
    share = worst.result.throughput / trial.result.throughput
    return f"Slower ones do not: trial {worst.number} ({settings_of(study, worst)}) had {share:.0%} of it."


def _at_same_load(study: Study, trial: Measurement) -> list[Measurement]:
    return [other for other in study.measured if other.load == trial.load]


def _more_sequences(study: Study, trial: Measurement) -> Beyond:
    engine = trial.result.engine
    own = trial.command.number(SEQS) or (engine.peak_running if engine else 0)

    def is_alike(command: ServeCommand) -> bool:
        return family(command) == family(trial.command)

    return _beyond_flag(
        study, trial, "A higher --max-num-seqs", SEQS, own, lambda each: each.number(SEQS) or 0, is_alike
    )


def _larger_cache(study: Study, trial: Measurement) -> Beyond:
    flag = KV_BYTES if trial.command.number(KV_BYTES) else SHARE

    def size(command: ServeCommand) -> float:
        return command.number(flag) or (DEFAULT_SHARE if flag == SHARE else 0)

    def is_alike(command: ServeCommand) -> bool:
        return family(command.without(flag)) == family(trial.command.without(flag))

    return _beyond_flag(study, trial, "A larger cache", flag, size(trial.command), size, is_alike)


def _beyond_flag(
    study: Study,
    trial: Measurement,
    subject: str,
    flag: str,
    own: float,
    value: Callable[[ServeCommand], float],
    is_alike: Callable[[ServeCommand], bool],
) -> Beyond:
    """A danger counts whatever the other flags were, and a result only beside flags that are alike."""
    higher = [each for each in (*study.counted, *study.checks) if value(each.command) > own]
    telling = (each for each in higher if each.state == "unsafe" or is_alike(each.command))
    further = [each for each in telling if each.failure or each.load == trial.load]
    return beyond(study, trial, subject, _unless_owed_to_others(study, trial, further, flag))


def _more_load(study: Study, trial: Measurement) -> Beyond:
    higher = (each for each in study.counted if each.load > trial.load)
    own = [each for each in higher if each.command.key == trial.command.key]
    alike = [each for each in study.counted if each.load > trial.load and family(each.command) == family(trial.command)]
    return beyond(study, trial, "A higher load", own or _unless_owed_to_others(study, trial, alike))


def _unless_owed_to_others(
    study: Study, trial: Measurement, further: Iterable[Measurement], flag: str = ""
) -> list[Measurement]:
    """Without the failures that a change of some other flag explains."""
    excused = {
        (each.failed.purpose, each.failed.number)
        for each in blames(study)
        if flag not in each.settings and each.settings.keys() & each.failed.command.changes_from(trial.command).keys()
    }
    return [each for each in further if (each.purpose, each.number) not in excused]


def _hits(result: Result) -> str:
    rate = result.engine and result.engine.cache_hit_rate
    return f", {rate:.0%} of them from the prefix cache" if rate else ""


def _prefill_floor(study: Study, result: Result) -> float:
    """The share of the engine's time that decode cannot account for."""
    # A token is no dearer in a batch than it was for a lone request.
    lone_s = (pace.step_s + pace.token_s + pace.sequence_s) if (pace := study.work and study.work.pace) else math.inf
    done = [timing for timing in result.timings if timing.ok]
    if result.window or not (busy := _covered((timing.due, timing.due + timing.e2e) for timing in done)):
        is_never_idle = study.traffic.is_closed_loop
        return max(0, 1 - result.throughput * lone_s) if is_never_idle else 0
    # Decode happens only while some request is past its first token.
    decoding = _covered((timing.due + (timing.ttft or 0), timing.due + timing.e2e) for timing in done)
    return max(0, 1 - min(decoding, result.metrics.output_tokens * lone_s) / busy)


def _prefill_ceiling(study: Study, result: Result) -> float:
    """Steps mix prefill with decode, so its share cannot be timed. This is the tightest of three ceilings."""
    if result.window and (work := study.work):
        read = work.means.prompt * (1 - ((result.engine and result.engine.cache_hit_rate) or 0))
        return min(read / (read + work.means.answer), result.throughput * read / work.means.answer * work.pace.token_s)
    metrics = result.metrics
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
