"""Trials in Optuna's terms."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from autotune.store.records import Trial
from autotune.study.front import Field
from autotune.study.rule import throughput

DIRECTIONS: Final = ("maximize", "minimize")


@contextmanager
def quiet() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(before)


def frozen(
    trial: Trial,
    field: Field,
    params: Mapping[str, tuple[Any, BaseDistribution]],
    user_attrs: dict[str, Any] | None = None,
    system_attrs: dict[str, Any] | None = None,
) -> FrozenTrial:
    """A trial without a result is pruned with a violated constraint: the sampler learns from it, yet it
    has no score. Optuna would ignore a failed one, which suits only an interruption."""
    outcome = trial.outcome
    complete = outcome.state == "complete"
    constraints = {"safe and complete": 0.0 if field.is_measured(trial) else 1.0}
    constraints |= {str(limit): limit.excess(outcome) if complete else 0.0 for limit in field.rule.limits}
    if outcome.drift:
        constraints["drift of answers"] = field.rule.drift_excess(outcome)
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE
        if complete
        else TrialState.FAIL
        if outcome.state == "interrupted"
        else TrialState.PRUNED,
        values=[throughput(outcome), field.latency(trial)] if complete else None,
        params={name: value for name, (value, _) in params.items()},
        distributions={name: distribution for name, (_, distribution) in params.items()},
        user_attrs=user_attrs,
        # The dashboard reads constraints only from this older list.
        system_attrs={**system_attrs, "constraints": list(constraints.values())} if system_attrs is not None else None,
        constraints=constraints,
    )
