"""What a user should know before trusting a recommendation."""

import re
from collections.abc import Iterable, Sequence

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Measurement
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.core.work import Work
from autotune.engine.command import CHECKPOINT, ServeCommand, describe_settings
from autotune.engine.rules import lossy_changes, speculates
from autotune.report.bottleneck import bottleneck
from autotune.report.text.advice import confirm_command, how_to_resume
from autotune.report.text.findings import news_of
from autotune.report.text.lines import axes_of
from autotune.report.text.marks import result_marks
from autotune.units import count, format_duration
from autotune.verdict.analysis import holds_throughput
from autotune.verdict.answers import drift_at, is_unchecked
from autotune.verdict.exclusions import weakness
from autotune.verdict.judge import Verdict
from autotune.verdict.news import fallen_checks, overturning_check
from autotune.workload.formats import approximate

LIVE_WARNING = "These flags were set in a running engine and never launched, so their memory use is unproven."
SALT_WARNING = (
    "The engine ignores `cache_salt`, so its prefix cache would carry work from one pass to the next. "
    "Each measurement therefore has a launch of its own."
)
_SAME_LENGTH = 0.95
_MARKS = {
    "buffered": "The server held tokens back, so the engine's own times may be shorter than these.",
    "fell behind": "Even these settings fall behind the arrivals, so latency grows for as long as they last.",
    "throttled": "A GPU was throttled during this measurement.",
    "GPU shared": "Another process used the GPU during this measurement.",
    "machine shared": "Other heavy processes shared the machine during this measurement.",
    "paused": "autotune itself was paused during this measurement.",
}


def caveats(study: Study, verdict: Verdict) -> list[str]:
    winner, found = (
        verdict.winner,
        [*(news_of(study, check) for check in reversed(fallen_checks(study))), *study.spec.changes],
    )
    if winner.live and not verdict.confirmation:
        found.append(LIVE_WARNING)
    if reason := weakness(study, winner.command):
        found.append(f"Never send more than the recommended load. {reason}")
    found += about_flags(study, winner) + _about_work(study, verdict)
    marks = {mark for result in verdict.at_load for mark in result_marks(result)}
    if bottleneck(study, winner).limiter == "the client":
        found.append("The client was the bottleneck in this measurement, so the server may be faster.")
    elif "client-limited" in marks:
        found.append("The client was busy or sent some requests late, which adds to their latencies.")
    found += [text for mark, text in _MARKS.items() if mark in marks]
    if dropped := sum(result.metrics.failed for result in verdict.at_load):
        sent = sum(len(result.timings) for result in verdict.at_load)
        found.append(
            f"{dropped:,} of {sent:,} requests were dropped. Each counts against these settings, as the slowest."
        )
    return found + _why_unconfirmed(study, verdict)


def about_flags(study: Study, trial: Measurement) -> list[str]:
    spec, drift, found = study.spec, drift_at(study, trial.command, trial.load), []
    if is_unchecked(study, trial):
        gated = describe_settings(study.gated_changes(trial.command))
        found.append(f"Its answers were not checked at this load, and {gated} could alter them.")
    if (lossy := lossy_changes(trial.command, spec.baseline)) and drift and not overturning_check(study):
        reference = study.work and study.work.reference
        compared = "a few answers" if reference and reference.parses else "how a few answers begin"
        names = " and ".join("the checkpoint" if name == CHECKPOINT else name for name in lossy)
        found.append(
            f"Changing {names} changes the model's answers, by a drift of {drift.net:.1%}. "
            f"That compares {compared}, and is no test of accuracy."
        )
    ratio = 1 if trial.launch is None else study.launches[trial.launch].token_ratio
    if abs(ratio - 1) > 0.02:
        found.append(
            f"This checkpoint makes {ratio - 1:+.0%} tokens of the same prompts, so its template or tokenizer differs."
        )
    if changes_speculation(study, trial.command) and (spec.output_tokens or spec.workload.synthetic):
        cause = "--output-tokens forces answers past their end" if spec.output_tokens else "The workload has no text"
        found.append(
            f"{cause}, and a drafter fares differently on such text, which often flatters speculation. "
            "Measure it on real prompts, with answers of their own length."
        )
    if approximate.FORMAT.name in spec.workload.format.split("+"):
        found.append(approximate.NOTICE)
    if needed := trial.command.needed:
        found.append(f"Set {', '.join(needed)} before you start it: autotune stores no value that may be secret.")
    return found + [f"With these flags vLLM warns: {text}" for text in _new_warnings(study, trial.command)]


def changes_speculation(study: Study, command: ServeCommand) -> bool:
    return speculates(ServeCommand(command.model).with_settings(study.changes(command))) and speculates(command)


def _new_warnings(study: Study, command: ServeCommand) -> list[str]:
    """Those of the command's own launches that no launch of the baseline gave, their figures aside."""

    def warnings(launches: Iterable[LaunchRecord]) -> dict[str, str]:
        return {re.sub(r"\d+", "0", text): text for each in launches if each.facts for text in each.facts.warnings}

    own = [warnings([each]) for each in study.launches if each.command.key == command.key and each.facts]
    others = [each for each in study.launches if each.command.key != command.key and each.facts]
    # If the baseline does not start, any other command stands in for it.
    usual = warnings(
        [each for each in study.launches if each.command.key == study.spec.baseline.key and each.facts] or others
    )
    # One that only some of its launches gave is not owed to the flags.
    return [
        text
        for kind, text in (own[-1] if own else {}).items()
        if kind not in usual and all(kind in each for each in own)
    ]


def each_trial(work: Work) -> str:
    requests = count(len(work.slots), "request")
    if work.pass_s:
        return f"{format_duration(max(work.pass_s, work.session_pass_s))} of traffic, drawn from {requests}"
    if not work.window_s:
        return requests
    return f"A window of about {format_duration(work.window_s)} in the steady state, which stands for {requests}"


def too_few(study: Study, results: Sequence[Result]) -> list[str]:
    """Warnings about percentiles that the requests of these results, or else of a trial, cannot pin down."""
    objective, windows = study.spec.objective, [each.window for each in results if each.window]
    found = objective.thin(len(study.work.slots) * max(1, len(results))) if study.work else []
    if study.work and study.work.pass_s:
        found = objective.thin(sum(each.metrics.completed for each in results)) if results else []
    seen = sum(window.first_tokens for window in windows)
    return found or [
        f"{axis} rests on {count(seen, 'first token')}, where a stable figure needs {axis.requests_needed:,}. "
        "--requests measures whole passes instead of windows."
        for axis in axes_of(study)
        if windows and axis.measure == "ttft" and seen < axis.requests_needed
    ]


def _projections(study: Study, verdict: Verdict) -> list[str]:
    """A limit is a promise, so the user must know where it was held to a projection."""
    return [
        f"The limit {slo} was checked against a projection from the measured pace, since windows do not wait for "
        "whole answers. --requests measures whole passes."
        for slo in study.spec.objective.slos
        if any(each.projects(slo.axis) for each in verdict.at_load)
    ]


def _shorter_answers(study: Study, verdict: Verdict) -> list[str]:
    """Beside a drafter no length is forced, and a window has only the lengths that it assumes."""
    assert study.work
    slots = {
        slot.line: slot.output_tokens for slot in (*study.work.slots, *study.work.held_out, *study.work.long_replay)
    }
    timings = [each for result in verdict.at_load if not result.window for each in result.timings if each.ok]
    pairs = [(each.output_tokens, length) for each in timings if (length := slots.get(each.line))]
    share = sum(made for made, _ in pairs) / sum(length for _, length in pairs) if pairs and study.work.drafts else 1
    if share > _SAME_LENGTH:
        return []
    return [
        f"Answers had to end by themselves, to judge a drafter fairly, and were {1 - share:.0%} shorter than the "
        "workload's. For answers of its lengths, the latencies and the capacity are estimates."
    ]


def _about_work(study: Study, verdict: Verdict) -> list[str]:
    if not (work := study.work):
        return []
    found = too_few(study, verdict.at_load) + _projections(study, verdict) + _shorter_answers(study, verdict)
    needed = max(slot.prompt_tokens for slot in work.longest) + study.spec.workload.longest_answer
    starved = any(each.engine and each.engine.preemptions for each in verdict.at_load)
    if (context := work.sampling.context) and starved and 4 * needed < context:
        found.append(
            f"The longest request needs about {needed:,} tokens of the {context:,} that are served. A shorter "
            "--max-model-len can free memory, but vLLM would cut longer answers silently, so it is left alone."
        )
    return found


def _why_unconfirmed(study: Study, verdict: Verdict) -> list[str]:
    if verdict.confirmed:
        return []
    if verdict.answer == "no answer yet":
        amended = ", with the changes named above" * bool(study.spec.changes)
        return [f"Unconfirmed: no other setting has been measured, so this is your own command{amended}."]
    if verdict.decision.finding == "unproven":
        made = len(verdict.figures)
        why = f"{'one round has no interval' if made == 1 else f'{made} rounds are too few'}, so no gain is claimed"
    elif not holds_throughput(verdict.decision):
        why = "the rounds were too noisy to show that the throughput holds"
    elif verdict.burst:
        why = "no long replay has shown a load that it sustains"
    elif verdict.confirmation:
        why = "the burst, which tests its memory, has not been run under this floor"
    elif study.spec.job:
        why = "a job's trials are stretches with different rows, so no gain is claimed"
    else:
        why = "the best of many noisy trials flatters itself, so no gain is claimed"
    if command := confirm_command(study):
        return [f"Unconfirmed: {why}. To confirm it, run: {command}"]
    if study.spec.url:
        return [f"Unconfirmed: {why}."]
    return [f"Unconfirmed: {why}. `autotune confirm` keeps the stored limits. {how_to_resume(study)}"]


def failed_checks(study: Study, command: ServeCommand | None = None) -> list[str]:
    numbers = {trial.command.key: trial.number for trial in reversed(study.trials)}
    names = {
        "burst": "the burst",
        "round": "a confirmation round",
        "headroom": "a long replay",
        "answers": "the quality gate",
    }
    return [
        f"The settings of trial {numbers.get(check.command.key)} failed {names[check.purpose]}: {check.failure.reason}"
        for check in study.failures
        if check.purpose != "trial"
        and check.failure
        and check.command.key in numbers
        and (command is None or command.key == check.command.key)
    ]
