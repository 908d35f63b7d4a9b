"""The report's first tables: the key figures, what changed, and what was tried."""

from collections import defaultdict
from collections.abc import Sequence

from autotune.core.measurement import Measurement
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.engine.command import UNSET, Value, same, to_number
from autotune.engine.memory import COMPILERS
from autotune.report.html.tables import Table
from autotune.report.text.capacity import fleet_rows
from autotune.report.text.changes import worth_text
from autotune.report.text.lines import (
    axes_of,
    axis_name,
    flag_text,
    metric_name,
    percent,
    point,
    time_text,
    value_text,
)
from autotune.report.text.marks import over_limits
from autotune.report.worth import worth_of_load, worths
from autotune.verdict.exclusions import culprit
from autotune.verdict.front import choose, lead
from autotune.verdict.judge import Verdict

# Two trials that are closer than this cannot be told apart.
_ALIKE = 1.03
_ENDINGS = {
    "unsafe": "unsafe",
    "failed": "failed",
    "stopped": "stopped early, since it could not win",
    "invalid": "ruled out before a launch",
}


def key_figures(study: Study, verdict: Verdict) -> list[tuple[str, str, str]]:
    """A label, the verdict's value, and the baseline's if that is another."""

    def described(results: Sequence[Result], load: float) -> list[str]:
        times = (time_text(results, axis) for axis in axes)
        return [f"{point(study, results)[0]:,.1f} tokens/s", *times, str(study.load_of(load))]

    axes, limits = axes_of(study), {slo.axis: f" ({slo})" for slo in study.spec.objective.slos}
    labels = ["Throughput", *(axis_name(study, axis, in_words=True) + limits.get(axis, "") for axis in axes), "Load"]
    ours, theirs = described(verdict.at_load, verdict.load), [""] * len(labels)
    if verdict.at_edge:
        if own := verdict.baseline_edge and verdict.baseline_edge.held:
            theirs = described([own.result], own.load)
    elif verdict.baseline and verdict.against and verdict.baseline is not verdict.winner:
        theirs = described(verdict.against, verdict.baseline.load)
    measured = (row for row in zip(labels, ours, theirs, strict=True) if row[1])
    return [*fleet_rows(study, verdict), *measured]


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
    if verdict.baseline and verdict.baseline.load != winner.load and not verdict.at_edge:
        worth = worth_text(study, verdict, worth_of_load(study, verdict))
        loads = f"{verdict.baseline.load:g} → {study.load_of(winner.load)}"
        rows.append(["the client's load", loads, worth])
    return Table([("Change", "code"), ("Yours → recommended", "code"), ("What it is worth", "text")], rows)


def tried(study: Study, verdict: Verdict | None) -> Table:
    """For each flag, its values in rising order, grouped by what became of them."""
    work = study.work
    offered = {**work.space, **work.levers} if work else study.spec.space
    names = dict.fromkeys([*offered, *(name for trial in study.trials for name in study.changes(trial.command))])
    rows = []
    for name in names:
        groups: dict[str, list[str]] = defaultdict(list)
        for value, trials in _by_value(study, name, offered.get(name, ())):
            own = " (yours)" * same(value, study.spec.baseline.setting(name))
            groups[_fate(study, verdict, name, value, trials)].append(value_text(name, value) + own)
        comma = "; " if any("," in text for texts in groups.values() for text in texts) else ", "
        rows.append([flag_text(name), "\n".join(f"{comma.join(texts)}: {fate}" for fate, texts in groups.items())])
    return Table([("Flag", "code"), ("Its values, each by its best trial", "lines")], rows)


def _by_value(study: Study, name: str, offered: Sequence[Value]) -> list[tuple[Value, list[Measurement]]]:
    def key(value: Value) -> float | str:
        number = to_number(value)
        return str(value) if number is None else number

    values = {key(value): value for value in (study.spec.baseline.setting(name), *offered)}
    trials = defaultdict(list)
    for each in (*study.counted, *(check for check in study.mishaps if check.purpose != "trial")):
        value = culprit(study, each).setting(name)
        values.setdefault(key(value), value)
        trials[key(value)].append(each)
    ordered = sorted(values.values(), key=lambda value: (value != UNSET, to_number(value) or 0))
    return [(value, trials[key(value)]) for value in ordered]


def _fate(study: Study, verdict: Verdict | None, name: str, value: Value, trials: Sequence[Measurement]) -> str:
    if verdict and verdict.answer != "no answer yet" and same(value, verdict.winner.command.setting(name)):
        return "recommended"
    complete = [trial for trial in trials if not trial.failure]
    if not complete:
        states = {trial.state for trial in trials}
        return next((words for state, words in _ENDINGS.items() if state in states), "not tried")
    # What ran at one load, may have been unsafe at another. The baseline's values are not blamed for a change.
    is_own = same(value, study.spec.baseline.setting(name))
    unsafe = next((trial for trial in trials if trial.state == "unsafe" and (trial.baseline or not is_own)), None)
    where = unsafe and (f"trial {unsafe.number}" if unsafe.purpose == "trial" else "the confirmation")
    return _standing(study, verdict, name, complete) + (f", and unsafe in {where}" if where else "")


def _standing(study: Study, verdict: Verdict | None, name: str, complete: Sequence[Measurement]) -> str:
    feasible = [trial for trial in complete if study.is_feasible(trial)]
    best = choose(study, feasible)
    if study.seeks_capacity and feasible:
        return f"sustained {study.load_of(max(trial.load for trial in feasible))} in a short trial"
    if not best:
        candidates = [trial for trial in complete if study.fixed_load in (None, trial.load)] or complete
        nearest = min(candidates, key=lambda trial: trial.result.excess(study.spec.objective))
        too_far = nearest.result.drift and nearest.result.drift.net > study.spec.objective.max_drift
        missed = over_limits(study, nearest.result) + ["changes the answers too much"] * bool(too_far)
        return f"{' and '.join(missed) or 'ran only'} at {study.load_of(nearest.load)}"
    if not verdict or verdict.answer == "no answer yet":
        return "measured"
    metric, factor = lead(study, verdict.winner, best)
    if 1 / _ALIKE < factor < _ALIKE:
        return "about as good"
    unproven = ", which no rounds bore out" * (factor < 1 and bool(verdict.confirmation))
    apart = ["with other flags"] * bool(best.command.changes_from(verdict.winner.command).keys() - {name})
    apart += [f"at {study.load_of(best.load)}"] * (best.load != verdict.winner.load)
    trial = f"trial {best.number}" + f" ({', '.join(apart)})" * bool(apart)
    return f"{metric_name(study, metric)} {percent(1 / factor, metric)} in {trial}{unproven}"
