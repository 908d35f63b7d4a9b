"""What the planner knows beside the study: the machine, the engine and this run's switches."""

from dataclasses import dataclass

from autotune.core.study import Study
from autotune.engine.flags import Catalogue
from autotune.engine.live import LIVE_FLAGS, obstacle
from autotune.guard.budget import Accountant
from autotune.verdict.judge import live_misled


@dataclass(frozen=True, kw_only=True)
class Site:
    accountant: Accountant
    flags: Catalogue
    prompt_tokens: float
    """The workload's mean, as estimated without a tokenizer."""
    workers: int = 1
    relaunch: bool = False
    confirm_only: bool = False


def is_live(study: Study, site: Site) -> bool:
    """Whether batch limits are lowered in a running engine."""
    return wants_live(study, site) and not why_not_live(study, site)


def wants_live(study: Study, site: Site) -> bool:
    tuned = not study.spec.space or study.spec.space.keys() & set(LIVE_FLAGS) or "prefill" in study.spec.presets
    return bool(tuned) and not site.relaunch


def why_not_live(study: Study, site: Site) -> str | None:
    """Why each setting needs a real launch."""
    if study.spec.live_set_aside or any(each.decision and live_misled(each.decision) for each in study.confirmations):
        return "real launches did not bear out the live trials"
    refusals = (launch.not_live for launch in study.launches[study.spec.retried.launches :] if launch.not_live)
    return obstacle(study.spec.baseline, site.flags) or next(refusals, None)
