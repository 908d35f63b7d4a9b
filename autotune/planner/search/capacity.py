"""The search for `--goal capacity`: loads are bisected, and settings are compared where the best so far give out."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import inf

from autotune.core.measurement import Attempt, Measurement
from autotune.engine.command import ServeCommand, Settings
from autotune.estimates.batch import family, most_sequences
from autotune.planner.search.acquisition import Prospect
from autotune.planner.search.controls import capacity_controls
from autotune.planner.search.required import former_settings
from autotune.planner.search.search import Foresight, Search
from autotune.planner.search.space import SearchSpace
from autotune.verdict.front import choose
from autotune.verdict.load_search import fullness, searched_max_load

# About this many trials take settings from the highest load of others to their own, and twice as many from afar.
_BISECTIONS = 4


class CapacitySpace(SearchSpace):
    @property
    def searches_loads(self) -> bool:
        return bool(self.study.work)

    @cached_property
    def common_load(self) -> float | None:
        """The lowest that the best settings miss."""
        return (self._best and searched_max_load(self.study, self._best.command).missed) or self.study.fixed_load

    def deciding_loads(self, settings: Settings) -> list[float]:
        is_past = self.common_load and self._is_past_max_load(self.study.command_for(settings))
        return [] if is_past else super().deciding_loads(settings)

    def _is_past_max_load(self, command: ServeCommand) -> bool:
        """Whether it has missed the common load, or a batch as large has fallen behind and the best one is larger."""
        study, best, load = self.study, self._best, self.common_load or 0
        if (searched_max_load(study, command).missed or inf) <= load:
            return True
        behind = (each for each in study.measured if each.load <= load and each.result.metrics.kept_up is False)
        sizes = [most_sequences(study, each.command) for each in behind if family(each.command) == family(command)]
        too_small = [size for size in sizes if best and size < most_sequences(study, best.command)]
        return most_sequences(study, command) <= max(too_small, default=0)

    @cached_property
    def _best(self) -> Measurement | None:
        return choose(self.study, self.study.feasible)


class CapacitySearch(Search):
    def next(self) -> Attempt | None:
        return self._next_bisection() or super().next()

    def foresee(self) -> Foresight:
        """The belief sees one load, so it foresees no finalist."""
        study, (trials, _) = self.space.study, super().foresee()
        own, most = searched_max_load(study, study.spec.baseline), 2 * _BISECTIONS
        of_baseline = 0 if own.tries and not own.next_load() else max(1, most - len(own.tries))
        return trials + [self.space.trial({}, study.fixed_load or 1)] * (of_baseline + most * bool(trials)), None

    def _next_bisection(self) -> Attempt | None:
        """Of the baseline first, so that its own highest load is known, and then of the best settings."""
        space, study = self.space, self.space.study
        if not study.work:
            return None
        best = choose(study, study.feasible)
        for settings in ({}, *([best.settings] if best else [])):
            command = study.command_for(settings)
            max_load = searched_max_load(study, command)
            # Latencies and batches grow faster than the load does.
            held = max_load.held
            step = max(held.result.strain(study.spec.objective), fullness(held)) ** -0.5 if held else 2
            is_hopeless = any(each.failure and each.failure.at_start for each in max_load.tries)
            if (load := max_load.next_load(step)) and command.key not in space.taken and not is_hopeless:
                return space.trial(settings, load)
        return None

    def _ranked(self, trials: Sequence[Attempt]) -> Iterator[Prospect]:
        space = self.space
        if space.leader and space.common_load:
            return self._acquisition.ranked(trials, space.trial(space.leader.settings, space.common_load))
        return super()._ranked(trials)

    def _warm_start(self) -> list[Attempt]:
        space, winner = self.space, self.space.study.spec.warm_start.winner
        if not (winner and (settings := former_settings(space))):
            return []
        trial = space.trial(settings, max(winner.load or 0, space.common_load or 0))
        is_new = trial.command.key not in space.study.by_command
        return [trial] if trial.load and is_new and not space.why_not(trial) else []

    def _controls(self) -> list[Attempt]:
        return capacity_controls(self.space, self._belief)

    @property
    def _covers_grid(self) -> bool:
        return True
