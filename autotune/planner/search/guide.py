"""Ranks every batch limit and load in the engine model, and says which could still change the verdict."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt, Measurement
from autotune.core.objective import NEAR_BEST
from autotune.engine.command import Settings
from autotune.engine.live import LIVE_FLAGS, SEQS
from autotune.engine.space import Space, every_setting, size
from autotune.planner.capacity import family, most_sequences
from autotune.planner.contest import Contest
from autotune.planner.costs import Costs
from autotune.planner.launches import can_reuse
from autotune.planner.search.loads import steps_to
from autotune.planner.search.space import SMALL, SearchSpace
from autotune.planner.search.surrogate import Prospect, Surrogate, merit
from autotune.verdict.finalist import best_of
from autotune.verdict.front import choose, nearest_miss
from autotune.verdict.standing import baseline_point, contenders, has_answer

_WORTHWHILE = math.log(1 + NEAR_BEST)
# A further change to the command must promise this much more, and so must a job that costs one launch more.
_A_CHANGE, _A_LAUNCH = 0.015, 0.01
# Doubt alone buys no job that costs half a launch or more: only this much of it counts.
_DEAR_DOUBT = 0.02
# The share of the doubt that counts in choosing among those that could gain.
_CURIOSITY = 0.3
# Those within this of the best score are left to Optuna, and those within the other are worth costing.
_SHORTLISTED, _COSTED = 0.005, 0.1
# About five seconds of simulation for each decision.
_SIMULATED_REQUESTS = 250_000


@dataclass(frozen=True)
class Guide:
    """One choice, among the commands that differ from the best so far only in their batch limits."""

    space: SearchSpace
    engine: LaunchRecord | None
    surrogate: Surrogate
    costs: Costs

    @cached_property
    def applies(self) -> bool:
        """A few listed points need no ranking."""
        space = self.space
        wide = space.searches_concurrency or size(self._limits) > SMALL or not (space.is_small or space.launch_flags)
        return wide and self.surrogate.knows(self.space.study, self._anchor.command)

    @cached_property
    def leads(self) -> bool:
        return self.applies and self.surrogate.is_trusted(self.space.study, self._anchor.command)

    @cached_property
    def baseline_trial(self) -> Attempt | None:
        """The baseline at a load that may suit it better than those tried."""
        space, study = self.space, self.space.study
        trials = [space.trial({}, load) for load in space.useful_loads({})]
        trials, rival = [trial for trial in trials if not space.why_not(trial)], baseline_point(study)
        if not trials or not self.surrogate.knows(study, study.spec.baseline):
            return None
        prospects = self._unsettled(self.surrogate.prospects(study, trials, rival))
        best = max(prospects, key=lambda each: _score(each, rival))
        return best.trial if not rival or self._gain(best, rival) > _WORTHWHILE else None

    @property
    def best_gain(self) -> float:
        """The most that a batch limit or a load may gain, as a share."""
        return math.expm1(min(max((self._gain(each, self._leader) for each in self._prospects), default=0), 5))

    def shortlist(self) -> list[Attempt]:
        """Empty when nothing could gain enough. That is believed only after an alternative has tested the model."""
        study = self.space.study
        if not (hopeful := [each for each in self._prospects if self._gain(each, self._leader) > _WORTHWHILE]):
            others = [each for each in self._prospects if not each.trial.baseline]
            is_believed = has_answer(study) and self.surrogate.is_tested(study, self._anchor.command)
            hopeful = [] if is_believed or self.space.is_small else self._unsettled(others)
        if not hopeful:
            return []
        scores = [(_score(each, self._leader) - self._price(each), each.trial) for each in hopeful]
        top, launch_s = max(each for each, _ in scores), self.costs.launch_s(study)
        scores = [
            (each - _A_LAUNCH * self._cost_s(trial) / launch_s, trial) for each, trial in scores if each > top - _COSTED
        ]
        bar = max(each for each, _ in scores) - _SHORTLISTED
        return [trial for each, trial in sorted(scores, key=lambda pair: -pair[0]) if each >= bar]

    def outlook(self) -> float | None:
        """The most that anything untried could gain over the best trial, as a factor, with twice the doubt."""
        study, leader = self.space.study, self._leader
        if not self.leads or not leader or not study.is_feasible(leader) or self.space.is_small:
            return None
        open_ones = (each for each in self._prospects if not each.settled and each.is_feasible)
        hopes = (each.hope + (each.hope - each.likely if each.hope - each.likely < 1 else 0) for each in open_ones)
        return math.exp(max(0, max(hopes, default=-math.inf) - merit(study, leader)))

    def foresee(self) -> tuple[list[Attempt], Contest | None]:
        """The trials that the search will make if the model is right, and the confirmation that they lead to."""
        space, study = self.space, self.space.study
        first, best = self.baseline_trial if space.searches_concurrency else None, baseline_point(study)
        trials = steps_to(space, first) if first else [space.trial({}, load) for load in space.open_loads({})]
        baseline = first or best or next(iter(trials), None)
        others = self._unsettled([each for each in self._prospects if not each.trial.baseline])
        if not baseline or not self.surrogate.knows(study, baseline.command):
            return trials, None
        if not others or (not first and best and not self.shortlist()):
            return trials, None
        if best and baseline is best:
            level = merit(study, best)
        else:
            level = self.surrogate.prospects(study, [baseline], None)[0].likely
        top = max(others, key=lambda each: each.likely - self._price(each))
        trials += steps_to(space, top.trial, after=trials)
        if top.likely - level < _WORTHWHILE:
            return trials, Contest((baseline,), 1, None)
        bridge = [space.trial({}, top.trial.load)] if top.trial.load > baseline.load else []
        trials += [each for each in bridge if each.load in space.unmeasured_loads({})]
        return trials, Contest((baseline, *bridge, top.trial), 2, math.exp(min(top.likely - level, 5)))

    @cached_property
    def _leader(self) -> Measurement | None:
        study = self.space.study
        # A lever that has earned nothing must not carry the search off to its engine.
        simplest = best_of(study, contenders(study)) if study.work and study.work.levers else None
        kin = [each for each in study.feasible if not simplest or family(each.command) == family(simplest.command)]
        return choose(study, kin) or nearest_miss(study)

    @cached_property
    def _anchor(self) -> Attempt:
        study = self.space.study
        started = next((launch.command for launch in study.probed), study.spec.baseline)
        return self._leader or self.space.trial(study.changes(started), 1)

    @cached_property
    def _limits(self) -> Space:
        return {name: values for name, values in self.space.values.items() if name in LIVE_FLAGS}

    @cached_property
    def _prospects(self) -> list[Prospect]:
        study = self.space.study
        assert study.work
        trials = list({trial.point: trial for trial in self._candidates()}.values())
        if len(trials) > (most := max(32, _SIMULATED_REQUESTS // len(study.work.slots))):
            trials = random.Random(len(study.counted)).sample(trials, most)
        return self.surrogate.prospects(study, trials, self._leader) if trials else []

    def _candidates(self) -> Iterator[Attempt]:
        space, study = self.space, self.space.study
        changes = study.changes(self._anchor.command)
        rest = {name: value for name, value in changes.items() if name not in LIVE_FLAGS}
        # Of the default space, a limit may also stay as it is.
        limits = {
            name: values if study.spec.space else (study.spec.baseline.setting(name), *values)
            for name, values in self._limits.items()
        }
        if space.is_small:
            # Every setting is measured anyway, so only the leader's load is open.
            loads = space.open_loads(changes) if study.seeks_capacity else space.useful_loads(changes)
            yield from self._valid([changes], loads)
        elif not space.searches_concurrency:
            for settings in (rest | each for each in every_setting(limits)):
                yield from self._valid([settings], space.open_loads(settings))
        else:
            for others in every_setting({name: values for name, values in limits.items() if name != SEQS}):
                choices = [rest | others | {SEQS: each} for each in limits.get(SEQS, ())] or [rest | others]
                yield from self._fitting_each_load(choices)

    def _fitting_each_load(self, choices: Sequence[Settings]) -> Iterator[Attempt]:
        """For each load, the first choice that runs all of it at once, or else the largest."""
        space = self.space
        sizes = [most_sequences(space.study, space.study.command_for(each)) for each in choices]
        useful = [space.useful_loads(each) for each in choices]
        for load in space.loads:
            wanted = min(load, max(sizes))
            roomy = [at for at, sequences in enumerate(sizes) if sequences >= wanted]
            valid = (at for at in roomy if not space.why_not(space.trial(choices[at], load)))
            if (at := next(valid, None)) is not None and load in useful[at]:
                yield space.trial(choices[at], load)

    def _valid(self, choices: Sequence[Settings], loads: Sequence[float]) -> Iterator[Attempt]:
        trials = (self.space.trial(each, load) for each in choices for load in loads)
        return (trial for trial in trials if not self.space.why_not(trial))

    def _gain(self, prospect: Prospect, rival: Measurement | None) -> float:
        """What it may gain, less the price of its further changes."""
        study = self.space.study
        if prospect.settled or not prospect.is_feasible:
            return 0
        if not rival:
            return math.inf
        if study.seeks_capacity and prospect.likely < merit(study, rival) - 1:
            # Just beyond the edge, all that are like the best may hope to meet the limits.
            return 0
        further = len(study.changes(prospect.trial.command)) - len(study.changes(rival.command))
        level, hope = merit(study, rival) + _A_CHANGE * max(0, further), prospect.hope
        # One that is likely to miss a limit, or a rival that does, leaves only hope to go by.
        is_comparable = study.is_feasible(rival) and prospect.likely > level - 1
        if is_comparable and hope > level and self._cost_s(prospect.trial) > self.costs.launch_s(study) / 2:
            hope = min(hope, prospect.likely + _DEAR_DOUBT)
        return hope - level

    def _price(self, prospect: Prospect) -> float:
        return _A_CHANGE * len(self.space.study.changes(prospect.trial.command))

    def _cost_s(self, trial: Attempt) -> float:
        return self.costs.job_s(self.space.study, trial, launch=not can_reuse(self.space.study, self.engine, trial))

    @staticmethod
    def _unsettled(prospects: list[Prospect]) -> list[Prospect]:
        return [each for each in prospects if not each.settled] or prospects


def _score(prospect: Prospect, rival: Measurement | None) -> float:
    """Before anything is measured the likeliest goes first. Later, doubt is some reason to look."""
    return prospect.likely + (_CURIOSITY * (prospect.hope - prospect.likely) if rival else 0)
