"""Decides the next trial, from the trials so far."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from autotune.engine.command import ServeCommand, Settings, same
from autotune.engine.live import LIVE_FLAGS, SEQS, TOKENS
from autotune.engine.rules import why_invalid
from autotune.guard.budget import Accountant
from autotune.runner.outcome import PENDING, Outcome
from autotune.store.records import Trial
from autotune.study.gate import flavour, known_drifts, lossy_changes
from autotune.study.hopeless import why_skip
from autotune.study.lessons import ruled_out
from autotune.study.propose import propose, snapped, untried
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
_SCREENED_VALUES = 5
# The engine never faces more than this many times the sequences that it has been seen to survive.
_STEP = 4


class Search:
    def __init__(self, record: Record, accountant: Accountant, prompt_tokens: float) -> None:
        self._record, self._accountant, self._prompt_tokens = record, accountant, prompt_tokens
        self.guide: Guide | None = None
        self.look()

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

    def look(self, taken: Collection[str] = ()) -> None:
        """Notes what is not open to the next choice. `taken` are the keys of commands that others work on."""
        limit = self._record.spec.rule.max_drift
        self._taken = taken
        self._drifting = {kind for kind, drift in known_drifts(self._record).items() if drift.net > limit}

    def converged(self) -> bool:
        # Where a launch serves several settings, a few launches would use up the usual patience.
        mixed = self._launch_flags and any(trial.live for trial in self._record.trials)
        patience = len(self.loads) * (_SETTINGS_A_LAUNCH if mixed else 1)
        return size(self.space) > _SMALL and has_converged(self._record.field, patience) and not self._screening()

    def next(self, live: bool, served: Callable[[ServeCommand], bool], launch: int | None = None) -> Trial | None:
        """The baseline at every load, and then what promises most.

        `served` tells what the running engine, which is this `launch`, can measure with no other.
        """
        record = self._record
        if loads := self.open_loads({}):
            return self._trial({}, loads[0])
        guide = self._trusted_guide()
        # Where a change of settings is free, each trial is chosen alone. Otherwise a launch serves every load.
        if not (guide and live):
            for settings in self._begun():
                if loads := self.open_loads(settings):
                    return self._trial(settings, loads[0])
        fresh = untried(self.space, lambda each: bool(self.open_loads(each)), record.spec.seed)
        if guide and (points := self._open_points(fresh)):
            shortlist = guide.shortlist(record.field, points)
            shortlist = [trial for trial in shortlist if served(trial.command)] or shortlist
            settings = self._ask([trial.settings for trial in shortlist])
            chosen = next(trial for trial in shortlist if trial.settings == settings)
            return self._in_steps(chosen) if live else self._trial(settings, self.open_loads(settings)[0])
        if not fresh:
            return None
        if not record.field.measured() and not self._begun():
            # While nothing has run, the least demanding settings have the best chance.
            settings = fresh[0]
        else:
            settings = self._ask(self._grouped(fresh, served, launch))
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
        mishaps += [each for each in self._record.trials if each.outcome.suspect == "neighbour"]
        if any(each.outcome.state != "failed" or (each.outcome.at_start and not each.baseline) for each in mishaps):
            # The edge is near, so it is not probed further just to save a launch.
            proven = {each.command.key for each in self._record.launches if each.start_s}
            hosts = [host for host in hosts if host.command.key in proven]
        for host in reversed(hosts):
            covers = all((host.command.number(name) or 0) >= (trial.command.number(name) or 0) for name in higher)
            if covers and not self._why_not(host):
                return host
        return trial

    def open_loads(self, settings: Settings) -> list[float]:
        record, baseline = self._record, self._record.spec.baseline
        command = record.command_for(settings)
        made = record.made(command)
        if command.key in self._taken or any(trial.outcome.at_start for trial in made):
            return []
        # A lossy engine cannot be the first to run, since the first gives the answers that all are held to.
        if record.setup is None and lossy_changes(command, baseline):
            return []
        if self._drifting and flavour(command, baseline) in self._drifting:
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
            reason = why_invalid(command, accountant.shape, accountant.machine.gpu_count)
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

    @property
    def _launch_flags(self) -> list[str]:
        return [name for name, values in self.space.items() if name not in LIVE_FLAGS and len(values) > 1]

    def _grouped(
        self, fresh: Sequence[Settings], served: Callable[[ServeCommand], bool], launch: int | None
    ) -> Sequence[Settings]:
        """Those that need no launch, unless the running engine has had its turn."""
        record = self._record
        if size(self.space) <= _SMALL or not self._launch_flags:
            return [each for each in fresh if served(record.command_for(each))] or fresh
        turn = [trial for trial in record.trials if launch is not None and trial.launch == launch]
        screening = self._screening()
        # While values are screened, only an engine like the baseline's is asked for other batch limits.
        if turn and (not screening or not any(self._changes_launch(trial) for trial in turn)):
            same_engine = [
                each for each in self._around(snapped(turn[0].settings, self.space)) if served(record.command_for(each))
            ]
            if same_engine and len({trial.command.key for trial in turn}) < _SETTINGS_A_LAUNCH:
                return same_engine
        return screening or fresh

    def _changes_launch(self, trial: Trial) -> bool:
        return bool(trial.command.changes_from(self._record.spec.baseline).keys() - set(LIVE_FLAGS))

    def _around(self, settings: Settings) -> list[Settings]:
        """The open settings that differ from these in the batch limits alone."""
        limits = {name: values for name, values in self.space.items() if name in LIVE_FLAGS}
        around = (settings | each for each in untried(limits, lambda _: True, 0))
        return [each for each in around if self.open_loads(each)]

    def _screening(self) -> list[Settings]:
        """The best settings so far, with one value that needs a launch and has not been tried.

        A sampler needs many launches to tell which of several flags mattered. This tells in one each.
        """
        record, field = self._record, self._record.field
        if len(self._launch_flags) < 2 or not (best := field.choose(field.feasible())):
            return []
        anchor = snapped(best.settings, self.space)
        # A long list of values is a range, which the sampler covers better.
        for name in (name for name in self._launch_flags if len(self.space[name]) <= _SCREENED_VALUES):
            tried = [trial.command.setting(name) for trial in record.binding_trials]
            for value in (value for value in self.space[name] if not any(same(value, each) for each in tried)):
                # A change can be read only against the same settings without it.
                if self.open_loads(anchor) and not self._why_not(self._trial(anchor, self.loads[0])):
                    return [anchor]
                wanted = anchor | {name: value}
                if record.command_for(wanted).key in self._taken:
                    continue
                for choices in ([wanted] if self.open_loads(wanted) else [], self._around(wanted)):
                    if valid := [each for each in choices if not self._why_not(self._trial(each, self.loads[0]))]:
                        return valid
        return []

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
        command = self._record.command_for(settings)
        tuned = {name: value for name in self.space if (value := command.get(name)) is not None}
        tuned |= command.changes_from(baseline)
        return Trial(len(self._record.trials), tuned, command, load, PENDING, baseline=command.key == baseline.key)
