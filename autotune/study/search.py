"""Decides the next trial, from the trials so far."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from autotune.engine.command import ServeCommand, Settings
from autotune.engine.live import LIVE_FLAGS, SEQS, TOKENS
from autotune.engine.rules import why_invalid
from autotune.guard.budget import Accountant
from autotune.runner.outcome import PENDING, Outcome
from autotune.store.records import Trial
from autotune.study.hopeless import why_skip
from autotune.study.lessons import ruled_out
from autotune.study.propose import propose, untried
from autotune.study.record import Record
from autotune.study.space import Space, default_space, size
from autotune.study.volume import has_converged

if TYPE_CHECKING:
    from autotune.study.guide import Guide

# Until an engine has started, neither the loads nor the KV capacity is known.
_FIRST_LOADS = {"concurrency": (1, 4, 16), "speed": (1,), "rate": (1,)}
# A space of up to this many settings is covered whole.
_SMALL = 12
# One launch serves this many of Optuna's settings before flags that need a launch may change.
_SETTINGS_A_LAUNCH = 4
# The engine never faces more than this many times the sequences that it has been seen to survive.
_STEP = 4


class Search:
    def __init__(self, record: Record, accountant: Accountant, prompt_tokens: float) -> None:
        self._record, self._accountant, self._prompt_tokens = record, accountant, prompt_tokens
        self.guide: Guide | None = None

    @property
    def loads(self) -> Sequence[float]:
        record = self._record
        return record.setup.loads if record.setup else record.spec.loads or _FIRST_LOADS[record.spec.load_kind]

    @property
    def space(self) -> Space:
        record = self._record
        if record.setup:
            return record.setup.space
        return record.spec.space or default_space((4, 64), self._prompt_tokens, None)

    def converged(self) -> bool:
        return size(self.space) > _SMALL and has_converged(self._record.field, len(self.loads))

    def next(self, live: bool, served: Callable[[ServeCommand], bool]) -> Trial | None:
        """The baseline at every load, and then what promises most. `served` tells what needs no launch."""
        record = self._record
        if loads := self.open_loads({}):
            return self._trial({}, loads[0])
        guide = self._trusted_guide()
        # Where a change of settings is free, each trial is chosen alone. Otherwise a launch serves every load.
        if not (guide and live):
            for settings in self._begun():
                if loads := self.open_loads(settings):
                    return self._trial(settings, loads[0])
        if not (fresh := untried(self.space, lambda each: bool(self.open_loads(each)), record.spec.seed)):
            return None
        if guide and (points := self._open_points(fresh)):
            shortlist = guide.shortlist(record.field, points)
            shortlist = [trial for trial in shortlist if served(trial.command)] or shortlist
            settings = self._ask([trial.settings for trial in shortlist])
            chosen = next(trial for trial in shortlist if trial.settings == settings)
            return self._in_steps(chosen) if live else self._trial(settings, self.open_loads(settings)[0])
        if not record.field.measured() and not self._begun():
            # While nothing has run, the least demanding settings have the best chance.
            settings = fresh[0]
        else:
            settings = self._ask(self._grouped(fresh, served))
        return self._trial(settings, self.open_loads(settings)[0])

    def headroom_trial(self) -> Trial | None:
        """For timed traffic, the best settings at a higher speed, to learn how much they sustain."""
        field = self._record.field
        best = field.choose(field.feasible()) if field.fixed_load else None
        loads = self.open_loads(best.settings) if best else []
        return self._trial(best.settings, loads[0]) if best and loads else None

    def host_for(self, trial: Trial) -> Trial:
        """The most demanding settings that may be launched, and that can then be lowered to the trial's."""
        if trial.baseline:
            return trial
        higher = {name: self.space[name] for name in (SEQS, TOKENS) if name in self.space}
        hosts = [self._trial(trial.settings | each, trial.load) for each in untried(higher, lambda _: True, 0)]
        mishaps = [each for each in self._record.binding_trials if each.outcome.state in ("unsafe", "failed")]
        if any(each.outcome.state == "unsafe" or (each.outcome.at_start and not each.baseline) for each in mishaps):
            # The edge is near, so it is not probed further just to save a launch.
            proven = {each.command.key for each in self._record.launches if each.start_s}
            hosts = [host for host in hosts if host.command.key in proven]
        for host in reversed(hosts):
            covers = all((host.command.number(name) or 0) >= (trial.command.number(name) or 0) for name in higher)
            if covers and not self._why_not(host):
                return host
        return trial

    def open_loads(self, settings: Settings) -> list[float]:
        made = self._record.made(self._record.spec.baseline.with_settings(settings))
        if any(trial.outcome.at_start for trial in made):
            return []
        return [load for load in self.loads if all(trial.load != load for trial in made)]

    def objection(self, trial: Trial) -> Outcome | None:
        """The outcome of a trial that is not worth any engine time."""
        if reason := self._why_not(trial):
            # What is ruled out at the lowest load is ruled out at all of them, and needs saying only once.
            return Outcome("invalid", reason, at_start=trial.load == self.loads[0])
        reason = why_skip(self._record.field, trial)
        return Outcome("stopped", reason) if reason else None

    def _why_not(self, trial: Trial) -> str | None:
        command, accountant = trial.command, self._accountant
        reason = None
        if not trial.baseline:
            reason = why_invalid(command, accountant.shape, len(accountant.machine.gpus))
            reason = reason or accountant.why_not(command, self._record.spec.baseline)
        return reason or ruled_out(command, trial.load, self._record.binding_trials)

    def _trusted_guide(self) -> "Guide | None":
        """The model knows the batch limits only, and a small space needs no ranking."""
        record, space = self._record, self.space
        if size(space) <= _SMALL or not space.keys() <= set(LIVE_FLAGS) or not record.field.measured():
            return None
        if self.guide is None:
            from autotune.study.guide import Guide
            from autotune.study.twin import Twin

            self.guide = Guide(Twin.of(record), record.spec.load_kind)
        self.guide.learn(record.field)
        return self.guide if self.guide.trusted else None

    def _begun(self) -> list[Settings]:
        return [trial.settings for trial in reversed(self._record.trials) if not trial.baseline]

    def _open_points(self, fresh: Sequence[Settings]) -> list[Trial]:
        points = (self._trial(settings, load) for settings in fresh for load in self.open_loads(settings))
        return [trial for trial in points if not self._why_not(trial)]

    def _grouped(self, fresh: Sequence[Settings], served: Callable[[ServeCommand], bool]) -> Sequence[Settings]:
        """Those that need no launch, unless the running engine has had its turn."""
        record = self._record
        turn = {trial.command.key for trial in record.trials if trial.launch == len(record.launches) - 1}
        if size(self.space) > _SMALL and not self.space.keys() <= set(LIVE_FLAGS) and len(turn) >= _SETTINGS_A_LAUNCH:
            return fresh
        return [each for each in fresh if served(record.spec.baseline.with_settings(each))] or fresh

    def _ask(self, candidates: Sequence[Settings]) -> Settings:
        return propose(self._record.field, self.space, self.loads, candidates, self._record.spec.seed)

    def _in_steps(self, trial: Trial) -> Trial:
        """The trial, or its settings at a lower load if it would be a leap."""

        def sequences(each: Trial) -> float:
            return min(each.load, each.command.number(SEQS) or each.load)

        proven = _STEP * max(map(sequences, self._record.field.measured()))
        lower = [replace(trial, load=load) for load in self.open_loads(trial.settings) if load < trial.load]
        if self._record.spec.load_kind != "concurrency" or sequences(trial) <= proven or not lower:
            return trial
        return next((each for each in reversed(lower) if sequences(each) <= proven), lower[0])

    def _trial(self, settings: Settings, load: float) -> Trial:
        baseline = self._record.spec.baseline
        command = baseline.with_settings(settings)
        tuned = {name: value for name in self.space if (value := command.get(name)) is not None}
        return Trial(len(self._record.trials), tuned, command, load, PENDING, baseline=command.key == baseline.key)
