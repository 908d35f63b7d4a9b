"""Changes to the study's own terms, for when its measurements leave no other way on."""

from collections import Counter
from dataclasses import replace

from autotune.core.spec import Spec
from autotune.core.study import Study
from autotune.engine.command import Settings, describe_settings
from autotune.engine.memory import COMPILERS
from autotune.errors import AutotuneError
from autotune.planner.site import Site
from autotune.verdict.judge import live_misled
from autotune.verdict.standing import standing

_RETREATS = 2
# A request that the server turns down is turned down whatever the batch limits are.
_ALIKE, _ALIKE_REQUESTS = 5, 2


def amendment(study: Study, site: Site) -> Spec | None:
    _require_hope(study)
    return _retreat(study, site) or _without_live_trials(study)


def _retreat(study: Study, site: Site) -> Spec | None:
    """If the baseline cannot even start safely, no batch limit will help, but a lower cap or fewer compilers may."""
    spec, trips = study.spec, [each for each in study.mishaps if each.baseline and each.state == "unsafe"]
    if study.work or not trips or len(trips) > _RETREATS or trips[-1].command.key != spec.baseline.key:
        return None
    if not (failure := trips[-1].failure) or not failure.at_start:
        return None
    if failure.bound and failure.bound.flag == COMPILERS:
        cap: Settings = {COMPILERS: int(spec.baseline.number(COMPILERS) or 2) // 2}
    else:
        cap = site.accountant.retreat(spec.baseline)
    lower = spec.baseline.with_settings(cap)
    if lower.key == spec.baseline.key or cap.keys() & spec.space.keys():
        return None
    change = f"The baseline was unsafe at start-up, so it now has {describe_settings(cap)}."
    return replace(spec, baseline=lower, changes=(*spec.changes, change))


def _without_live_trials(study: Study) -> Spec | None:
    """If real launches contradict them, and no gain was proven all the same."""
    held = standing(study)
    if study.spec.live_set_aside or not held or held[-1][1].finding not in ("no gain", "load"):
        return None
    return replace(study.spec, live_set_aside=True) if live_misled(held[-1][1]) else None


def _require_hope(study: Study) -> None:
    """Raises if nothing has worked so far, and other settings evidently do not cure it."""
    if any(not trial.failure for trial in study.trials):
        return
    failures = {each.command.key: each.failure for each in study.mishaps if each.failure and each.state == "failed"}
    causes = Counter(failure.cause for failure in failures.values())
    for failure in failures.values():
        if causes[failure.cause] >= (_ALIKE_REQUESTS if failure.cause in ("refused", "short") else _ALIKE):
            raise AutotuneError(f"Every launch fails alike. {failure.reason}", "Correct that, then add --retry.")
