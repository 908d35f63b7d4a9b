"""A study as one HTML page that needs no network."""

from collections import Counter, defaultdict
from typing import Any

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.replay.models import describe_mix
from autotune.report.bottleneck import bottleneck, focus_of
from autotune.report.engine_time import engine_time
from autotune.report.html import figures, opening, tables
from autotune.report.html.effects import Effects
from autotune.report.html.template import filled
from autotune.report.html.tried import tried
from autotune.report.summary import choices
from autotune.report.text.caveats import each_trial, too_few
from autotune.report.text.changes import about_worth
from autotune.report.text.ending import coverage, ending
from autotune.report.text.lines import axes_of, axis_name, settings_of
from autotune.report.text.marks import CHOICES, legend, recommended, remarks
from autotune.report.text.unsafe import about_unsafe
from autotune.report.text.verdict import explain, not_tried
from autotune.store.store import Store
from autotune.verdict.front import front
from autotune.verdict.goals import goal_of
from autotune.verdict.judge import Verdict, judge
from autotune.verdict.news import overturning_check

Context = dict[str, Any]


def page(study: Study, store: Store) -> str:
    return filled("report.html", _context(study) | {"ending": ending(study, store.runner() is not None)})


def _context(study: Study) -> Context:
    verdict, focus, words, best = judge(study), focus_of(study), explain(study), front(study)
    has_answer = bool(verdict and verdict.answer != "no answer yet")
    names = defaultdict(list)
    if focus and (has_answer or not verdict):
        names[focus.number].append(recommended(study) if verdict else "closest")
    for name, trial in choices(study).items() if len(best) > 1 else ():
        names[trial.number].append(CHOICES[name])
    ruled_out = about_unsafe(study) + (not_tried(study, verdict) if verdict and has_answer else [])
    shown_elsewhere = ruled_out + (about_worth(study, verdict) if verdict else [])
    used = [word for trial in study.trials for word in (trial.state, *names[trial.number], *remarks(study, trial))]
    launches, workload = [launch for launch in study.launches if launch.memory], study.spec.workload
    return {
        "study": study,
        "spec": study.spec,
        "states": Counter(trial.state for trial in study.trials).most_common(),
        "models": describe_mix(workload.models, workload.requests) if workload.models else "",
        "verdict": verdict,
        "has_answer": has_answer,
        "has_fallen": bool(overturning_check(study)),
        "words": words,
        "details": [line for line in words.details if line not in shown_elsewhere],
        "points": opening.key_figures(study, verdict) if verdict else [],
        "sources": verdict and opening.sources(study, verdict),
        "changed": verdict and opening.changed(study, verdict),
        "coverage": coverage(study),
        "tried": tried(study, verdict),
        "ruled_out": ruled_out,
        "time": engine_time(study),
        "thin": too_few(study, [focus.result] if focus else []),
        "latency": axis_name(study, in_words=True),
        "each_trial": study.work and each_trial(study.work),
        "front": tables.trials(study, best, names, focus),
        "rounds": tables.rounds(study, verdict.confirmation if verdict else None),
        "long_replays": tables.long_replays(study, verdict),
        "aborted": tables.aborted(study),
        "trials": tables.trials(study, study.trials, names, focus),
        "legend": legend(study, ["baseline", study.traffic.unit, *used], axes_of(study)),
        "focus": focus and _around(study, verdict, focus),
        "memory": launches and figures.memory(study, launches),
        "tightest": min(((figures.lowest(each), each.floor, each.number) for each in launches), default=None),
    }


def _around(study: Study, verdict: Verdict | None, focus: Measurement) -> Context:
    """The sections that need a measured trial."""
    by_goal = Effects(study, goal_of(study).metric)
    effects = Effects(study, verdict.metric) if verdict else by_goal
    found, (noise, noise_measured) = effects.around(focus), effects.noise()
    return {
        "number": focus.number,
        "live": focus.live,
        "settings": settings_of(study, focus),
        "load": study.load_of(focus.load),
        "front": figures.front_plots(study, verdict),
        "against_load": figures.against_load(study, focus, "Verdict" if verdict else "Closest trial"),
        "metric": effects.metric,
        "effects": tables.effects(effects, found, noise),
        "by_value": figures.by_values(effects, found),
        "noise": noise,
        "noise_measured": noise_measured,
        "bottleneck": bottleneck(study, focus),
    }
