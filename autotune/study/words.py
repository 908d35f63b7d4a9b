"""The verdict in plain words. The terminal, the report and the dashboard all say the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, geometric_mean

from autotune.engine.command import ServeCommand, describe_settings
from autotune.engine.rules import gpus_used
from autotune.replay.metrics import values_of
from autotune.runner.outcome import Outcome
from autotune.store.records import Check, Trial
from autotune.study.gate import known_drifts, lossy_changes
from autotune.study.record import Record
from autotune.study.rule import throughput
from autotune.study.stats import Gain
from autotune.study.verdict import Metric, Verdict
from autotune.units import count, format_duration


@dataclass(frozen=True)
class Words:
    headline: str
    details: list[str] = field(default_factory=list)
    command: ServeCommand | None = None
    client: list[str] = field(default_factory=list)
    """How to drive the server."""
    caveats: list[str] = field(default_factory=list)


def settings_of(record: Record, trial: Trial | Check) -> str:
    if isinstance(trial, Trial):
        return "baseline" if trial.baseline else describe_settings(trial.settings)
    return describe_settings(trial.command.changes_from(record.spec.baseline)) or "baseline"


def figures(record: Record, outcomes: Sequence[Outcome]) -> str:
    speed, latency = point(record, outcomes)
    return f"{speed:,.1f} tokens/s, {record.spec.rule.latency} {format_duration(latency)}"


def point(record: Record, outcomes: Sequence[Outcome]) -> tuple[float, float]:
    """Throughput and latency over the outcomes. Geometric means, so that they agree with a gain's ratio."""
    speed, latency = (
        geometric_mean(max(figure(outcome), 1e-9) for outcome in outcomes)
        for figure in (throughput, record.spec.rule.latency.of)
    )
    return speed, latency


def result_line(record: Record, result: Trial | Check) -> str:
    outcome = result.outcome
    if isinstance(result, Check) and result.kind == "burst":
        what = f"Burst of {result.load} at once, {settings_of(record, result)}"
        return f"{what}: {'survived' if outcome.state == 'complete' else f'{outcome.state}. {outcome.reason}'}"
    title = f"Trial {result.number}" if isinstance(result, Trial) else f"Round {result.round + 1}"
    load = "" if outcome.at_start else f", {record.load_of(result.load)}"
    what = f"{title}, {settings_of(record, result)}{load}"
    if outcome.state != "complete":
        return f"{what}: {outcome.state}. {outcome.reason}"
    remarks = [*drift_marks(record, outcome), *marks(result)]
    return f"{what}: {figures(record, [outcome])}" + "".join(f" ({mark})" for mark in remarks)


def drift_marks(record: Record, outcome: Outcome) -> list[str]:
    over = ", too much" if record.spec.rule.drift_excess(outcome) > 0 else ""
    return [f"drift {outcome.drift.net:.1%}{over}"] if outcome.drift else []


def marks(result: Trial | Check) -> list[str]:
    """What qualifies a measurement."""
    metrics, gpu = result.outcome.metrics, result.outcome.gpu
    found = {
        "live": isinstance(result, Trial) and result.live,
        "client-limited": metrics and metrics.client_limited,
        "fell behind": metrics and metrics.kept_up is False,
        "throttled": gpu and gpu.throttled,
        "GPU shared": gpu and gpu.shared,
    }
    return [mark for mark, applies in found.items() if applies]


def change(gain: Gain, metric: Metric) -> str:
    """`+18% (95% interval +12% to +25%)`. For latency a gain is a fall."""

    def percent(ratio: float) -> str:
        share = (ratio if metric == "throughput" else 1 / ratio) - 1
        return f"{share:+.1%}" if abs(share) < 0.0995 else f"{share:+,.0%}"

    if gain.low is None or gain.high is None:
        return percent(gain.ratio)
    ends = (gain.low, gain.high) if metric == "throughput" else (gain.high, gain.low)
    return f"{percent(gain.ratio)} (95% interval {percent(ends[0])} to {percent(ends[1])})"


def explain(record: Record) -> Words:
    if not (verdict := record.verdict()):
        return _no_verdict(record)
    return Words(
        _headline(record, verdict),
        _details(record, verdict),
        record.command_of(verdict.winner),
        _client(record, verdict),
        _caveats(record, verdict),
    )


def _no_verdict(record: Record) -> Words:
    field, failures = record.field, record.judge.failures()
    if field.eligible(field.feasible()):
        details = failures or ["Each missed the limits when it was measured again."]
        return Words("No setting passed the confirmation.", details)
    if miss := field.nearest_miss():
        misses = field.rule.misses(miss.outcome)
        nearest = f"The nearest miss is trial {miss.number} ({settings_of(record, miss)}, {record.load_of(miss.load)})"
        remedy = "Try other limits with `autotune show --slo`, which needs no engine time, or search lower loads."
        return Words("No trial meets the limits.", [f"{nearest}: {' and '.join(misses)}.", remedy])
    reasons = [trial.outcome.reason for trial in record.trials if trial.outcome.state in ("unsafe", "failed")]
    if not reasons:
        return Words("No trial has finished yet.")
    remedy = f"The engine's logs are in {record.store.database.files}. Once the cause is gone, add --retry."
    return Words("No trial was both safe and complete.", [*list(dict.fromkeys(map(str, reasons)))[:3], remedy])


def _headline(record: Record, verdict: Verdict) -> str:
    winner, metric = verdict.winner, verdict.contest.metric
    name = "throughput" if metric == "throughput" else record.spec.rule.latency.words
    keep = "Keep your command, with the memory cap" if record.spec.changes else "Keep your command"
    flags = describe_settings(winner.command.changes_from(record.spec.baseline))
    if verdict.why == "gain" and verdict.gain:
        return f"Use {flags}: {name} {change(verdict.gain, metric)}."
    if verdict.why == "load" and verdict.from_load:
        return f"{keep}, and run it with {record.load_of(winner.load)}: {name} {change(verdict.from_load, metric)}."
    if verdict.why == "no gain":
        return f"{keep}: no setting beat it by more than the noise."
    if winner.baseline:
        return f"{keep}: it is the best of the settings tried."
    if verdict.why == "baseline unfit" or not verdict.gain:
        return f"Use {flags}: your command fails, is unsafe or misses the limits."
    return f"Best so far: {flags}. One trial showed {name} {change(verdict.gain, metric)}, which may be noise."


def _details(record: Record, verdict: Verdict) -> list[str]:
    contest, winner, rule = verdict.contest, verdict.winner, record.spec.rule
    details = [f"Measured at {record.load_of(winner.load)}: {figures(record, verdict.figures)}."]
    if contest.baseline and verdict.against and winner is not contest.baseline:
        details.append(f"The baseline, at {record.load_of(contest.baseline.load)}: {figures(record, verdict.against)}.")
    if verdict.why in ("no gain", "baseline unfit") and verdict.gain:
        details.append(
            f"The finalist ({settings_of(record, contest.finalist)}) changed {contest.metric} by "
            f"{change(verdict.gain, contest.metric)}, which is no proven gain."
        )
    if verdict.from_flags and verdict.from_load and verdict.why in ("gain", "load"):
        details.append(
            f"From the flags: {change(verdict.from_flags, contest.metric)}. "
            f"From the client's load: {change(verdict.from_load, contest.metric)}."
        )
    elif verdict.claimed and contest.baseline and contest.baseline.load == winner.load:
        details.append("All of the gain comes from the flags, since both ran at the same load.")
    details += _per_gpu(record, verdict) + _quality(record, winner)
    if rule.limits:
        share = fmean((rule.goodput(outcome) or 0) / throughput(outcome) for outcome in verdict.figures)
        goodput = share * point(record, verdict.figures)[0]
        details.append(f"Goodput, from requests within every limit: {goodput:,.1f} tokens/s.")
    if speed := sustainable_speed(record, winner):
        details.append(f"Headroom: the highest speed that it sustained is {record.load_of(speed)}.")
    if verdict.burst and record.setup:
        fresh = " on requests that the search did not see" if record.setup.held_out else ""
        rounds = count(len(verdict.figures), "round")
        details.append(f"Confirmed in {rounds} of real launches{fresh}, and by a burst of {verdict.burst.load}.")
    if verdict.live_gap:
        details.append(live_gap(verdict))
    return [*details, *verdict.rejected]


def _per_gpu(record: Record, verdict: Verdict) -> list[str]:
    ours, theirs = gpus_used(verdict.winner.command), gpus_used(record.spec.baseline)
    text = f"That is {point(record, verdict.figures)[0] / ours:,.1f} tokens/s for each of {count(ours, 'GPU')}"
    if ours != theirs and verdict.against:
        return [f"{text}, against {point(record, verdict.against)[0] / theirs:,.1f} for the baseline's {theirs}."]
    return [f"{text}."] if ours > 1 else []


def _quality(record: Record, winner: Trial) -> list[str]:
    limit, lines = record.spec.rule.max_drift, []
    if drift := winner.outcome.drift:
        lines.append(
            f"Its answers drift {drift.net:.1%} from the baseline's, beyond the {drift.noise:.1%} by which the "
            f"baseline differs from itself; the limit is {limit:.1%}. Both chose the same token at "
            f"{drift.agreement:.1%} of {drift.steps} steps."
        )
    return lines + [
        f"{kind} is ruled out: its answers drift {drift.net:.1%} from the baseline's, and the limit is {limit:.1%}."
        for kind, drift in known_drifts(record).items()
        if drift.net > limit
    ]


def lossy_warning(record: Record, trial: Trial) -> list[str]:
    if not (lossy := lossy_changes(trial.command, record.spec.baseline)) or not trial.outcome.drift:
        return []
    return [
        f"Changing {' and '.join(lossy)} changes the model's answers, by a drift of {trial.outcome.drift.net:.1%}. "
        "That compares how a few answers begin, and is no test of accuracy."
    ]


def live_gap(verdict: Verdict) -> str:
    gap = f"{(verdict.live_gap or 1) - 1:+.1%}"
    trust = " That is a large gap, so live trials are no longer trusted." if verdict.live_misled else ""
    return f"Against the baseline, the finalist did {gap} in real launches compared with its live trial.{trust}"


def sustainable_speed(record: Record, winner: Trial) -> float | None:
    if record.spec.load_kind != "speed":
        return None
    own = [trial for trial in record.field.feasible() if trial.command.key == winner.command.key]
    return max((trial.load for trial in own if trial.outcome.metrics and trial.outcome.metrics.kept_up), default=None)


def client_timeout_s(record: Record, outcomes: Sequence[Outcome]) -> int:
    """Three times the slowest answer, or the workload's longest if the sample missed it, in whole minutes."""
    slowest = max(value for outcome in outcomes for value in values_of(outcome.timings, "e2e") or [0])
    metrics = outcomes[0].metrics
    if metrics:
        longest = record.spec.workload.longest_answer
        slowest = max(slowest, (metrics.ttft.p99 or 0) + longest * (metrics.tpot.p50 or 0))
    return 60 * max(1, math.ceil(3 * slowest / 60))


def job_seconds(record: Record, outcomes: Sequence[Outcome]) -> float | None:
    """For a batch job, the time that the whole file would take."""
    if record.spec.load_kind != "concurrency" or not record.setup:
        return None
    answer = fmean(slot.output_tokens or 0 for slot in record.setup.slots)
    return record.spec.workload.requests * answer / point(record, outcomes)[0]


def client_advice(record: Record, load: float, outcomes: Sequence[Outcome]) -> list[str]:
    pace = f"keep {count(int(load), 'request')} in flight, with" if record.spec.load_kind == "concurrency" else "use"
    advice = [f"Client: {pace} a timeout of {client_timeout_s(record, outcomes)} s and no automatic retries."]
    if seconds := job_seconds(record, outcomes):
        whole = count(record.spec.workload.requests, "request")
        advice.append(f"The whole file of {whole} should take about {format_duration(seconds)}.")
    return advice


def _client(record: Record, verdict: Verdict) -> list[str]:
    return client_advice(record, verdict.winner.load, verdict.figures)


LIVE_WARNING = "These flags were set in a running engine and never launched, so their memory use is unproven."


def _caveats(record: Record, verdict: Verdict) -> list[str]:
    spec, setup, winner = record.spec, record.setup, verdict.winner
    caveats, last = list(spec.changes), []
    if not verdict.confirmed:
        how = "--confirm-only" if spec.rounds else "--confirm 4 --confirm-only"
        caveats += [LIVE_WARNING] if winner.live else []
        last.append(
            "Unconfirmed: the best of many noisy trials flatters itself, so no gain is claimed. To confirm it, "
            f"run the same `autotune study` command with {how}.",
        )
    if weakness := record.judge.weakness(winner):
        caveats.append(f"Never send more than the recommended load. {weakness}")
    caveats += lossy_warning(record, winner)
    if setup:
        caveats += spec.rule.thin(len(setup.slots) * len(verdict.figures))
        needed = max(slot.prompt_tokens for slot in setup.longest) + spec.workload.longest_answer
        context, starved = (
            setup.sampling.context,
            any(each.engine and each.engine.preemptions for each in verdict.figures),
        )
        if context and starved and 4 * needed < context:
            caveats.append(
                f"The longest request needs about {needed:,} tokens of the {context:,} that are served. A shorter "
                "--max-model-len can free memory, but vLLM would cut longer answers silently, so it is left alone."
            )
    explanations = {
        "client-limited": "The client was the bottleneck in this measurement, so the server may be faster.",
        "fell behind": "Even these settings fall behind the arrivals, so latency grows for as long as they last.",
        "throttled": "A GPU was throttled during this measurement.",
        "GPU shared": "Another process used the GPU during this measurement.",
    }
    found = {mark for outcome in verdict.figures for mark in marks(replace(winner, outcome=outcome))}
    return caveats + [text for mark, text in explanations.items() if mark in found] + last
