"""How much traffic a server takes, how many are needed, and what that costs."""

from collections.abc import Sequence
from statistics import fmean

from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.report.text.lines import percent
from autotune.units import count, format_duration
from autotune.verdict.edge import CLOSE, Edge, searched_edge
from autotune.verdict.fleet import Fleet, fleets
from autotune.verdict.judge import Verdict


def capacity_claim(study: Study, verdict: Verdict) -> str:
    """To follow the flags in a headline."""
    ours, theirs = verdict.edge, verdict.baseline_edge
    if ours and not ours.held:
        return f"no long replay met the limits, down to {study.load_of(ours.missed or 0)}"
    if not (ours and ours.held):
        return f"one short trial sustained {study.load_of(verdict.winner.load)}, which no long replay has tested"
    claim = f"one server sustains {'' if ours.is_found else 'at least '}{study.load_of(ours.held.load)}"
    if not theirs or not theirs.missed:
        return claim
    if not theirs.held:
        return f"{claim}, where your command misses the limits even at {theirs.missed:g}"
    if ours.held.load < theirs.missed:
        return f"{claim} with more room, though no more capacity than your command's is shown"
    # Unless both edges are found, only what the baseline missed can be relied on.
    level = theirs.held.load if theirs.is_found else theirs.missed
    gain = ("" if theirs.is_found and ours.is_found else "at least ") + percent(ours.held.load / level, "throughput")
    return f"{claim}, against {theirs.held.load:g} for your command ({gain})"


def about_edge(study: Study, verdict: Verdict) -> list[str]:
    if verdict.edge and verdict.edge.held:
        lines = [_edge(study, "Capacity" if verdict.at_edge else "Headroom", verdict.edge)]
    elif verdict.at_edge:
        own = searched_edge(study, study.spec.baseline).held
        seen = own and not verdict.winner.baseline
        lines = [f"In a short trial your command sustained {study.load_of(own.load)}."] if own and seen else []
    elif verdict.headroom and verdict.headroom_tested:
        missed = f"a long replay missed {verdict.edge.missed:g}x" if verdict.edge else "that is only a lower bound"
        lines = [f"Headroom: none is proven beyond {study.load_of(verdict.headroom)}; {missed}."]
    elif verdict.headroom:
        lines = [
            f"Headroom: one short trial sustained {study.load_of(verdict.headroom)}. No longer replay has tested that."
        ]
    else:
        lines = []
    return lines + ([_edge(study, "Your command", verdict.baseline_edge)] if verdict.baseline_edge else [])


def _edge(study: Study, title: str, edge: Edge) -> str:
    if not edge.held:
        return f"{title}: no long replay met the limits, down to {study.load_of(edge.missed or 0)}."
    result = edge.held.result
    replay = "a long window" if result.window else f"a replay of {format_duration(result.metrics.duration_s)}"
    held = f"{title}: it sustained {study.load_of(edge.held.load)} in {replay}"
    if edge.is_found:
        return f"{held}, and not {edge.missed:g}."
    beyond = f"it missed {edge.missed:g}" if edge.missed else "no higher load had a long replay"
    how = "" if study.seeks_capacity else f" --goal capacity finds the edge to within {CLOSE - 1:.0%}."
    return f"{held}. That is only a lower bound: {beyond}.{how}"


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
    objective, most, found = study.spec.objective, "at most " * fleet.lower_bound, {}
    if objective.wants_edge:
        found["One server takes"] = f"{'at least ' * fleet.lower_bound}{_figure(fleet.requests_per_s)} requests/s"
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
    own = verdict.baseline_edge and verdict.baseline_edge.held
    theirs = not verdict.winner.baseline and _sessions([own.result] if own and verdict.at_edge else verdict.against)
    where = " at its own, lower capacity" * bool(own and verdict.at_edge)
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
