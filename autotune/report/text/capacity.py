"""How much traffic a server takes, how many are needed, and what that costs."""

from collections.abc import Sequence
from statistics import fmean

from autotune.core.measurement import Measurement
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.report.text.lines import percent, settings_of
from autotune.report.text.sources import long_replay
from autotune.units import count, format_duration
from autotune.verdict.fleet import Fleet, fleets
from autotune.verdict.judge import Verdict, baseline_at_capacity
from autotune.verdict.load_search import (
    CLOSE,
    NEARLY_FULL,
    TO_SPARE,
    LoadSearch,
    refutation,
    shortfall,
)

_SOURCES = {"long replay": "a long replay", "rounds": "the rounds", "trial": "one short trial"}


def capacity_claim(study: Study, verdict: Verdict) -> str:
    """To follow the flags in a headline."""
    ours, theirs = verdict.max_load, verdict.baseline_max_load
    if ours and not ours.held:
        return f"no load was sustained in a long replay, down to {study.load_of(ours.missed or 0)}"
    if not (ours and ours.held):
        return f"one server takes an estimated {study.load_of(verdict.winner.load)}, which no long replay has tested"
    takes = "takes an estimated" if ours.is_estimate else "sustains" if ours.is_found else "sustains at least"
    claim = f"one server {takes} {study.load_of(ours.held.load)}"
    if not theirs or not theirs.missed:
        return claim
    if not theirs.held:
        return f"{claim}, where your command does not sustain even {theirs.missed:g}"
    if ours.held.load < theirs.missed:
        return f"{claim} with more room, though no more capacity than your command's is shown"
    # Unless both highest loads are found, only what the baseline missed can be relied on.
    level = theirs.held.load if theirs.is_found else theirs.missed
    hedge = "about " if ours.is_estimate else "" if theirs.is_found and ours.is_found else "at least "
    gain = hedge + percent(ours.held.load / level, "throughput")
    return f"{claim}, against {theirs.held.load:g} for your command ({gain})"


def about_max_load(study: Study, verdict: Verdict) -> list[str]:
    max_load, lines = verdict.max_load, []
    if max_load and (max_load.held or verdict.at_max_load):
        lines.append(_max_load(study, "Capacity" if verdict.at_max_load else "Headroom", max_load))
    elif not verdict.at_max_load:
        lines += _slight_headroom(study, verdict)
    if verdict.baseline_max_load:
        lines.append(_max_load(study, "Your command", verdict.baseline_max_load))
    elif own := baseline_at_capacity(study, verdict):
        lines.append(f"Your command: an estimated {study.load_of(own.load)}, from one short trial.")
    return lines


def _slight_headroom(study: Study, verdict: Verdict) -> list[str]:
    """Where no long replay held with room to spare."""
    miss = verdict.max_load and verdict.max_load.miss
    beyond = f"At {miss.load:g}, {_lacked(study, miss)}." if miss else "No long replay has tested that."
    if not verdict.headroom:
        return [f"Headroom: none. {beyond}"] if miss else []
    speed = study.load_of(verdict.headroom)
    if not verdict.headroom_is_estimate:
        return [f"Headroom: none is proven beyond {speed}. {beyond}"]
    source = _SOURCES["rounds" if verdict.headroom_tested else "trial"]
    return [f"Headroom: an estimated {speed}, from {source}. {beyond}"]


def _max_load(study: Study, title: str, max_load: LoadSearch) -> str:
    beyond = (
        f"At {max_load.missed:g}, {_lacked(study, max_load.miss)}."
        if max_load.miss
        else "No higher load had a long replay."
    )
    if not max_load.held:
        return f"{title}: no load was sustained. {beyond}"
    result, load = max_load.held.result, study.load_of(max_load.held.load)
    replay, made = long_replay(result), f"which made {result.throughput:,.1f} tokens/s"
    if max_load.is_estimate:
        doubt = (
            "A window does not wait for its answers" if result.window else "It may lack the recording's busiest stretch"
        )
        return f"{title}: an estimated {load}, from {replay}, {made}. {doubt}. {beyond}"
    busiest = " with the recording's busiest traffic" * (study.traffic.is_recorded)
    held = f"{title}: it sustained {load} in {replay}{busiest}, {made}."
    if max_load.is_found:
        return f"{held} {beyond}"
    how = "" if study.seeks_capacity else f" --goal capacity finds the highest load to within {CLOSE - 1:.0%}."
    return f"{held} That is only a lower bound. {beyond}{how}"


def _lacked(study: Study, test: Measurement) -> str:
    """Why a long replay's load was not sustained."""
    replay = "a long window" if test.observed and test.observed.window else "a long replay"
    if failure := test.failure:
        reason = failure.reason.rstrip(".")
        return f"{replay} {'was stopped' if failure.state == 'stopped' else 'failed'} ({reason})"
    result, objective = test.result, study.spec.objective
    match shortfall(study, test):
        case "limit":
            return f"{replay} missed a limit: {' and '.join(result.misses(objective))}"
        case "backlog":
            return f"a backlog grew in {replay}"
        case "full" if result.metrics.kept_up:
            return f"{replay} left less than {1 - NEARLY_FULL:.0%} of the batch or of the cache free"
        case "full":
            return f"{replay} was over too soon to show that the server keeps up"
        case _:
            return f"{replay} met the limits, but without {TO_SPARE:.0%} to spare"


def about_refuted(study: Study) -> list[str]:
    """The winners of rounds that a long replay has brought down."""
    winners = (each.decision.winner for each in study.confirmations if each.decision)
    trials = (study.trials[number] for number in dict.fromkeys(winners) if number is not None)
    return [
        f"Trial {trial.number} ({settings_of(study, trial)}) passed its rounds. But at {study.load_of(test.load)}, "
        f"{_lacked(study, test)}."
        for trial in trials
        if (test := refutation(study, trial))
    ]


def about_fleet(study: Study, verdict: Verdict) -> list[str]:
    rows = fleet_rows(study, verdict)
    return [f"{label}: {after}" + (f"; before, {before}." if before else ".") for label, after, before in rows]


def fleet_rows(study: Study, verdict: Verdict) -> list[tuple[str, str, str]]:
    """A label, the figure after tuning, and the one before if that is another command's."""
    before, after = fleets(study, verdict)
    if not after:
        return []
    theirs = _figures(study, before) if before and not verdict.winner.baseline else {}
    missing = "" if before or verdict.winner.baseline else "not known to meet the limits"
    return [(label, text, theirs.get(label, missing)) for label, text in _figures(study, after).items()]


def _figures(study: Study, fleet: Fleet) -> dict[str, str]:
    objective, found = study.spec.objective, {}
    least, most = ("about ",) * 2 if fleet.estimate else ("at least ", "at most ") if fleet.lower_bound else ("", "")
    if objective.wants_max_load:
        is_mean = study.work and study.work.peak
        source = f" (an estimate, from {_SOURCES[fleet.source]} at {study.load_of(fleet.load)})" * fleet.estimate
        label = "One server takes, on average over the recording" if is_mean else "One server takes"
        found[label] = f"{least}{_figure(fleet.requests_per_s)} requests/s{source}"
    if fleet.servers:
        found[f"For {objective.target_rate:,g} requests/s"] = most + count(fleet.servers, "server")
    if cost := fleet.cost_per_million_tokens:
        found[f"Cost of a million output tokens, at {objective.price:,g} a server-hour"] = most + _figure(cost)
    if energy := fleet.kwh_per_million_tokens:
        found["GPU energy for a million output tokens"] = f"{_figure(energy)} kWh"
    return found


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def about_sessions(verdict: Verdict) -> list[str]:
    if not (ours := _sessions(verdict.at_load)):
        return []
    own = verdict.baseline_max_load and verdict.baseline_max_load.held
    theirs = not verdict.winner.baseline and _sessions([own.result] if own and verdict.at_max_load else verdict.against)
    where = " at its own, lower capacity" * bool(own and verdict.at_max_load)
    return [f"Sessions: {ours}" + (f". With your command{where}, {theirs}." if theirs else ".")]


def _sessions(results: Sequence[Result]) -> str:
    times = [each.metrics.sessions for each in results if each.metrics.sessions]
    if not (medians := [each.seconds.p50 for each in times if each.seconds.p50]):
        return ""
    text = (
        f"the median one {'is projected to take' if times[0].projected else 'takes'} {format_duration(fmean(medians))}"
    )
    hits = [rate for each in results if each.engine and (rate := each.engine.cache_hit_rate) is not None]
    return text + (f", and {fmean(hits):.0%} of prompt tokens come from the prefix cache" if hits else "")
