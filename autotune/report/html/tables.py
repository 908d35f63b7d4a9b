"""The report's tables, as text."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.engine.rules import gpus_used
from autotune.report.html.effects import Effect, Effects
from autotune.store.records import Check, Trial
from autotune.study.record import Record
from autotune.study.rule import throughput
from autotune.study.words import drift_marks, marks, settings_of
from autotune.units import count, format_duration

_LISTED = 12


@dataclass(frozen=True)
class Table:
    columns: Sequence[tuple[str, str]]
    """Each heading, with the style of its cells: `number`, `code` or `text`."""
    rows: Sequence[Sequence[str]]
    highlight: int | None = None


def trials(record: Record, shown: Sequence[Trial], names: Mapping[int, Sequence[str]], focus: Trial | None) -> Table:
    field, rule = record.field, record.spec.rule
    axes = list(dict.fromkeys([rule.latency, *(limit.axis for limit in rule.limits)]))
    per_gpu = any(gpus_used(trial.command) > 1 for trial in shown)
    figures = ["Tokens/s", *["Per GPU"] * per_gpu, *["Goodput"] * bool(rule.limits), *map(str, axes)]
    rows = []
    for trial in shown:
        outcome = trial.outcome
        cells = [""] * len(figures)
        remarks: list[str] = [] if outcome.state == "complete" else [outcome.state]
        if outcome.state == "complete":
            speeds = [throughput(outcome), *[throughput(outcome) / gpus_used(trial.command)] * per_gpu]
            speeds += [rule.goodput(outcome) or 0] * bool(rule.limits)
            cells = [*(f"{speed:,.1f}" for speed in speeds), *(format_duration(axis.of(outcome)) for axis in axes)]
            remarks += ["over the limits"] * (rule.excess(outcome) > 0)
            remarks += ["below the floor"] * (not field.is_measured(trial))
        remarks += [*names.get(trial.number, ()), *drift_marks(record, outcome), *marks(trial)]
        load = "" if outcome.at_start else f"{trial.load:g}"
        rows.append([str(trial.number), settings_of(record, trial), load, *cells, ", ".join(remarks)])
    numbers = [(heading, "number") for heading in (record.spec.load_kind.capitalize(), *figures)]
    highlight = next((place for place, trial in enumerate(shown) if trial is focus), None)
    return Table([("Trial", "number"), ("Settings", "code"), *numbers, ("Notes", "text")], rows, highlight)


def rounds(record: Record, checks: Sequence[Check]) -> Table:
    """A row for each side, and a column for each round."""
    latency = record.spec.rule.latency
    sides: dict[tuple[str, float], list[str]] = defaultdict(list)
    for check in checks:
        cell = f"{throughput(check.outcome):,.1f}/s\n{format_duration(latency.of(check.outcome))}"
        sides[settings_of(record, check), check.load].append(cell)
    most = max(map(len, sides.values()), default=0)
    return Table(
        [
            ("Settings", "code"),
            (record.spec.load_kind.capitalize(), "number"),
            *((f"Round {number + 1}", "number") for number in range(most)),
        ],
        [[flags, f"{load:g}", *cells, *[""] * (most - len(cells))] for (flags, load), cells in sides.items()],
    )


def effects(judged: Effects, found: Sequence[Effect], noise: float) -> Table:
    rows = []
    for effect in found:
        if not (pair := effect.largest):
            rows.append([effect.name, "Unknown: it never changed alone", "", "", "", "0"])
            continue
        reading = "Mattered" if effect.size > noise else "Within the noise"
        if effect.size <= noise < effect.widest:
            reading = f"Only in some pairs (up to {effect.widest:.0%})"
        changes = (f"{ratio - 1:+,.{0 if abs(ratio - 1) > 0.1 else 1}%}" for ratio in (pair.throughput, pair.latency))
        rows.append([effect.name, reading, f"{pair.worse} → {pair.better}", *changes, str(pair.pairs)])
    numbers = [(heading, "number") for heading in ("Throughput", str(judged.record.spec.rule.latency), "Pairs")]
    texts = [(f"Finding, for {judged.metric}", "text"), ("Largest change", "code")]
    return Table([("Flag or load", "code"), *texts, *numbers], rows)


def aborted(record: Record) -> Table:
    """Reasons that differ only in their figures share a row, which quotes the first."""
    groups: dict[tuple[str, str], list[Trial | Check]] = defaultdict(list)
    results: list[Trial | Check] = [*record.trials, *record.checks]
    for each in results:
        if reason := each.outcome.reason:
            groups[each.outcome.state, re.sub(r"\d[\d.,]*", "0", reason)].append(each)
    rows = []
    for (state, _), group in sorted(groups.items(), key=lambda item: -len(item[1])):
        which = [str(each.number) if isinstance(each, Trial) else f"a {each.kind}" for each in group]
        more = f" and {count(len(which) - _LISTED, 'other')}" if len(which) > _LISTED else ""
        first = group[0]
        rows.append([state, ", ".join(which[:_LISTED]) + more, settings_of(record, first), str(first.outcome.reason)])
    return Table([("State", "text"), ("Trials", "text"), ("The first of them", "code"), ("Its reason", "text")], rows)
