"""How much faster than recorded the traffic may come. A short trial can hide a backlog, so a longer replay decides."""

from autotune.core.measurement import Measurement
from autotune.core.study import Study

# A speed that only just meets a limit would miss it in every other replay.
_TO_SPARE = 0.1


def tried_speeds(study: Study, winner: Measurement) -> list[Measurement]:
    """The winner's feasible trials that showed no backlog, the fastest first."""
    own = (trial for trial in study.by_command.get(winner.command.key, ()) if study.is_feasible(trial))
    return sorted((trial for trial in own if trial.result.metrics.kept_up is not False), key=lambda trial: -trial.load)


def highest_hope(study: Study, winner: Measurement) -> tuple[float, bool] | None:
    """The highest speed above the winner's that no longer replay has refuted, and whether one has borne it out."""
    checks = {check.point: check for check in study.checks if check.purpose == "headroom" and study.counts(check)}
    for trial in tried_speeds(study, winner):
        if trial.load > winner.load and ((check := checks.get(trial.point)) is None or _holds(study, check)):
            return trial.load, check is not None
    return None


def _holds(study: Study, check: Measurement) -> bool:
    if check.failure or not check.result.metrics.kept_up:
        return False
    return check.result.excess(study.spec.objective) <= -_TO_SPARE
