"""The report's first tables: the key figures, and what changed."""

from collections.abc import Sequence

from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.engine.memory import COMPILERS
from autotune.report.html.tables import Table
from autotune.report.text.capacity import fleet_rows
from autotune.report.text.changes import worth_text
from autotune.report.text.lines import (
    axes_of,
    axis_name,
    flag_text,
    point,
    time_text,
    value_text,
)
from autotune.report.text.sources import long_replay, rounds_or_trial, source_of
from autotune.report.worth import worth_of_load, worths
from autotune.verdict.judge import Verdict, baseline_at_capacity


def key_figures(study: Study, verdict: Verdict) -> list[tuple[str, str, str]]:
    """A label, the verdict's value, and the baseline's if that is another."""

    def described(results: Sequence[Result], load: float) -> list[str]:
        times = (time_text(results, axis) for axis in axes)
        return [f"{point(study, results)[0]:,.1f} tokens/s", *times, str(study.load_of(load))]

    axes, limits = axes_of(study), {slo.axis: f" ({slo})" for slo in study.spec.objective.slos}
    labels = ["Throughput", *(axis_name(study, axis, in_words=True) + limits.get(axis, "") for axis in axes), "Load"]
    ours, theirs = described(verdict.at_load, verdict.load), [""] * len(labels)
    if verdict.at_max_load:
        if own := baseline_at_capacity(study, verdict):
            theirs = described([own.result], own.load)
    elif verdict.baseline and verdict.against and verdict.baseline is not verdict.winner:
        theirs = described(verdict.against, verdict.baseline.load)
    measured = (row for row in zip(labels, ours, theirs, strict=True) if row[1])
    return [*fleet_rows(study, verdict), *measured]


def sources(study: Study, verdict: Verdict) -> str:
    """Where the key figures come from. Other measurements of that load differ from them."""
    ours, theirs = source_of(verdict), ""
    if own := baseline_at_capacity(study, verdict):
        theirs = long_replay(own.result) if verdict.baseline_max_load else f"trial {own.number}"
    elif not verdict.at_max_load and verdict.baseline and verdict.against and verdict.baseline is not verdict.winner:
        theirs = rounds_or_trial(verdict.decision.theirs, verdict.baseline)
    return f"From {ours}" + (f"; yours from {theirs}." if theirs and theirs != ours else ".")


def changed(study: Study, verdict: Verdict) -> Table:
    """From the command that the user gave to the one that is recommended."""
    spec, winner, rows = study.spec, verdict.winner, []
    tuned = worths(study, verdict)
    for name in [*tuned, *(name for name in spec.baseline.changes_from(spec.given) if name not in tuned)]:
        if name in tuned:
            worth = worth_text(study, verdict, tuned[name])
        elif name in spec.baseline.env and name != COMPILERS and not any(name in why for why in spec.changes):
            # It came from the user's own environment.
            continue
        else:
            worth = "for safety: every trial ran with it, yours too"
        values = (value_text(name, command.setting(name)) for command in (spec.given, winner.command))
        rows.append([flag_text(name), " → ".join(values), worth])
    if verdict.baseline and verdict.baseline.load != winner.load and not verdict.at_max_load:
        worth = worth_text(study, verdict, worth_of_load(study, verdict))
        loads = f"{verdict.baseline.load:g} → {study.load_of(winner.load)}"
        rows.append(["the client's load", loads, worth])
    return Table([("Change", "code"), ("Yours → recommended", "code"), ("What it is worth", "text")], rows)
