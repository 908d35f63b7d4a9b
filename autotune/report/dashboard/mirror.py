"""Keeps Optuna's tables a true copy of the study, for its dashboard and for any tool that reads Optuna."""

import contextlib
import json
import uuid
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import optuna
import optuna_dashboard
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.command import UNSET, Settings, Value, same
from autotune.planner.search.optuna_trials import DIRECTIONS, frozen, quiet
from autotune.report.dashboard.attributes import JUDGED_BY, judged_by, study_attributes, trial_attributes
from autotune.report.text.lines import axis_name
from autotune.store.store import Store

# An earlier release wrote its own text into the notes, above this line.
_DIVIDER = "\n\n---\n\n*autotune rewrites the text above this line, and keeps what you add below it.*"


def log_artifact_id(log: Path) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, log.name))


class Mirror:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._storage = self._unlocked_storage()

    def update(self, study: Study, running: bool = False) -> None:
        """Adds the trials that the copy lacks, and under new limits restates the others where they lie.

        So the copy keeps its address, and the user's notes and uploads.
        """
        with quiet(), self._store.database.explained():
            copy, terms = self._open(), judged_by(study)
            copied = self._copied(copy, len(study.trials) + 1)
            is_stale = copy.user_attrs.get(JUDGED_BY) != terms
            if copied > len(study.trials) or (is_stale and self._shows_other_values(copy, study)):
                optuna.delete_study(study_name=copy.study_name, storage=self._storage)
                self._storage = self._unlocked_storage()
                copy, copied, is_stale = self._open(), 0, True
            if is_stale:
                copy.set_metric_names(["throughput (output tokens/s)", f"latency ({axis_name(study)}, s)"])
                _drop_our_text(copy)
                for old in self._storage.get_all_trials(copy._study_id):
                    self._restate(old, self._frozen(study, study.trials[old.number]))
                    _drop_our_text(optuna.Trial(copy, old._trial_id))
            copy.add_trials(self._frozen(study, trial) for trial in study.trials[copied:])
            before = copy.user_attrs
            # The terms come last, since an open tab loads the trials again when they change.
            for key, value in (study_attributes(study, running) | {JUDGED_BY: terms}).items():
                if before.get(key) != value:
                    copy.set_user_attr(key, value)

    def _unlocked_storage(self) -> optuna.storages.RDBStorage:
        """Optuna lets nobody change a finished trial, but limits change what ours mean."""
        storage = self._store.database.optuna_storage()
        storage.check_trial_is_updatable = lambda trial_id, trial_state: None  # type: ignore[method-assign]
        return storage

    def _shows_other_values(self, copy: optuna.Study, study: Study) -> bool:
        """As where a tuned value is now hidden as a secret. Parameters cannot be restated."""
        for old in self._storage.get_all_trials(copy._study_id):
            texts = {name: value for name, value in old.params.items() if isinstance(value, str) and value != UNSET}
            if any(not same(value, study.trials[old.number].command.get(name)) for name, value in texts.items()):
                return True
        return False

    def _restate(self, old: FrozenTrial, new: FrozenTrial) -> None:
        if new.values != old.values:
            # Asked to start a finished trial, Optuna takes the values and leaves its state and times as they are.
            self._storage.set_trial_state_values(old._trial_id, TrialState.RUNNING, new.values)
        for key, value in new.user_attrs.items():
            if old.user_attrs.get(key) != value:
                self._storage.set_trial_user_attr(old._trial_id, key, value)
        # No key can be removed, so a limit that is gone counts as met.
        lifted = {key: 0.0 for key in old.system_attrs if key.startswith("constraints:")}
        for key, value in (lifted | new.system_attrs).items():
            if old.system_attrs.get(key) != value:
                self._storage.set_trial_system_attr(old._trial_id, key, value)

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

    def _frozen(self, study: Study, trial: Measurement) -> FrozenTrial:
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
        copy = frozen(study, trial, params, trial_attributes(study, trial), artifacts)
        if study.seeks_capacity and trial.observed and trial.observed.metrics.kept_up is False:
            copy.system_attrs["constraints"].append(1.0)
        if span := _span(study, trial):
            copy.datetime_start, copy.datetime_complete = span
        return copy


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


def _drop_our_text(noted: optuna.Study | optuna.Trial) -> None:
    _, divider, own = optuna_dashboard.get_note(noted).partition(_DIVIDER)
    if divider:
        optuna_dashboard.save_note(noted, own.removeprefix("\n"))
