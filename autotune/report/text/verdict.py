"""The verdict in plain words."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from autotune.core.confirmation import Decision
from autotune.core.gain import ratio
from autotune.core.measurement import Attempt
from autotune.core.objective import NEAR_BEST, Metric
from autotune.core.study import Study
from autotune.engine.command import ServeCommand, Settings, describe_settings, is_variable
from autotune.engine.rules import gpus_used
from autotune.estimates.contest import open_contest
from autotune.estimates.costs import Costs
from autotune.report.text.advice import command_on, confirm_command, how_to_resume
from autotune.report.text.capacity import about_fleet, about_max_load, about_refuted, about_sessions, capacity_claim
from autotune.report.text.caveats import caveats, failed_checks
from autotune.report.text.changes import about_loss, about_speculation, about_worth, parameters_left
from autotune.report.text.client import client_advice, job_seconds
from autotune.report.text.ending import state_of
from autotune.report.text.findings import news_of
from autotune.report.text.lines import axis_name, change, figures, metric_name, percent, point, settings_of
from autotune.report.text.quality import about_answers, kept_out
from autotune.report.text.unsafe import about_unsafe, lowest_first
from autotune.report.variables import portable
from autotune.units import count, format_duration
from autotune.verdict.analysis import holds_throughput
from autotune.verdict.answers import is_unchecked
from autotune.verdict.front import choose, eligible, lead, nearest_miss
from autotune.verdict.judge import Verdict, judge, live_misled
from autotune.verdict.news import overturning_check
from autotune.verdict.standing import baseline_point, contenders, decided, has_answer, standing, untried


@dataclass(frozen=True)
class Words:
    headline: str
    details: list[str] = field(default_factory=list)
    command: ServeCommand | None = None
    client: list[str] = field(default_factory=list)
    """How to drive the server."""
    caveats: list[str] = field(default_factory=list)
    confirm: str | None = None
    """The command that confirms the verdict. The last caveat ends in it."""

    @property
    def notes(self) -> list[str]:
        """The caveats, for where that command is shown apart."""
        return [caveat.removesuffix(f" {self.confirm}") for caveat in self.caveats if caveat != self.headline]


def explain(study: Study) -> Words:
    if not (verdict := judge(study)):
        return _no_verdict(study)
    headline, details, found = _headline(study, verdict), _details(study, verdict), caveats(study, verdict)
    if check := overturning_check(study):
        earlier = f"Before that, on vLLM {study.spec.engine_version}, the study's verdict was: {headline}"
        lossless = about_loss(study, verdict.winner, verdict.metric)[:1]
        headline, details = news_of(study, check), [earlier, *lossless]
    return Words(
        headline,
        details,
        None if study.spec.url else portable(study, verdict.winner).command,
        client_advice(study, verdict.load, verdict.at_load),
        found,
        confirm_command(study),
    )


def _no_verdict(study: Study) -> Words:
    if eligible(study, study.feasible):
        headline = (
            "No setting has had its answers checked." if contenders(study) else "No setting passed the confirmation."
        )
        return Words(headline, kept_out(study) + _fallen(study) + about_unsafe(study))
    if miss := nearest_miss(study):
        misses = " and ".join(miss.result.misses(study.spec.objective)) or "it fell behind the arrivals"
        nearest = f"The nearest miss is trial {miss.number} ({settings_of(study, miss)}, {study.load_of(miss.load)})"
        other_limits = command_on(study, "show", "--slo", "LIMIT")
        remedy = f"Try other limits with `{other_limits}`, which needs no engine time, or search lower loads."
        return Words(
            "No trial meets the limits.",
            [
                f"{nearest}: {misses}.",
                *([remedy] if has_answer(study) else _what_is_missing(study)),
                *kept_out(study),
                *about_unsafe(study),
            ],
        )
    failed = lowest_first(study, (each for each in study.trials if each.state in ("unsafe", "failed")))
    reasons = [each.failure.reason for each in failed if each.failure]
    if not reasons:
        return Words("No trial has finished yet.")
    remedy = f"`{command_on(study, 'show', '--json')}` names each trial's log. Once the cause is gone, add --retry."
    return Words(
        "No trial was both safe and complete.", [*list(dict.fromkeys(reasons))[:3], *about_unsafe(study), remedy]
    )


def _headline(study: Study, verdict: Verdict) -> str:
    winner, metric, decision = verdict.winner, verdict.metric, verdict.decision
    name, flags = metric_name(study, metric), describe_settings(study.changes(winner.command))
    keep = ", but with ".join(filter(None, ("Keep your command", describe_settings(_amended(study)))))
    gain = (decision.finding == "load" and decision.from_load) or decision.gain
    claim = gain and f"{name} {change(gain, metric)}"
    if decision.throughput and holds_throughput(decision):
        claim = f"{claim}, with throughput no more than {NEAR_BEST:.0%} lower"
    if verdict.answer == "no answer yet":
        return "No answer yet: nothing but your own command has been measured."
    if study.spec.job and not verdict.confirmation:
        ran = f"The job ran best with {flags or ('the server' if study.spec.url else 'your command')}"
        return (
            f"{ran}, at {study.load_of(winner.load)}{f': on other rows than the baseline, {claim}' if claim else ''}."
        )
    if verdict.at_max_load:
        advice = keep if winner.baseline else f"Use {flags}" if verdict.confirmation else f"Best so far: {flags}"
        return f"{advice}: {capacity_claim(study, verdict)}."
    if decision.finding == "gain":
        return f"Use {flags}: {claim}."
    if decision.finding == "load":
        return f"{keep}, and run it with {study.load_of(winner.load)}: {claim}."
    if decision.finding == "no gain" and len(verdict.figures) > 1:
        return f"{keep}: no setting beat it by more than the noise."
    if winner.baseline and verdict.baseline and verdict.baseline is not winner:
        doubt = (
            f"one trial showed {claim}, which may be noise" if decision.finding == "search" else f"it showed {claim}"
        )
        return f"{keep}, and run it with {study.load_of(winner.load)}: {doubt}."
    if winner.baseline:
        return f"{keep}: {_why_kept(study, verdict)}."
    if decision.finding == "unproven":
        return f"Use {flags}, though it is unproven: {count(len(verdict.figures), 'round')} showed {claim}."
    if decision.finding == "baseline unfit" or not claim:
        return f"Use {flags}: your command {_what_ails_the_baseline(study, verdict)}."
    return f"Best so far: {flags}. One trial showed {claim}, which may be noise."


def _amended(study: Study) -> Settings:
    """The flags by which the baseline differs from the user's command, to be safe or to start at all."""
    changes = study.spec.baseline.changes_from(study.spec.given) if study.spec.changes else {}
    return {name: value for name, value in changes.items() if not is_variable(name)}


def _why_kept(study: Study, verdict: Verdict) -> str:
    others = [trial for trial in eligible(study, study.feasible) if not trial.baseline]
    if not (best := choose(study, others)) or lead(study, best, verdict.winner)[1] <= 1:
        return "it is the best of the settings tried"
    if any(best is trial for trial in contenders(study)) and not is_unchecked(study, best):
        return "no setting has shown a gain that is worth a change"
    return "the settings that led it cannot be recommended"


def _what_ails_the_baseline(study: Study, verdict: Verdict) -> str:
    if verdict.against:
        return "misses the limits"
    failures = [each for each in study.failures if each.baseline and each.failure]
    if not (failure := failures[-1].failure if failures else None):
        return "has no complete trial to compare with"
    return "is unsafe" if failure.state == "unsafe" else "does not start" if failure.at_start else "fails under load"


def _details(study: Study, verdict: Verdict) -> list[str]:
    winner, baseline, objective = verdict.winner, verdict.baseline, study.spec.objective
    # A capacity's own figures are those of a long replay, which may have had the same load.
    source = (" in one trial" if verdict.figures == (winner.result,) else " in the rounds") * verdict.at_max_load
    details = [f"Measured{source} at {study.load_of(winner.load)}: {figures(study, verdict.figures)}."]
    if baseline and verdict.against and winner is not baseline:
        details.append(f"The baseline, at {study.load_of(baseline.load)}: {figures(study, verdict.against)}.")
    if verdict.answer == "no answer yet":
        return details + about_unsafe(study) + _what_is_missing(study)
    details += _evidence(study, verdict) + about_worth(study, verdict) + about_speculation(study)
    details += _per_gpu(study, verdict) + about_loss(study, winner, verdict.metric)
    details += (about_answers(study, verdict.drift) if verdict.drift else []) + kept_out(study)
    details += about_unsafe(study) + not_tried(study, verdict)
    if objective.slos and not verdict.at_max_load:
        share = fmean((each.goodput(objective) or 0) / each.throughput for each in verdict.figures)
        details.append(
            f"Goodput, from requests within every limit: {share * point(study, verdict.figures)[0]:,.1f} tokens/s."
        )
    details += about_sessions(verdict) + about_max_load(study, verdict) + about_fleet(study, verdict)
    if verdict.confirmed and verdict.burst and study.work:
        is_repeat = any(map(study.is_a_trial_too, (study.checks[number] for number in verdict.decision.ours)))
        fresh = " on requests that the search did not see" if study.work.has_fresh_rounds and not is_repeat else ""
        rounds = count(len(verdict.decision.ours), "round")
        details.append(f"Confirmed in {rounds} of real launches{fresh}, and by a burst of {verdict.burst.load}.")
        details += ["An earlier study had named it beforehand, so its trial counts as a round."] * is_repeat
    if verdict.decision.borrows_noise:
        details.append("The interval assumes the noise of the earlier study's rounds.")
    if verdict.decision.live_gap:
        details.append(live_gap(verdict.decision))
    return details + _fallen(study) + _payback(study, verdict)


def not_tried(study: Study, verdict: Verdict) -> list[str]:
    lines = [f"Not tried: {text}." for text in parameters_left(study, verdict.winner)]
    if (
        not verdict.at_max_load
        and verdict.confirmation
        and (outlook := verdict.confirmation.outlook)
        and untried(study)
    ):
        lines.append(
            f"Predicted, from the engine model and the trials: no untried batch limit or load would gain more than "
            f"{max(outlook - 1, 0.01):.0%} further."
        )
    return lines


def _what_is_missing(study: Study) -> list[str]:
    spec, costs, left = study.spec, Costs(None), untried(study) or 0
    tried = {trial.command.key for trial in study.counted if trial.failure and not trial.baseline}
    why, how = "The search has not come to its end", ""
    if state_of(study) == "out of trials":
        why, how = f"--trials {spec.trials} is used up", "more --trials"
    elif state_of(study) == "out of budget":
        why, how = f"The study ended after {format_duration(study.spent_s)} of its budget", "a larger --budget"
    load = study.fixed_load or max(study.loads)
    seconds = costs.job_s(study, Attempt(command=spec.baseline, load=load), launch=True)
    confirming_s = open_contest(study, costs).seconds(study, costs, spec.rounds)
    confirming = f", and confirming it {format_duration(confirming_s)}" if spec.rounds else ""
    return [
        f"{why}, with {count(left, 'setting')} untried{f' and {len(tried):,} that did not run' if tried else ''}.",
        f"Measuring another setting takes about {format_duration(seconds)}{confirming}. {how_to_resume(study, how)}",
    ]


def _evidence(study: Study, verdict: Verdict) -> list[str]:
    decision, metric, terms, lines = verdict.decision, verdict.metric, verdict.confirmation, []
    gain, name = decision.gain, metric_name(study, metric)
    if terms and gain and verdict.at_max_load:
        trial = study.trials[terms.finalist]
        whose = f"the finalist ({settings_of(study, trial)})" if verdict.winner.baseline else "it"
        measure, proof = (
            axis_name(study, terms.objective.latency, in_words=True),
            "" if verdict.claimed else ", which proves no gain",
        )
        lines = [
            f"In rounds at {study.load_of(trial.load)}, {whose} changed {measure} by {change(gain, metric)}{proof}."
        ]
    if verdict.at_max_load:
        return lines + [_tried(study)] * (verdict.answer == "keep")
    if terms and gain and decision.finding in ("no gain", "baseline unfit"):
        finalist = settings_of(study, study.trials[terms.finalist])
        doubt = "too slight or too unsure to claim" if gain.is_above(1) else "no proven gain"
        lines.append(f"The finalist ({finalist}) changed {name} by {change(gain, metric)}, which is {doubt}.")
    if decision.finding == "baseline unfit" and verdict.against:
        middle = sorted(verdict.against, key=lambda each: each.excess(study.spec.objective))[len(verdict.against) // 2]
        lines += [f"The baseline's {miss}." for miss in middle.misses(study.spec.objective)]
    elif decision.finding == "baseline unfit":
        lines += [
            f"With your command: {each.failure.reason}" for each in study.failures if each.baseline and each.failure
        ][-1:]
    if verdict.answer == "keep":
        lines.append(_ruled_out(study, metric))
    if decision.throughput:
        lines.append(f"Throughput: {change(decision.throughput, 'throughput')}.")
    if decision.from_flags and decision.from_load and decision.finding in ("gain", "load"):
        lines.append(
            f"From the flags, at the same load: {change(decision.from_flags, metric)}. "
            f"From the client's load: {change(decision.from_load, metric)}."
        )
    elif verdict.claimed and verdict.baseline and verdict.baseline.load == verdict.winner.load:
        lines.append("All of the gain comes from the flags, since both ran at the same load.")
    return lines


def _tried(study: Study) -> str:
    ran = {trial.command.key for trial in study.counted if trial.launch is not None and not trial.baseline}
    return f"Tried: {count(len(ran), 'other setting')}{f', and {left:,} not' if (left := untried(study)) else ''}."


def _ruled_out(study: Study, metric: Metric) -> str:
    tried = _tried(study)
    gains = (decision.from_flags or decision.gain for terms, decision in standing(study) if terms.metric == metric)
    if not (highs := [gain.high for gain in gains if gain and gain.high]):
        others, own = [trial for trial in contenders(study) if not trial.baseline], baseline_point(study)
        if not (best := choose(study, others)) or not own:
            return tried
        shown = percent(ratio(best.result, own.result, metric, study.spec.objective.latency), metric)
        return f"{tried} The best of them showed {metric_name(study, metric)} {shown} in one trial."
    limit = f"anything beyond {percent(max(highs), metric)}" if max(highs) > 1 else "any gain"
    return f"{tried} For the best of them, {limit} is ruled out."


def _payback(study: Study, verdict: Verdict) -> list[str]:
    """For a batch job, whose time is what the tuning was spent to save."""
    ours, theirs = (job_seconds(study, side) if side else None for side in (verdict.figures, verdict.against))
    if not ours or not verdict.confirmed:
        return []
    cost, requests = f"Tuning took {format_duration(study.spent_s)}", study.spec.workload.requests
    if verdict.decision.finding == "baseline unfit":
        return [f"{cost}."]
    if not theirs or verdict.decision.finding not in ("gain", "load") or verdict.metric != "throughput":
        return [f"{cost}, and does not shorten the job."]
    even = math.ceil(requests * study.spent_s / (theirs - ours)) if theirs > ours else None
    beyond = f", more than the file's {requests:,}" if even and even > requests else ""
    return [f"{cost}, and pays that back after about {even:,} requests{beyond}."] if even else [f"{cost}."]


def _per_gpu(study: Study, verdict: Verdict) -> list[str]:
    ours, theirs = gpus_used(verdict.winner.command), gpus_used(study.spec.baseline)
    text = f"That is {point(study, verdict.figures)[0] / ours:,.1f} tokens/s for each of {count(ours, 'GPU')}"
    if ours != theirs and verdict.against:
        return [f"{text}, against {point(study, verdict.against)[0] / theirs:,.1f} for the baseline's {theirs}."]
    return [f"{text}."] if ours > 1 else []


def _fallen(study: Study) -> list[str]:
    """Why other finalists are not the verdict."""
    reasons = {
        "rejected": "missed the limits when it was measured again",
        "not better": "did not beat the confirmed winner",
    }
    fallen = ((terms.finalist, reasons.get(decision.finding)) for terms, decision in decided(study))
    return (
        failed_checks(study)
        + about_refuted(study)
        + [f"Trial {number} {reason}." for number, reason in fallen if reason]
    )


def live_gap(decision: Decision) -> str:
    gap = f"{(decision.live_gap or 1) - 1:+.1%}"
    trust = " That is a large gap, so such trials are no longer trusted." if live_misled(decision) else ""
    return f"The finalist's lead was {gap} in real launches, compared with its trial without a restart.{trust}"
