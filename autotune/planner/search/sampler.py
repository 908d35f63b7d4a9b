"""The search as an Optuna sampler, which is asked for every trial."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial

from autotune.core.measurement import Attempt
from autotune.planner.search.search import Search
from autotune.quiet import quiet

IsAffordable = Callable[[Attempt, Sequence[Attempt]], bool]
"""Whether the study's limits hold a trial, and those that must still follow it."""

_LOAD = "load"


class Sampler(optuna.samplers.BaseSampler):
    """Optuna's record of a trial has no room for launches, failures and windows, so it reads autotune's own."""

    def __init__(self, search: Search, is_affordable: IsAffordable) -> None:
        self._search, self._is_affordable = search, is_affordable

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {**self._choice.settings, _LOAD: self._choice.load} if self._choice else {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise KeyError(f"{param_name} is no parameter of this trial.")

    @cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        """Of the parameters that the next trial sets. A bound of the engine can add a value. Empty at the end."""
        if not (choice := self._choice):
            return {}
        space = self._search.space
        listed = {name: each.values for name, each in space.table.items()} if space.study.work else space.values
        flags = {
            name: CategoricalDistribution((value, *listed.get(name, ()))) for name, value in choice.settings.items()
        }
        return {**flags, _LOAD: FloatDistribution(0, max(choice.load, *space.loads))}

    @cached_property
    def _choice(self) -> Attempt | None:
        """The verdict's controls come last, and time is kept for them."""
        search = self._search
        wishes = [(search.next(), search.controls), *((each, []) for each in search.controls)]
        return next((trial for trial, after in wishes if trial and self._is_affordable(trial, after)), None)


def ask(search: Search, is_affordable: IsAffordable) -> Attempt | None:
    """None when the search is over. Optuna's study is made anew each time, so a resumed search goes on unbroken."""
    sampler = Sampler(search, is_affordable)
    with quiet():
        settings = optuna.create_study(sampler=sampler).ask(sampler.distributions).params
    if not settings:
        return None
    load = settings.pop(_LOAD)
    return search.space.trial(settings, load)
