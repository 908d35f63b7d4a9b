"""What a drafter makes of a step, from the acceptance that the study has measured."""

from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.speculation import Drafting, drafter_of
from autotune.replay.watch import EngineUse

# Until it is measured, a head gets the benefit of the doubt: each draft is accepted this often after the one before.
_HOPED, _HOPED_LOOKUPS = 0.8, 0.5


def drafting_of(study: Study, command: ServeCommand) -> Drafting:
    """Positions beyond the deepest that was measured fall off as the last did."""
    if not (drafter := drafter_of(command)):
        return Drafting()
    use = measured_use(study, command)
    accepted = list(use.acceptance) if use else [_HOPED]
    while len(accepted) < drafter.depth:
        before = accepted[-2] if len(accepted) > 1 else 1
        accepted.append(accepted[-1] ** 2 / before if before else 0)
    share = use.drafted_share if use else _HOPED_LOOKUPS if drafter.looks_up else 1
    tokens = 1 + share * sum(accepted[: drafter.depth])
    return Drafting(round(share * drafter.depth, 1), round(tokens, 2), 0 if drafter.looks_up else drafter.depth)


def measured_use(study: Study, command: ServeCommand) -> EngineUse | None:
    """Of the deepest trial with the command's drafter. Where the depth varied, later positions were drafted less."""
    own = drafter_of(command)
    uses = [
        use
        for trial in study.counted
        if own and (other := drafter_of(trial.command)) and other.name == own.name and not other.tapers_from
        if (use := trial.observed and trial.observed.engine) and use.acceptance
    ]
    return max(uses, key=lambda use: len(use.acceptance), default=None)
