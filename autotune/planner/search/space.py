"""The points that are open to the search: those that are unmeasured, safe, and not ruled out by a failure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, log
from statistics import fmean

from autotune.core.measurement import Attempt, Measurement
from autotune.core.study import Study
from autotune.engine.command import ServeCommand, Settings
from autotune.engine.live import SEQS, TOKENS
from autotune.engine.rules import lossy_changes, why_invalid
from autotune.engine.space import Space, default_space, size
from autotune.engine.speculation import drafter_of
from autotune.estimates.batch import engine_kind, family, limits_of, most_sequences
from autotune.planner.search.dimensions import Dimension, dimensions
from autotune.planner.site import Site
from autotune.planner.warm_start import was_unsafe
from autotune.runner.sizing import PILOT_IN_FLIGHT
from autotune.verdict.blame import Blame, blames
from autotune.verdict.exclusions import culprit, ruled_out
from autotune.verdict.finalist import best_of
from autotune.verdict.front import nearest_miss
from autotune.verdict.standing import contenders

_OF_SIZES = ("crash", "stall", "settings")
SMALL = 12
"""A space of up to this many settings is covered whole."""


@dataclass(frozen=True)
class SearchSpace:
    study: Study
    site: Site
    taken: frozenset[str] = frozenset()
    """The keys of the commands that other workers are measuring."""

    @property
    def loads(self) -> Sequence[float]:
        return self.study.loads or self.study.traffic.first_loads

    @cached_property
    def values(self) -> Space:
        work = self.study.work
        return work.space if work else self.study.spec.space or default_space((4, 64), self.site.prompt_tokens, None)

    @cached_property
    def table(self) -> Mapping[str, Dimension]:
        return dimensions(self.study)

    @property
    def is_small(self) -> bool:
        """Nobody asked for the default space's settings, so with probes to rank them none has to be measured."""
        is_ranked = not self.study.spec.space and self.study.probed
        return size(self.values) <= SMALL and not is_ranked

    @property
    def searches_loads(self) -> bool:
        return bool(self.study.work and self.study.work.ladder)

    @cached_property
    def leader(self) -> Measurement | None:
        """The best trial, with no change that has earned nothing."""
        return best_of(self.study, contenders(self.study)) or nearest_miss(self.study)

    @cached_property
    def common_load(self) -> float | None:
        """The one load at which settings are compared, if there is one."""
        return self.study.fixed_load

    def trial(self, settings: Settings, load: float) -> Attempt:
        study = self.study
        command = study.command_for(settings)
        tuned = {name: value for name in self.values if (value := command.get(name)) is not None}
        baseline = command.key == study.spec.baseline.key
        return Attempt(
            command=command, load=load, settings=tuned | study.changes(command), baseline=baseline, run=study.spec.run
        )

    def unmeasured_loads(self, settings: Settings) -> list[float]:
        study, baseline = self.study, self.study.spec.baseline
        command = study.command_for(settings)
        made = [each for each in study.by_command.get(command.key, ()) if culprit(study, each).key == command.key]
        if command.key in self.taken or any(each.failure and each.failure.at_start for each in made):
            return []
        # A lossy engine cannot be the first to run, since the first gives the answers that all are held to.
        if study.work is None and lossy_changes(command, baseline):
            return []
        if study.drift_against(command):
            return []
        unmeasured = (load for load in self.loads if all(each.load != load for each in made))
        return [load for load in unmeasured if not self.is_blamed(command, load)]

    def deciding_loads(self, settings: Settings) -> list[float]:
        """Of the unmeasured loads, those at which the settings could win."""
        study, loads = self.study, self.unmeasured_loads(settings)
        command = study.command_for(settings)
        if self.common_load:
            return [self.common_load] * (self.common_load in loads)
        # Far more requests than may run only queue.
        most = (
            2 * most_sequences(study, command)
            if self.study.searches_concurrency and not study.traffic.has_sessions
            else inf
        )
        return [load for load in loads if load <= max(min(most, self._saturation(command)), self.loads[0])]

    def _saturation(self, command: ServeCommand) -> float:
        """An engine whose throughput two higher loads have not raised gains nothing beyond them."""
        study, engine = self.study, family(command)
        if engine not in self._saturations:
            kin = [
                each for each in study.measured if self.study.searches_concurrency and family(each.command) == engine
            ]
            best = max(kin, key=lambda each: each.result.throughput, default=None)
            run_whole = (each.load for each in kin if each.load <= most_sequences(study, each.command))
            beyond = sorted({load for load in run_whole if best and load > best.load})
            self._saturations[engine] = beyond[1] if len(beyond) > 1 else inf
        return self._saturations[engine]

    def is_blamed(self, command: ServeCommand, load: float) -> bool:
        """Nothing is stored of such a point, so it is open again if the blame moves."""
        return any(blame.covers(command, load) for blame in self._blames)

    def chance_to_run(self, command: ServeCommand) -> float:
        """After a failure, its threshold may lie anywhere between the sizes that worked and those that did not."""
        own = self._sizes(command) if self._thresholds else {}

        def risk(name: str, worked: int, failed: int) -> float:
            return min(1, max(0, log(own[name] / worked) / log(failed / worked)))

        return 1 - max((fmean(risk(*each) for each in suspects) for suspects in self._thresholds), default=0)

    def why_not(self, trial: Attempt) -> str | None:
        return (
            self._why_unfit(trial) or ruled_out(self.study, trial.command, trial.load) or was_unsafe(self.study, trial)
        )

    def pilot(self, trial: Attempt) -> tuple[Attempt, Attempt]:
        """The pilot and its launch. It runs at one of the loads, so that a failure says something about that load."""
        loads = self.unmeasured_loads(trial.settings) if not self.study.traffic.has_arrivals else []
        usable = [self.trial(trial.settings, load) for load in loads if load <= PILOT_IN_FLIGHT]
        return next((each for each in reversed(usable) if not self.why_not(each)), trial), trial

    def _why_unfit(self, trial: Attempt) -> str | None:
        """For the engine or for the memory, at any load."""
        study, command, accountant = self.study, trial.command, self.site.accountant
        if not trial.baseline and command.key not in self._unfit:
            started = (launch.command for launch in study.launches if launch.start_s)
            reason = why_invalid(command, accountant.shape_of(command), accountant.machine.gpu_count)
            self._unfit[command.key] = reason or accountant.why_not(command, study.spec.baseline, started)
        return self._unfit.get(command.key)

    @cached_property
    def _saturations(self) -> dict[str, float]:
        return {}

    @cached_property
    def _unfit(self) -> dict[str, str | None]:
        return {}

    @cached_property
    def _thresholds(self) -> list[list[tuple[str, int, int]]]:
        """For each failure that only sizes can explain: their names, the largest that has worked, and its own."""
        study, found = self.study, []
        for trial in (each for each in study.failures if each.state == "failed"):
            if not (failure := trial.failure) or failure.bound or failure.cause not in _OF_SIZES:
                continue
            kin = (each.command for each in study.measured if engine_kind(each.command) == engine_kind(trial.command))
            if worked := list(map(self._sizes, kin)):
                spans = (
                    (name, max(each[name] for each in worked), own) for name, own in self._sizes(trial.command).items()
                )
                found.append([(name, most, own) for name, most, own in spans if own > most])
        return [each for each in found if each]

    def _sizes(self, command: ServeCommand) -> dict[str, int]:
        limits, drafter = limits_of(self.study, command), drafter_of(command)
        return {SEQS: limits[SEQS], TOKENS: limits[TOKENS], "drafts": 1 + (drafter.depth if drafter else 0)}

    @cached_property
    def _blames(self) -> list[Blame]:
        return blames(self.study)
