"""A study as JSON. Keys are added over time, and never removed."""

from dataclasses import asdict
from typing import Any

from autotune.core.gain import Gain
from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.rules import gpus_used
from autotune.replay.drift import Drift
from autotune.report.bottleneck import bottleneck, focus_of
from autotune.report.engine_time import engine_time
from autotune.report.text.changes import best_of_each_kind, parameters_left
from autotune.report.text.client import client_timeout_s, job_seconds
from autotune.report.text.ending import ending
from autotune.report.text.lines import point
from autotune.report.text.marks import marks
from autotune.report.text.unsafe import lowest_first
from autotune.report.text.verdict import explain
from autotune.report.variables import portable
from autotune.report.worth import worths
from autotune.store.store import Store
from autotune.verdict.fleet import fleets
from autotune.verdict.front import eligible, front, nearest_miss
from autotune.verdict.goals import Knee
from autotune.verdict.judge import Verdict, judge
from autotune.verdict.load_search import LoadSearch
from autotune.verdict.news import fallen_checks, is_confirmed, latest_drift
from autotune.verdict.standing import untried

Json = dict[str, Any]


def summary(study: Study, store: Store) -> Json:
    spec, verdict = study.spec, judge(study)
    running = store.runner() is not None
    miss = None if eligible(study, study.feasible) else nearest_miss(study)
    unsafe = (trial for trial in study.counted if trial.state == "unsafe")
    return {
        "name": study.name,
        "running": running,
        "ending": asdict(ending(study, running)),
        "activity": study.activity if running else None,
        "model": spec.baseline.model,
        "engine_version": spec.engine_version,
        "hardware": spec.hardware,
        "workload": {
            "path": spec.workload.path,
            "hash": spec.workload.digest,
            "requests": spec.workload.requests,
            "sessions": spec.workload.sessions,
        },
        "job": spec.job and {"out": spec.job.out, "url": spec.job.url, **asdict(spec.job.tally)},
        "load_kind": spec.load_kind,
        "goal": spec.objective.goal,
        "latency": str(spec.objective.latency),
        "limits": [str(limit) for limit in spec.objective.slos],
        "target_rate": spec.objective.target_rate,
        "price": spec.objective.price,
        "left_out": list(study.work.left_out if study.work else ()),
        "memory_floor": spec.floor,
        "launches": len(study.launches),
        "engine_seconds": study.engine_s,
        "engine_seconds_by_use": engine_time(study),
        "untried": untried(study),
        "unsafe": [each.number for each in lowest_first(study, unsafe)],
        "bottleneck": bottleneck_summary(study),
        "trials": [trial_summary(study, trial) | {"log": _log(store, trial)} for trial in study.trials],
        "front": [trial.number for trial in front(study)],
        "choices": {name: trial.number for name, trial in choices(study).items()},
        "nearest_miss": miss and miss.number,
        "answer": verdict.answer if verdict else None,
        "verdict": verdict and verdict_summary(study, verdict),
    }


def bottleneck_summary(study: Study) -> Json | None:
    if not (focus := focus_of(study)):
        return None
    found = bottleneck(study, focus)
    return asdict(found) | {"evidence": dict(found.evidence)}


def choices(study: Study) -> dict[str, Measurement]:
    """The three points of the front that users ask for, whatever their goal was."""
    if not (points := front(study)):
        return {}
    return {"fastest": points[-1], "most responsive": points[0], "knee": Knee(study).best(points)}


def trial_summary(study: Study, trial: Measurement) -> Json:
    result, failure, gpus = trial.observed, trial.failure, gpus_used(trial.command)
    return {
        "number": trial.number,
        "state": trial.state,
        "cause": failure and failure.cause,
        "reason": failure and failure.reason,
        "settings": dict(trial.settings),
        "load": trial.load,
        "baseline": trial.baseline,
        "mode": None if trial.launch is None else "live" if trial.live else "launched",
        "feasible": study.is_feasible(trial),
        "marks": marks(trial),
        "metrics": result and asdict(result.metrics) | {"output_tokens_per_s": result.throughput},
        "window": result and result.window and asdict(result.window),
        "projected": list(result.window.projected) if result and result.window else [],
        "gpus": gpus,
        "output_tokens_per_s_per_gpu": result and result.throughput / gpus,
        "drift": drift_summary(result.drift if result else None),
        "place": None if trial.launch is None else study.launches[trial.launch].worker or None,
        "goodput": result and result.goodput(study.spec.objective),
        "engine": result and result.engine and asdict(result.engine),
        "gpu": result and result.gpu and asdict(result.gpu),
        "lowest_memory": trial.outcome.lowest_memory,
    }


def _log(store: Store, trial: Measurement) -> str | None:
    return None if trial.launch is None else str(store.log_path(trial.launch))


def drift_summary(drift: Drift | None) -> Json | None:
    return {**asdict(drift), "net": drift.net} if drift else None


def _max_load(max_load: LoadSearch | None) -> Json | None:
    if not max_load:
        return None
    return {
        "sustained": max_load.held and max_load.held.load,
        "missed": max_load.missed,
        "lower_bound": max_load.is_lower_bound,
        "estimate": max_load.is_estimate,
    }


def verdict_summary(study: Study, verdict: Verdict) -> Json:
    winner, decision, words = verdict.winner, verdict.decision, explain(study)
    command = portable(study, winner).command
    (speed, latency), (lossless, lossy) = point(study, verdict.figures), best_of_each_kind(study)

    def interval(gain: Gain | None) -> Json | None:
        """Only the confirmation's: what the search saw is no estimate of a gain."""
        return asdict(gain) if gain and gain.low is not None else None

    return {
        "command": command.argv,
        "env": command.outer_env,
        "load": verdict.load,
        "secrets": command.needed,
        "answer": verdict.answer,
        "keep_baseline": winner.baseline,
        "confirmed": is_confirmed(study),
        "fallen_checks": [check.name for check in fallen_checks(study)],
        "trial": winner.number,
        "settings": dict(winner.settings),
        "output_tokens_per_s": speed,
        "output_tokens_per_s_per_gpu": speed / gpus_used(command),
        "drift": drift_summary(latest_drift(study, verdict)),
        "latency_s": latency,
        "latency_projected": any(each.projects(study.spec.objective.latency) for each in verdict.figures),
        "metric": verdict.metric,
        "gain_claimed": verdict.claimed,
        "gain": interval(decision.gain),
        "gain_from_flags": interval(decision.from_flags),
        "gain_from_load": interval(decision.from_load),
        "throughput_change": interval(decision.throughput),
        "worth": {
            name: each.gain.ratio for name, each in worths(study, verdict).items() if each.gain and not each.instead
        },
        "best_lossless": lossless and lossless.number,
        "best_lossy": lossy and lossy.number,
        "not_tried": parameters_left(study, winner),
        "live_gap": decision.live_gap,
        "timeout_s": client_timeout_s(study, verdict.at_load),
        "job_s": job_seconds(study, verdict.figures),
        "sustainable_speed": verdict.headroom,
        "sustainable_speed_tested": verdict.headroom_tested,
        "sustainable_speed_estimate": verdict.headroom and verdict.headroom_is_estimate,
        "edge": _max_load(verdict.max_load),
        "baseline_edge": _max_load(verdict.baseline_max_load),
        "fleet": {
            when: each and asdict(each) for when, each in zip(("before", "after"), fleets(study, verdict), strict=True)
        },
        "sessions": (sessions := verdict.at_load[0].metrics.sessions) and asdict(sessions),
        "cache_hit_rate": (engine := verdict.at_load[0].engine) and engine.cache_hit_rate,
        "summary": words.headline,
        "details": words.details,
        "caveats": words.caveats,
        "confirm_command": words.confirm,
    }
