"""The trials as CSV."""

import csv
import io

from autotune.core.study import Study
from autotune.report.summary import trial_summary
from autotune.report.variables import portable
from autotune.verdict.front import front
from autotune.verdict.judge import judge

_FIRST = ("trial", "state", "reason", "baseline", "feasible", "front", "verdict", "mode", "marks")
HEADER_START = ",".join(_FIRST[:4])
_METRICS = ("output_tokens_per_s", "completed", "failed", "prompt_tokens", "output_tokens", "duration_s")
_SPREADS = [(measure, each) for measure in ("ttft", "tpot", "e2e") for each in ("p50", "p95", "p99", "mean")]
_ENGINE = ("peak_kv_use", "peak_running", "peak_waiting", "preemptions", "cache_hit_rate")


def trials_csv(study: Study) -> str:
    """A row a trial. Only a complete trial has figures: part of a pass cannot be compared with a whole one."""
    flags = list(dict.fromkeys(name for trial in study.trials for name in trial.settings))
    best, verdict = {trial.number for trial in front(study)}, judge(study)
    text, has_windows = io.StringIO(), bool(study.work and study.work.window_s)
    writer = csv.writer(text)
    writer.writerow(
        [
            *_FIRST,
            *(f"settings.{flag}" for flag in flags),
            study.spec.load_kind,
            *_METRICS,
            *map(".".join, _SPREADS),
            "goodput",
            *_ENGINE,
            "lowest_memory",
            "gpus",
            "output_tokens_per_s_per_gpu",
            "drift",
            "command",
            *["projected"] * has_windows,
        ]
    )
    for trial in study.trials:
        facts, complete = trial_summary(study, trial), trial.state == "complete"
        metrics, engine = facts["metrics"] if complete else {}, facts["engine"] or {}
        cells = [
            *(facts[key] for key in ("number", "state", "reason", "baseline", "feasible")),
            trial.number in best,
            verdict is not None and verdict.winner.number == trial.number,
            facts["mode"],
            "; ".join(facts["marks"]),
            *map(trial.settings.get, flags),
            trial.load,
            *map(metrics.get, _METRICS),
            *(metrics.get(measure, {}).get(each) for measure, each in _SPREADS),
            facts["goodput"] if complete else None,
            *map(engine.get, _ENGINE),
            facts["lowest_memory"],
            facts["gpus"],
            facts["output_tokens_per_s_per_gpu"] if complete else None,
            facts["drift"] and facts["drift"]["net"],
            portable(study, trial).command.shell(),
            *["; ".join(facts["projected"])] * has_windows,
        ]
        writer.writerow(map(as_text, cells))
    return text.getvalue()


def as_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    # A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.
    if isinstance(value, str) and (value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))):
        return f"'{value}"
    return value
