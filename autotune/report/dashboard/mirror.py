"""Keeps Optuna's tables a true copy of the study, for its dashboard and for any tool that reads Optuna."""

import contextlib
import json
import re
import uuid
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import optuna
import optuna_dashboard
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.command import UNSET, Settings, Value, same
from autotune.planner.search.optuna_trials import DIRECTIONS, frozen, quiet
from autotune.report.text.lines import axis_name, result_line
from autotune.report.text.verdict import explain
from autotune.store.store import Store

_JUDGED_BY = "judged by"
_OWN_NOTES = "\n\n---\n\n*autotune rewrites the text above this line, and keeps what you add below it.*\n"


def log_artifact_id(log: Path) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, log.name))


class Mirror:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._storage = store.database.optuna_storage()

    def update(self, study: Study) -> None:
        """Adds the trials that the copy lacks. Optuna's trials cannot change, so new limits rebuild it."""
        objective = study.spec.objective
        terms = [axis_name(study), *objective.slos, f"a memory floor of {study.spec.floor:,} bytes"]
        terms += (
            [f"a drift of {objective.max_drift:g}"]
            if study.spec.allow_lossy or (study.work and study.work.reference)
            else []
        )
        terms += ["the throughput of a long job"] if study.spec.estimator != "format 1" else []
        # A copy that an earlier release made may show these values.
        hidden = {name for each in study.trials for name in each.command.secrets} | {*study.spec.baseline.secrets}
        terms += [f"without the values of {' '.join(sorted(hidden))}"] if hidden else []
        judged_by = ", ".join(map(str, [*terms, *["launched trials only"] * study.spec.live_set_aside]))
        with quiet(), self._store.database.explained():
            copy, notes = self._open(), {}
            study_note = optuna_dashboard.get_note(copy)
            copied = self._copied(copy, len(study.trials) + 1)
            if copy.user_attrs.get(_JUDGED_BY) != judged_by or copied > len(study.trials):
                notes = {number: optuna_dashboard.get_note(self._trial(copy, number)) for number in range(copied)}
                optuna.delete_study(study_name=copy.study_name, storage=self._storage)
                self._storage = self._store.database.optuna_storage()
                copy, copied = self._open(), 0
                copy.set_metric_names(["throughput (output tokens/s)", f"latency ({axis_name(study)}, s)"])
                copy.set_user_attr(_JUDGED_BY, judged_by)
            for trial in study.trials[copied:]:
                self._add(copy, study, trial, notes.get(trial.number, ""))
            note = _rewritten(study_note, _study_note(study))
            if note != optuna_dashboard.get_note(copy):
                optuna_dashboard.save_note(copy, note)

    def _open(self) -> optuna.Study:
        return optuna.create_study(
            storage=self._storage,
            study_name=self._store.name,
            directions=DIRECTIONS,
            sampler=optuna.samplers.RandomSampler(),
            load_if_exists=True,
        )

    def _copied(self, copy: optuna.Study, most: int) -> int:
        """How many trials the copy has, up to `most`, without reading them."""
        for number in reversed(range(most)):
            with contextlib.suppress(KeyError):
                self._storage.get_trial_id_from_study_id_trial_number(copy._study_id, number)
                return number + 1
        return 0

    def _trial(self, copy: optuna.Study, number: int) -> optuna.Trial:
        return optuna.Trial(copy, self._storage.get_trial_id_from_study_id_trial_number(copy._study_id, number))

    def _add(self, copy: optuna.Study, study: Study, trial: Measurement, note: str) -> None:
        work, spec = study.work, study.spec
        levers = {name: (spec.baseline.setting(name), *values) for name, values in work.levers.items()} if work else {}
        space = work.space | levers if work else spec.space
        # Optuna ranks only the parameters that every trial has, so the baseline gets what the engine resolved.
        resolved = next((each.limits for each in study.launches if each.number == trial.launch), None)
        settings: Settings = {
            name: value
            for name, value in (resolved or {}).items()
            if value and name in space and all(isinstance(each, int) for each in space[name])
        }
        unset = {name: UNSET for name, values in space.items() if UNSET in values}
        settings = unset | {name: trial.command.setting(name) for name in levers} | settings | trial.settings
        params = {
            name: _param(settings[name], space[name], spec.baseline.get(name)) for name in space if name in settings
        }
        loads: Sequence[Value] = work.loads if work else spec.loads
        # Optuna refuses a parameter that changes its kind, and only concurrencies are sure to be whole.
        params[spec.load_kind] = _param(trial.load, loads, None if spec.load_kind == "concurrency" else 1.0)
        attrs: dict[str, Any] = {"state": trial.state, "baseline": trial.baseline}
        attrs["feasible"] = study.is_feasible(trial)
        attrs |= {"reason": trial.failure.reason} if trial.failure else {}
        artifacts = {}
        if trial.launch is not None:
            key = log_artifact_id(self._store.log_path(trial.launch))
            meta = {
                "artifact_id": key,
                "filename": "engine-log.txt",
                "mimetype": "text/plain",
                "encoding": None,
            }
            artifacts[f"artifacts:{key}"] = json.dumps(meta)
        added = frozen(study, trial, params, attrs, artifacts)
        if span := _span(study, trial):
            added.datetime_start, added.datetime_complete = span
        copy.add_trial(added)
        with contextlib.suppress(optuna.exceptions.UpdateFinishedTrialError):
            optuna_dashboard.save_note(self._trial(copy, trial.number), _rewritten(note, _trial_note(study, trial)))


def _param(value: Value, values: Sequence[Value], baseline: Value | None) -> tuple[Any, BaseDistribution]:
    every = [*values, *(each for each in (baseline, value) if each is not None)]
    numbers = [each for each in every if isinstance(each, int | float) and not isinstance(each, bool)]
    if len(numbers) < len(every):
        choices = [
            *values,
            *([] if baseline is None or any(same(baseline, each) for each in values) else [baseline]),
        ]
        return next((each for each in choices if same(each, value)), value), CategoricalDistribution(choices or [value])
    low, high = min(numbers), max(numbers)
    if isinstance(low, int) and isinstance(high, int) and all(isinstance(each, int) for each in numbers):
        return value, IntDistribution(low, high, log=low > 0)
    return float(value), FloatDistribution(low, high)


def _span(study: Study, trial: Measurement) -> tuple[datetime, datetime] | None:
    """Roughly when it ran. Only launches have a time, so their passes are laid end to end."""
    if trial.launch is None or trial.launch >= len(study.launches):
        return None
    launch = study.launches[trial.launch]
    passes = [each.observed for each in study.trials[: trial.number + 1] if each.launch == trial.launch]
    *before, own = (each.metrics.duration_s if each else 0 for each in passes)
    start = datetime.fromtimestamp(launch.started + (launch.start_s or 0) + sum(before))
    return start, start + timedelta(seconds=own)


def _rewritten(note: str, text: str) -> str:
    """Our text, then the user's. A note that has lost the dividing line is all theirs."""
    return text + _OWN_NOTES + note.split(_OWN_NOTES.rstrip(), 1)[-1].removeprefix("\n")


def _trial_note(study: Study, trial: Measurement) -> str:
    over = [] if trial.failure else trial.result.misses(study.spec.objective)
    misses = [f"**Infeasible:** {miss}." for miss in over]
    return "\n\n".join([_plain(result_line(study, trial)), *misses, _code(study.exported(trial).shell(wrap=True))])


def _study_note(study: Study) -> str:
    words = explain(study)
    parts = [f"## {_plain(words.headline)}", *map(_plain, words.details)]
    if words.command:
        parts += [_code(words.command.shell(wrap=True)), *map(_plain, words.client)]
    return "\n\n".join([*parts, *(f"**Note:** {_plain(caveat)}" for caveat in words.caveats)])


def _plain(text: str) -> str:
    """Markdown that shows the text as it is."""
    return re.sub(r"([\\`*_\[\]<>$|~&#!])", r"\\\1", text)


def _code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}sh\n{text}\n{fence}"
