"""Keeps Optuna's tables a true copy of the study, for its dashboard and for any tool that reads Optuna."""

import contextlib
import itertools
import json
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import optuna
import optuna_dashboard
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.core.measurement import Measurement
from autotune.core.study import Study
from autotune.engine.command import UNSET, Settings, Value, same
from autotune.quiet import quiet
from autotune.report.dashboard.attributes import JUDGED_BY, discredited, judged_by, study_attributes, trial_attributes
from autotune.report.dashboard.optuna_trials import DIRECTIONS, frozen
from autotune.report.text.lines import axis_name
from autotune.store import optuna_rows
from autotune.store.store import Store

# An earlier release wrote its own text into the notes, above this line.
_DIVIDER = "\n\n---\n\n*autotune rewrites the text above this line, and keeps what you add below it.*"
# Optuna takes 512 characters.
_LONGEST_NAME = 480


def log_artifact_id(log: Path) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, log.name))


class Mirror:
    """It never deletes a study of Optuna's, since the user's notes and uploads hang on that."""

    def __init__(self, store: Store) -> None:
        self._store, self._storage = store, store.database.optuna_storage()
        # Optuna lets nobody change a finished trial, but limits change what ours mean.
        self._storage.check_trial_is_updatable = lambda trial_id, trial_state: None  # type: ignore[method-assign]

    def update(self, study: Study, running: bool = False) -> None:
        """Adds the trials that the copy lacks, and restates the others where they lie if they are judged anew."""
        with quiet(), self._store.database.explained():
            self.make_room(study)
            copy, terms, discredits = self._open(), judged_by(study), discredited(study)

            def copies(trials: Sequence[Measurement]) -> list[FrozenTrial]:
                return [self._frozen(study, trial, discredits.get(trial.number)) for trial in trials]

            copied = self._copied(copy._study_id, len(study.trials))
            if copy.user_attrs.get(JUDGED_BY) != terms:
                copy.set_metric_names(["throughput (output tokens/s)", f"latency ({axis_name(study)}, s)"])
                self._restate_all(copy, copies(study.trials[:copied]))
            copy.add_trials(copies(study.trials[copied:]))
            # The terms come last, since an open tab loads the trials again when they change.
            _set_attributes(copy, study_attributes(study, running) | {JUDGED_BY: terms})

    def describe(self, study: Study, running: bool) -> None:
        """Restates only what the copy says of the whole study. That is safe without the study's lock."""
        with quiet(), self._store.database.explained():
            _set_attributes(self._open(), study_attributes(study, running))

    def make_room(self, study: Study) -> None:
        """Gives another name to whatever has the study's and cannot be its copy."""
        with self._store.database.explained():
            others = {each.study_name: each for each in self._storage.get_all_studies()}
            if not (other := others.get(study.name)):
                return
            is_longer = self._copied(other._study_id, len(study.trials) + 1) > len(study.trials)
            if is_longer or tuple(each.name.lower() for each in other.directions) != DIRECTIONS:
                names = (f"{study.name[:_LONGEST_NAME]} (earlier, {number})" for number in itertools.count(1))
                free = next(name for name in names if name not in others)
                optuna_rows.rename_study(self._store.database, other._study_id, free)

    def _restate_all(self, copy: optuna.Study, trials: Sequence[FrozenTrial]) -> None:
        pairs = list(zip(self._storage.get_all_trials(copy._study_id), trials, strict=True))
        # As where a tuned value is now hidden as a secret. All trials must offer the same choices, so all start anew.
        if any(_choices(old) != _choices(new) for old, new in pairs):
            optuna_rows.drop_params(self._store.database, copy._study_id)
            for old, new in pairs:
                for name, kind in new.distributions.items():
                    self._storage.set_trial_param(old._trial_id, name, kind.to_internal_repr(new.params[name]), kind)
        _drop_our_text(copy)
        for old, new in pairs:
            self._restate(old, new)
            _drop_our_text(optuna.Trial(copy, old._trial_id))

    def _restate(self, old: FrozenTrial, new: FrozenTrial) -> None:
        if new.values != old.values:
            # Asked to start a finished trial, Optuna takes the values and leaves its state and times as they are.
            self._storage.set_trial_state_values(old._trial_id, TrialState.RUNNING, new.values)
        if new.datetime_start and new.datetime_complete and new.duration != old.duration:
            optuna_rows.set_times(self._store.database, old._trial_id, new.datetime_start, new.datetime_complete)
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

    def _copied(self, study_id: int, most: int) -> int:
        """How many trials the copy has, up to `most`, without reading them."""
        for number in reversed(range(most)):
            with contextlib.suppress(KeyError):
                self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
                return number + 1
        return 0

    def _frozen(self, study: Study, trial: Measurement, discredit: str | None) -> FrozenTrial:
        work, spec = study.work, study.spec
        parameters = (
            {name: (spec.baseline.setting(name), *values) for name, values in work.parameters.items()} if work else {}
        )
        space = work.space | parameters if work else spec.space
        # Optuna ranks only the parameters that every trial has, so the baseline gets what the engine resolved.
        resolved = next((each.limits for each in study.launches if each.number == trial.launch), None)
        settings: Settings = {
            name: value
            for name, value in (resolved or {}).items()
            if value and name in space and all(isinstance(each, int) for each in space[name])
        }
        unset = {name: UNSET for name, values in space.items() if UNSET in values}
        settings = unset | {name: trial.command.setting(name) for name in parameters} | settings | trial.settings
        params = {
            name: _param(settings[name], space[name], spec.baseline.get(name)) for name in space if name in settings
        }
        loads: Sequence[Value] = work.loads if work else spec.loads
        # Optuna refuses a parameter that changes its kind, and only concurrencies are sure to be whole.
        params[spec.load_kind] = _param(trial.load, loads, None if not spec.traffic.has_arrivals else 1.0)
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
        copy = frozen(study, trial, params, trial_attributes(study, trial, discredit), artifacts)
        # As where it fell behind the arrivals, or another measurement speaks against it.
        if (discredit or not study.is_feasible(trial)) and max(copy.constraints.values()) <= 0:
            copy.system_attrs["constraints"].append(1.0)
            copy.system_attrs["constraints:safe and complete"] = 1.0
        if span := _span(study, trial):
            copy.datetime_start, copy.datetime_complete = span
        return copy


def _set_attributes(copy: optuna.Study, attributes: Mapping[str, Any]) -> None:
    before = copy.user_attrs
    for key, value in attributes.items():
        if before.get(key) != value:
            copy.set_user_attr(key, value)


def _choices(trial: FrozenTrial) -> dict[str, BaseDistribution | None]:
    return {
        name: each if isinstance(each, CategoricalDistribution) else None for name, each in trial.distributions.items()
    }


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
    earlier = [each for each in study.trials[: trial.number + 1] if each.launch is not None]
    if not earlier or (number := earlier[-1].launch) is None or number >= len(study.launches):
        return None
    launch, own = study.launches[number], [each for each in earlier if each.launch == number]
    *before, last = (each.observed.metrics.duration_s if each.observed else None for each in own)
    never_loaded = len(own) == 1 and own[0].failure and own[0].failure.at_start
    start = launch.started + (0 if never_loaded else launch.start_s or 0) + sum(filter(None, before))
    # What has no figures ended with its launch.
    end = max(start, launch.until) if last is None else start + last
    return datetime.fromtimestamp(end if trial.launch is None else start), datetime.fromtimestamp(end)


def _drop_our_text(noted: optuna.Study | optuna.Trial) -> None:
    _, divider, own = optuna_dashboard.get_note(noted).partition(_DIVIDER)
    if divider:
        optuna_dashboard.save_note(noted, own.removeprefix("\n"))
