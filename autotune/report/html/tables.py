"""The report's tables, as text."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.rules import gpus_used
from autotune.report.html.effects import Effect, Effects
from autotune.report.text.lines import axis_name, drift_marks, marks, settings_of
from autotune.units import count, format_duration

_LISTED = 12


@dataclass(frozen=True)
class Table:
    columns: Sequence[tuple[str, str]]
    """Each heading, with the style of its cells: `number`, `code` or `text`."""
    rows: Sequence[Sequence[str]]
    highlight: int | None = None


def trials(
    study: Study, shown: Sequence[Measurement], names: Mapping[int, Sequence[str]], focus: Measurement | None
) -> Table:
    objective = study.spec.objective
    axes = list(dict.fromkeys([objective.latency, *(limit.axis for limit in objective.slos)]))
    per_gpu = any(gpus_used(trial.command) > 1 for trial in shown)
    figures = [
        "Tokens/s",
        *["Per GPU"] * per_gpu,
        *["Goodput"] * bool(objective.slos),
        *(axis_name(study, axis) for axis in axes),
    ]
    rows = []
    for trial in shown:
        cells = [""] * len(figures)
        remarks: list[str] = [trial.state] if trial.failure else []
        if not trial.failure:
            result = trial.result
            speeds = [result.throughput, *[result.throughput / gpus_used(trial.command)] * per_gpu]
            speeds += [result.goodput(objective) or 0] * bool(objective.slos)
            times = ("" if (seconds := result.figure(axis)) is None else format_duration(seconds) for axis in axes)
            cells = [*(f"{speed:,.1f}" for speed in speeds), *times]
            remarks += ["over the limits"] * (result.excess(objective) > 0)
            remarks += ["below the floor"] * (not study.is_above_floor(trial)) + ["set aside"] * (
                not study.counts(trial)
            )
        remarks += [*names.get(trial.number, ()), *drift_marks(study, trial), *marks(trial)]
        load = "" if trial.failure and trial.failure.at_start else f"{trial.load:g}"
        rows.append([str(trial.number), settings_of(study, trial), load, *cells, ", ".join(remarks)])
    numbers = [(heading, "number") for heading in (study.spec.load_kind.capitalize(), *figures)]
    highlight = next((place for place, trial in enumerate(shown) if trial is focus), None)
    return Table([("Trial", "number"), ("Settings", "code"), *numbers, ("Notes", "text")], rows, highlight)


def rounds(study: Study, checks: Sequence[Measurement]) -> Table:
    """A row for each side, and a column for each round."""
    sides: dict[tuple[str, float], list[str]] = defaultdict(list)
    for check in checks:
        cell = f"{check.result.throughput:,.1f}/s\n{format_duration(study.latency(check.result))}"
        sides[settings_of(study, check), check.load].append(cell)
    most = max(map(len, sides.values()), default=0)
    return Table(
        [
            ("Settings", "code"),
            (study.spec.load_kind.capitalize(), "number"),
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
    numbers = [(heading, "number") for heading in ("Throughput", axis_name(judged.study), "Pairs")]
    texts = [(f"Finding, for {judged.metric}", "text"), ("Largest change", "code")]
    return Table([("Flag or load", "code"), *texts, *numbers], rows)


def aborted(study: Study) -> Table:
    """Reasons that differ only in their figures share a row, which quotes the first."""
    groups: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
    for each in (*study.trials, *study.checks):
        if each.failure:
            groups[each.state, re.sub(r"\d[\d.,]*", "0", each.failure.reason)].append(each)
    rows = []
    for (state, _), group in sorted(groups.items(), key=lambda item: -len(item[1])):
        which = [str(each.number) if each.purpose == "trial" else f"a {each.purpose}" for each in group]
        more = f" and {count(len(which) - _LISTED, 'other')}" if len(which) > _LISTED else ""
        first = group[0]
        assert first.failure
        rows.append([state, ", ".join(which[:_LISTED]) + more, settings_of(study, first), first.failure.reason])
    return Table([("State", "text"), ("Trials", "text"), ("The first of them", "code"), ("Its reason", "text")], rows)
