"""Which trial comes next: the baseline at every load, and then what promises most."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt, Measurement
from autotune.engine.command import Settings, same
from autotune.engine.live import LIVE_FLAGS, SEQS
from autotune.engine.space import every_setting
from autotune.planner.search.convergence import settings_to_go
from autotune.planner.search.sampler import propose, snapped
from autotune.planner.search.space import SearchSpace
from autotune.planner.search.surrogate import Surrogate
from autotune.planner.site import is_live
from autotune.verdict.finalist import less_one_change, next_finalist
from autotune.verdict.front import choose
from autotune.verdict.judge import judge

# One launch serves this many of Optuna's settings before flags that need a launch may change.
_SETTINGS_A_LAUNCH = 4
_SCREENED_VALUES = 5
# The engine never faces more than this many times the sequences that it has been seen to survive.
_STEP = 4


class Search:
    """One choice. `engine` is the worker's running one."""

    def __init__(self, space: SearchSpace, engine: LaunchRecord | None, surrogate: Surrogate) -> None:
        self.space, self._study, self._engine, self._surrogate = space, space.study, engine, surrogate
        self._live = is_live(space.study, space.site)

    def next(self) -> Attempt | None:
        space = self.space
        if loads := space.open_loads({}):
            return space.trial({}, loads[0])
        for trial in self._cut_short():
            if trial.load in space.unmeasured_loads(trial.settings):
                return space.trial(trial.settings, trial.load)
        if self._has_converged():
            return None
        guided = can_be_guided(space) and self._surrogate.is_trusted(self._study)
        # Where a change of settings is free, each trial is chosen alone. Otherwise a launch serves every load.
        begun = [trial.settings for trial in reversed(self._study.counted) if not trial.baseline]
        for settings in [] if guided and self._live else begun:
            if self._is_in_space(settings) and space.open_loads(settings):
                return self._first_of(settings)
        if not (fresh := space.fresh()):
            return None
        if guided and (trials := space.open_trials()):
            shortlist = self._surrogate.shortlist(self._study, trials)
            shortlist = [trial for trial in shortlist if self._is_served(trial.settings)] or shortlist
            settings = self._ask([trial.settings for trial in shortlist])
            chosen = next(trial for trial in shortlist if trial.settings == settings)
            return self._in_steps(chosen) if self._live else self._first_of(settings)
        # While nothing has run, the least demanding settings have the best chance.
        return self._first_of(self._ask(self._grouped(fresh)) if self._study.measured or begun else fresh[0])

    def _has_converged(self) -> bool:
        return not self.space.is_small and not settings_to_go(self._study, self.space.values) and not self._screening()

    def _cut_short(self) -> list[Measurement]:
        lost = (
            each for each in self._study.trials if each.state == "interrupted" or (each.live and each.state == "unsafe")
        )
        # A launch that never took load may have been made only to serve others.
        return [each for each in lost if not self._live or self._study.launches[each.launch or 0].loaded]

    def _is_in_space(self, settings: Settings) -> bool:
        command = self._study.command_for(settings)
        return all(
            any(same(command.setting(name), each) for each in values) for name, values in self.space.values.items()
        )

    def _is_served(self, settings: Settings) -> bool:
        return self._engine is not None and self._engine.serves(self._study.command_for(settings))

    @property
    def _launch_flags(self) -> list[str]:
        return [name for name, values in self.space.values.items() if name not in LIVE_FLAGS and len(values) > 1]

    def _grouped(self, fresh: Sequence[Settings]) -> Sequence[Settings]:
        """Those that need no launch, unless the running engine has had its turn."""
        if self.space.is_small or not self._launch_flags:
            return [each for each in fresh if self._is_served(each)] or fresh
        turn = [trial for trial in self._study.trials if self._engine and trial.launch == self._engine.number]
        screening = self._screening()
        changes_launch = any(self._study.changes(trial.command).keys() - set(LIVE_FLAGS) for trial in turn)
        # While values are screened, only an engine like the baseline's is asked for other batch limits.
        if turn and not (screening and changes_launch):
            around = self._around(snapped(turn[0].settings, self.space.values))
            same_engine = [each for each in around if self._is_served(each)]
            if same_engine and len({trial.command.key for trial in turn}) < _SETTINGS_A_LAUNCH:
                return same_engine
        return screening or fresh

    def _around(self, settings: Settings) -> list[Settings]:
        """The open settings that differ from these in the batch limits alone."""
        limits = {name: values for name, values in self.space.values.items() if name in LIVE_FLAGS}
        return [settings | each for each in every_setting(limits) if self.space.open_loads(settings | each)]

    def _screening(self) -> list[Settings]:
        """The best settings so far, with one value that needs a launch and has not been tried.

        A sampler needs many launches to tell which of several flags mattered. This tells in one each.
        """
        study, space = self._study, self.space
        if len(self._launch_flags) < 2 or not (best := choose(study, study.feasible)):
            return []

        def valid(choices: Sequence[Settings]) -> list[Settings]:
            return [each for each in choices if space.open_loads(each) and not space.why_not(self._first_of(each))]

        anchor = snapped(best.settings, space.values)
        # A long list of values is a range, which the sampler covers better.
        for name in (name for name in self._launch_flags if len(space.values[name]) <= _SCREENED_VALUES):
            tried = [trial.command.setting(name) for trial in study.counted]
            for value in (value for value in space.values[name] if not any(same(value, each) for each in tried)):
                wanted = anchor | {name: value}
                if study.command_for(wanted).key in space.taken:
                    continue
                # A change can be read only against the same settings without it.
                if choices := valid([anchor]) or valid([wanted]) or valid(self._around(wanted)):
                    return choices
        return []

    def _ask(self, candidates: Sequence[Settings]) -> Settings:
        return propose(self._study, self.space.values, self.space.loads, candidates)

    def _first_of(self, settings: Settings) -> Attempt:
        return self._in_steps(self.space.trial(settings, self.space.open_loads(settings)[0]))

    def _in_steps(self, trial: Attempt) -> Attempt:
        """The trial, or its settings at a lower load if it would be a leap."""

        def sequences(each: Attempt) -> float:
            return min(each.load, each.command.number(SEQS) or each.load)

        proven = _STEP * max(map(sequences, self._study.measured), default=0)
        if self._study.spec.load_kind != "concurrency" or sequences(trial) <= proven:
            return trial
        lower = [replace(trial, load=load) for load in self.space.unmeasured_loads(trial.settings) if load < trial.load]
        return next((each for each in reversed(lower) if sequences(each) <= proven), lower[0] if lower else trial)


def can_be_guided(space: SearchSpace) -> bool:
    """The engine model knows the batch limits only, and a small space needs no ranking."""
    return not space.is_small and space.values.keys() <= set(LIVE_FLAGS) and bool(space.study.measured)


def finishing_trials(space: SearchSpace) -> list[Attempt]:
    """What the verdict still needs: the finalist less each of its changes, and the leader at its other loads."""
    study = space.study
    finalist, verdict = next_finalist(study), judge(study)
    if not (leader := finalist or (verdict.winner if verdict else None)):
        return []
    simpler = [study.changes(command) for command in less_one_change(study, leader.command)] if finalist else []
    trials = [space.trial(each, leader.load) for each in simpler if leader.load in space.unmeasured_loads(each)]
    return trials + [space.trial(leader.settings, load) for load in space.unmeasured_loads(leader.settings)]
