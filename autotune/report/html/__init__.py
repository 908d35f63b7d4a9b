"""A study as one HTML page that needs no network."""

from collections import Counter, defaultdict
from importlib.metadata import version
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.report.bottleneck import bottleneck
from autotune.report.html import figures, tables
from autotune.report.html.effects import Effects
from autotune.report.summary import choices
from autotune.report.text.capacity import fleet_rows
from autotune.report.text.caveats import each_trial, too_few
from autotune.report.text.lines import axis_name, point, settings_of
from autotune.report.text.verdict import explain
from autotune.store.store import Store
from autotune.units import count, format_duration, format_size
from autotune.verdict.front import front, nearest_miss
from autotune.verdict.judge import Verdict, judge

Context = dict[str, Any]


def page(study: Study, store: Store) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": format_duration, "size": format_size, "counted": count}
    return environment.get_template("report.html").render(
        _context(study), running=store.runner() is not None, plotly=get_plotlyjs()
    )


def _context(study: Study) -> Context:
    verdict = judge(study)
    # Without a verdict the sections describe the trial that came closest to being one.
    focus = verdict.winner if verdict else nearest_miss(study) or next(iter(study.measured), None)
    role = "Verdict" if verdict else "Closest trial"
    names = defaultdict(list)
    for name, trial in (({role.lower(): focus} if focus else {}) | choices(study)).items():
        names[trial.number].append(name)
    launches = [launch for launch in study.launches if launch.memory]
    return {
        "study": study,
        "spec": study.spec,
        "version": version("autotune"),
        "states": Counter(trial.state for trial in study.trials).most_common(),
        "verdict": verdict,
        "words": explain(study),
        "points": _points(study, verdict) if verdict else [],
        "thin": too_few(study, [focus.result] if focus else []),
        "latency": axis_name(study, in_words=True),
        "each_trial": study.work and each_trial(study.work),
        "live": sum(trial.live for trial in study.measured),
        "front": tables.trials(study, front(study), names, focus),
        "rounds": tables.rounds(study, figures.rounds_of(study, verdict) if verdict else []),
        "aborted": tables.aborted(study),
        "trials": tables.trials(study, study.trials, names, focus),
        "focus": focus and _around(study, verdict, focus, role),
        "memory": launches and figures.memory(study, launches),
        "tightest": min(((figures.lowest(each), each.floor, each.number) for each in launches), default=None),
    }


def _points(study: Study, verdict: Verdict) -> list[tuple[str, str, str]]:
    """The figures at the top: a label, the verdict's value, and the baseline's if that is another."""
    baseline = verdict.baseline

    def described(side: Measurement, speed: float, latency: float) -> list[str]:
        return [f"{speed:,.1f} tokens/s", format_duration(latency), str(study.load_of(side.load))]

    ours, theirs = described(verdict.winner, *point(study, verdict.figures)), [""] * 3
    if baseline and verdict.against and baseline is not verdict.winner:
        theirs = described(baseline, *point(study, verdict.against))
    measured = zip(("Throughput", axis_name(study, in_words=True), "Load"), ours, theirs, strict=True)
    fleet = fleet_rows(study, verdict)
    return fleet if verdict.at_edge and fleet else [*measured, *fleet]


def _around(study: Study, verdict: Verdict | None, focus: Measurement, role: str) -> Context:
    """The sections that need a measured trial."""
    by_goal = Effects(study, "latency" if study.spec.objective.goal == "latency" else "throughput")
    effects = Effects(study, verdict.metric) if verdict else by_goal
    found, (noise, noise_measured) = effects.around(focus), effects.noise()
    return {
        "number": focus.number,
        "live": focus.live,
        "settings": settings_of(study, focus),
        "load": study.load_of(focus.load),
        "front": figures.front_plot(study, verdict),
        "against_load": figures.against_load(study, focus, role),
        "metric": effects.metric,
        "effects": tables.effects(effects, found, noise),
        "by_value": [(effect.name, figures.by_value(effects, effect)) for effect in found],
        "noise": noise,
        "noise_measured": noise_measured,
        "bottleneck": bottleneck(study, focus),
    }
