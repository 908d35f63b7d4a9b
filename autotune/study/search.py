"""Decides the next trial, from the trials so far."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.engine.command import Settings
from autotune.engine.rules import why_invalid
from autotune.guard.budget import Accountant
from autotune.runner.outcome import Outcome
from autotune.store.records import Trial
from autotune.study.lessons import ruled_out
from autotune.study.propose import propose, untried
from autotune.study.record import Record
from autotune.study.space import Space, default_space

# Until an engine has started, neither the loads nor the KV capacity is known.
_FIRST_LOADS = {"concurrency": (1, 4, 16), "speed": (1,), "rate": (1,)}
_PENDING = Outcome("interrupted", "Not measured yet.")


@dataclass(frozen=True)
class Search:
    record: Record
    accountant: Accountant
    prompt_tokens: float

    @property
    def loads(self) -> Sequence[float]:
        record = self.record
        return record.setup.loads if record.setup else record.spec.loads or _FIRST_LOADS[record.spec.load_kind]

    @property
    def space(self) -> Space:
        record = self.record
        return (
            record.setup.space
            if record.setup
            else record.spec.space or default_space((4, 64), self.prompt_tokens, None)
        )

    def next(self) -> Trial | None:
        """The baseline at every load; then each of Optuna's settings at every load, from the lowest up."""
        record = self.record
        begun = [trial.settings for trial in record.trials if not trial.baseline]
        for settings in ({}, *reversed(begun)):
            if loads := self.open_loads(settings):
                return self._trial(settings, loads[0])
        seen = {trial.command.key for trial in record.trials} | {record.spec.baseline.key}
        seed = record.spec.seed
        candidates = untried(self.space, lambda each: record.spec.baseline.with_settings(each).key not in seen, seed)
        if not candidates:
            return None
        # While nothing has run, the least demanding settings have the best chance.
        lost = not begun and not record.field.measured()
        settings = candidates[0] if lost else propose(record.field, self.space, self.loads, candidates, seed)
        return self._trial(settings, self.loads[0])

    def open_loads(self, settings: Settings) -> list[float]:
        key = self.record.spec.baseline.with_settings(settings).key
        made = [trial for trial in self.record.binding_trials if trial.command.key == key]
        if any(trial.outcome.at_start for trial in made):
            return []
        return [load for load in self.loads if all(trial.load != load for trial in made)]

    def objection(self, trial: Trial) -> Outcome | None:
        """The outcome of a trial that is not worth a launch."""
        command, accountant = trial.command, self.accountant
        reason = None
        if not trial.baseline:
            reason = why_invalid(command, accountant.shape, len(accountant.machine.gpus))
            reason = reason or accountant.why_not(command, self.record.spec.baseline)
        reason = reason or ruled_out(command, trial.load, self.record.binding_trials)
        # What is ruled out at the lowest load is ruled out at all of them, and needs saying only once.
        return Outcome("invalid", reason, at_start=trial.load == self.loads[0]) if reason else None

    def _trial(self, settings: Settings, load: float) -> Trial:
        baseline = self.record.spec.baseline
        command = baseline.with_settings(settings)
        tuned = {name: value for name in self.space if (value := command.get(name)) is not None}
        return Trial(len(self.record.trials), tuned, command, load, _PENDING, baseline=command.key == baseline.key)
