"""A study as JSON. Keys are added over time, and never removed."""

from dataclasses import asdict, replace
from typing import Any

from autotune.engine.rules import gpus_used
from autotune.runner.outcome import Outcome
from autotune.store.records import Trial
from autotune.study.record import Record
from autotune.study.stats import Gain
from autotune.study.verdict import Verdict
from autotune.study.words import client_timeout_s, explain, job_seconds, marks, point, sustainable_speed

Json = dict[str, Any]


def summary(record: Record) -> Json:
    spec, field, verdict = record.spec, record.field, record.verdict()
    running = record.store.runner() is not None
    miss = None if field.eligible(field.feasible()) else field.nearest_miss()
    return {
        "name": record.store.name,
        "running": running,
        "activity": record.activity if running else None,
        "model": spec.baseline.model,
        "engine_version": spec.engine_version,
        "hardware": spec.hardware,
        "workload": {
            "path": spec.workload.path,
            "hash": spec.workload.digest,
            "requests": spec.workload.requests,
        },
        "load_kind": spec.load_kind,
        "goal": spec.rule.goal,
        "latency": str(spec.rule.latency),
        "limits": [str(limit) for limit in spec.rule.limits],
        "left_out": list(record.setup.left_out if record.setup else ()),
        "memory_floor": spec.floor,
        "launches": len(record.launches),
        "engine_seconds": record.engine_s,
        "trials": [trial_summary(record, trial) for trial in record.trials],
        "front": [trial.number for trial in field.front()],
        "choices": {name: trial.number for name, trial in choices(record).items()},
        "nearest_miss": miss and miss.number,
        "verdict": verdict and verdict_summary(record, verdict),
    }


def choices(record: Record) -> dict[str, Trial]:
    """The three points of the front that users ask for, whatever their goal was."""
    field = record.field
    if not (front := field.front()):
        return {}
    knee = replace(field, fixed_load=None).choose(front, "knee")
    return {"fastest": front[-1], "most responsive": front[0]} | ({"knee": knee} if knee else {})


def trial_summary(record: Record, trial: Trial) -> Json:
    outcome = trial.outcome
    return {
        "number": trial.number,
        "state": outcome.state,
        "reason": outcome.reason,
        "settings": dict(trial.settings),
        "load": trial.load,
        "baseline": trial.baseline,
        "mode": None if trial.launch is None else "live" if trial.live else "launched",
        "feasible": record.field.is_measured(trial) and record.spec.rule.excess(outcome) <= 0,
        "marks": marks(trial),
        "metrics": outcome.metrics and asdict(outcome.metrics),
        "gpus": (gpus := gpus_used(trial.command)),
        "output_tokens_per_s_per_gpu": outcome.metrics and outcome.metrics.output_tokens_per_s / gpus,
        "drift": _drift(outcome),
        "place": None if trial.launch is None else record.launches[trial.launch].seat or None,
        "goodput": record.spec.rule.goodput(outcome),
        "engine": outcome.engine and asdict(outcome.engine),
        "gpu": outcome.gpu and asdict(outcome.gpu),
        "lowest_memory": outcome.lowest_memory,
        "log": None if trial.launch is None else str(record.store.log_path(trial.launch)),
    }


def _drift(outcome: Outcome) -> Json | None:
    return {**asdict(outcome.drift), "net": outcome.drift.net} if outcome.drift else None


def verdict_summary(record: Record, verdict: Verdict) -> Json:
    winner, words = verdict.winner, explain(record)
    command = record.command_of(winner)
    speed, latency = point(record, verdict.figures)

    def interval(gain: Gain | None) -> Json | None:
        """Only the confirmation's: what the search saw is no estimate of a gain."""
        return asdict(gain) if gain and gain.low is not None else None

    return {
        "command": command.argv,
        "env": command.outer_env,
        "load": winner.load,
        "keep_baseline": winner.baseline,
        "confirmed": verdict.confirmed,
        "trial": winner.number,
        "settings": dict(winner.settings),
        "output_tokens_per_s": speed,
        "output_tokens_per_s_per_gpu": speed / gpus_used(command),
        "drift": _drift(winner.outcome),
        "latency_s": latency,
        "metric": verdict.contest.metric,
        "gain_claimed": verdict.claimed,
        "gain": interval(verdict.gain),
        "gain_from_flags": interval(verdict.from_flags),
        "gain_from_load": interval(verdict.from_load),
        "live_gap": verdict.live_gap,
        "timeout_s": client_timeout_s(record, verdict.figures),
        "job_s": job_seconds(record, verdict.figures),
        "sustainable_speed": sustainable_speed(record, winner),
        "summary": words.headline,
        "caveats": words.caveats,
    }
