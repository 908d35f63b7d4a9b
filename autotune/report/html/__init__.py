"""A study as one HTML page that needs no network."""

from collections import Counter, defaultdict
from importlib.metadata import version
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from autotune.report.bottleneck import bottleneck
from autotune.report.html import figures, tables
from autotune.report.html.effects import Effects
from autotune.report.summary import choices
from autotune.store.records import Trial
from autotune.study.record import Record
from autotune.study.verdict import Verdict
from autotune.study.words import explain, point, settings_of
from autotune.units import count, format_duration, format_size

Context = dict[str, Any]


def page(record: Record) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": format_duration, "size": format_size, "counted": count}
    return environment.get_template("report.html").render(_context(record), plotly=get_plotlyjs())


def _context(record: Record) -> Context:
    field, verdict = record.field, record.verdict()
    # Without a verdict the sections describe the trial that came closest to being one.
    focus = verdict.winner if verdict else field.nearest_miss() or next(iter(field.measured()), None)
    role = "Verdict" if verdict else "Closest trial"
    names = defaultdict(list)
    for name, trial in (({role.lower(): focus} if focus else {}) | choices(record)).items():
        names[trial.number].append(name)
    launches = [launch for launch in record.launches if launch.memory]
    return {
        "record": record,
        "spec": record.spec,
        "version": version("autotune"),
        "running": record.store.runner() is not None,
        "states": Counter(trial.outcome.state for trial in record.trials).most_common(),
        "verdict": verdict,
        "words": explain(record),
        "points": _points(record, verdict) if verdict else [],
        "thin": record.spec.rule.thin(len(record.setup.slots)) if record.setup else [],
        "live": sum(trial.live for trial in field.measured()),
        "front": tables.trials(record, field.front(), names, focus),
        "rounds": tables.rounds(record, figures.rounds_of(record, verdict) if verdict else []),
        "aborted": tables.aborted(record),
        "trials": tables.trials(record, record.trials, names, focus),
        "focus": focus and _around(record, verdict, focus, role),
        "memory": launches and figures.memory(record, launches),
        "tightest": min(((figures.lowest(each), each.floor, each.number) for each in launches), default=None),
    }


def _points(record: Record, verdict: Verdict) -> list[tuple[str, str, str]]:
    """The figures at the top: a label, the verdict's value, and the baseline's if that is another."""
    baseline = verdict.contest.baseline

    def described(side: Trial, speed: float, latency: float) -> list[str]:
        return [f"{speed:,.1f} tokens/s", format_duration(latency), str(record.load_of(side.load))]

    ours, theirs = described(verdict.winner, *point(record, verdict.figures)), [""] * 3
    if baseline and verdict.against and baseline is not verdict.winner:
        theirs = described(baseline, *point(record, verdict.against))
    return list(zip(("Throughput", record.spec.rule.latency.words, "Load"), ours, theirs, strict=True))


def _around(record: Record, verdict: Verdict | None, focus: Trial, role: str) -> Context:
    """The sections that need a measured trial."""
    by_goal = Effects(record, "latency" if record.spec.rule.goal == "latency" else "throughput")
    effects = Effects(record, verdict.contest.metric) if verdict else by_goal
    found, (noise, noise_measured) = effects.around(focus), effects.noise()
    return {
        "number": focus.number,
        "live": focus.live,
        "settings": settings_of(record, focus),
        "load": record.load_of(focus.load),
        "front": figures.front(record, verdict),
        "against_load": figures.against_load(record, focus, role),
        "metric": effects.metric,
        "effects": tables.effects(effects, found, noise),
        "by_value": [(effect.name, figures.by_value(effects, effect)) for effect in found],
        "noise": noise,
        "noise_measured": noise_measured,
        "bottleneck": bottleneck(record, focus),
    }
