"""The trials that the search wants, in their order. The first is the next, and the rest are the plan."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile

import numpy as np

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.estimates.costs import Costs
from autotune.estimates.model import Models
from autotune.planner.launches import can_reuse
from autotune.planner.search import required
from autotune.planner.search.acquisition import MARGIN, Acquisition, Prospect
from autotune.planner.search.belief import Belief
from autotune.planner.search.candidates import alternatives, at_loads, candidates
from autotune.planner.search.controls import controls
from autotune.planner.search.dimensions import Effect, effects_of, is_named
from autotune.planner.search.loads import steps_to
from autotune.planner.search.space import SearchSpace
from autotune.verdict.former import is_as_before
from autotune.verdict.front import choose
from autotune.verdict.standing import baseline_point, contenders, has_answer

# Beyond this many trials the belief will have changed too much for a plan.
_HORIZON = 12

Foresight = tuple[list[Attempt], tuple[Attempt, Attempt, float] | None]
"""The trials to come if the belief is right. Then the baseline's best point, the finalist, and its lead."""


@dataclass(frozen=True)
class Search:
    """For one state of a study, and one worker."""

    space: SearchSpace
    models: Models
    costs: Costs
    engine: LaunchRecord | None = None
    whole_grid: bool = True
    """Whether a small space is measured at every listed load. Otherwise each setting gets its most promising one."""

    def next(self) -> Attempt | None:
        space = self.space
        if not (first := next(self.prospects(), None)):
            return None
        is_listed = not space.searches_loads and (first.trial.baseline or (space.is_small and self.whole_grid))
        return first.trial if is_listed or space.study.spec.warm_start.winner else steps_to(space, first.trial)[0]

    def prospects(self) -> Iterator[Prospect]:
        space = self.space
        yield from (baseline := [*_certain(required.baseline_at_listed_loads(space)), *self._baseline_loads])
        yield from _certain([*self._warm_start(), *required.interrupted(space)])
        if not (space.study.work and (space.study.measured or baseline)):
            yield from _certain(required.grid(space, self.engine))
            return
        yield from self._each_once(self._unmeasured_effects(named=True))
        yield from self._small_space()
        yield from self._each_once(self._unmeasured_effects(named=False))
        yield from self._worthwhile()

    @cached_property
    def controls(self) -> list[Attempt]:
        """Those that need no launch come first."""
        return sorted(self._controls(), key=lambda each: not can_reuse(self.space.study, self.engine, each))

    def grid_left(self) -> list[Attempt]:
        trials = (*required.baseline_at_listed_loads(self.space), *self._grid)
        return list({trial.point: trial for trial in trials if not self.space.why_not(trial)}.values())

    def foresee(self) -> Foresight:
        space, study, trials = self.space, self.space.study, list[Attempt]()
        for prospect in self.prospects():
            if not space.why_not(prospect.trial):
                trials += steps_to(space, prospect.trial, after=trials)
        trials = list({each.point: each for each in (*trials, *self.controls)}.values())
        rivals = [*contenders(study), *(each for each in trials if study.fixed_load in (None, each.load))]
        own = [each for each in rivals if each.baseline and study.own_load in (None, each.load)]
        if not study.work or not own or not trials or (space.is_small and not space.study.searches_concurrency):
            return trials, None
        posterior = self._belief.posterior(rivals)
        merits = posterior.mean - MARGIN * np.array([len(study.changes(each.command)) for each in rivals])
        merits -= 100 * (posterior.chance < 0.5)
        best, usual = int(np.argmax(merits)), max(map(rivals.index, own), key=merits.__getitem__)
        lead = math.exp(min(merits[best] - merits[usual], 5))
        return trials, (rivals[usual], rivals[best], lead)

    def outlook(self) -> float | None:
        """The most that an untried batch limit or load could gain over the leader, as a factor."""
        space, leader = self.space, self.space.leader
        if not leader or not space.study.is_feasible(leader) or space.is_small:
            return None
        own = effects_of(space.study, leader.command)
        near = [each for each in self._candidates if effects_of(space.study, each.command) == own]
        return self._acquisition.outlook(near, leader)

    @cached_property
    def _baseline_loads(self) -> list[Prospect]:
        """The baseline gets the load that suits it best, before anything is compared with it."""
        space, study = self.space, self.space.study
        point = baseline_point(study)
        if not space.study.searches_concurrency or (point and is_as_before(study)):
            return []
        best = choose(study, [each for each in study.feasible if each.baseline]) or point
        ranked = self._acquisition.ranked(at_loads(space, {}), best, not best or study.is_feasible(best))
        return _while_worth_it(ranked)

    def _small_space(self) -> Iterator[Prospect]:
        space, study = self.space, self.space.study
        if not space.study.searches_concurrency and self._covers_grid:
            yield from _certain(self._grid)
            return
        untried = [each for each in self._grid if each.command.key not in study.by_command and not each.baseline]
        groups = {each.command.key: [one for one in untried if one.command == each.command] for each in untried}
        yield from self._each_once(groups.values())

    def _unmeasured_effects(self, named: bool) -> list[list[Attempt]]:
        """For each checkpoint and drafter that the user has named, or else each value that they have listed."""
        space, study = self.space, self.space.study
        if not (study.spec.checkpoints or study.spec.drafters) if named else space.is_small:
            return []

        def is_wanted(effect: Effect) -> bool:
            parameter = space.table.get(effect.name)
            return (
                is_named(study, effect) if named else bool(parameter and parameter.is_listed and not parameter.is_range)
            )

        ran = [each for each in study.counted if each.state in ("complete", "stopped")]
        seen, groups = (
            frozenset().union(*(effects_of(study, each.command) for each in ran)),
            dict[Effect, list[Attempt]](),
        )
        for trial in self._candidates:
            for effect in filter(is_wanted, sorted(effects_of(study, trial.command) - seen, key=str)):
                groups.setdefault(effect, []).append(trial)
        return list(groups.values())

    def _each_once(self, groups: Iterable[Sequence[Attempt]]) -> Iterator[Prospect]:
        """The most promising point of each group."""
        for group in groups:
            yield next(self._ranked(group)) if len(group) > 1 else Prospect(group[0], 1, True)

    def _worthwhile(self) -> list[Prospect]:
        """Without an alternative to the baseline there would be no answer, so one is measured in any case."""
        if found := _while_worth_it(self._ranked(self._candidates)):
            return found
        others = [] if has_answer(self.space.study) else alternatives(self.space, self._candidates)
        return list(islice(self._ranked(others), 1))

    def _ranked(self, trials: Sequence[Attempt]) -> Iterator[Prospect]:
        leader = self.space.leader
        return self._acquisition.ranked(trials, leader, not leader or self.space.study.is_feasible(leader))

    def _warm_start(self) -> list[Attempt]:
        return required.warm_start(self.space)

    def _controls(self) -> list[Attempt]:
        return controls(self.space, self._belief, self.engine)

    @property
    def _covers_grid(self) -> bool:
        return self.whole_grid

    @cached_property
    def _grid(self) -> list[Attempt]:
        return required.grid(self.space, self.engine) if self.space.is_small else []

    @cached_property
    def _candidates(self) -> list[Attempt]:
        return candidates(self.space)

    @cached_property
    def _belief(self) -> Belief:
        return Belief(self.space, self.models)

    @cached_property
    def _acquisition(self) -> Acquisition:
        return Acquisition(self.space, self._belief, self.costs, self.engine)


def _certain(trials: Iterable[Attempt]) -> Iterator[Prospect]:
    return (Prospect(trial, 1, True) for trial in trials)


def _while_worth_it(ranked: Iterator[Prospect]) -> list[Prospect]:
    return list(islice(takewhile(lambda each: each.is_worth_it, ranked), _HORIZON))
