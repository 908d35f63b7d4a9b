"""Changes to the study's own terms, for when its measurements leave no other way on."""

from dataclasses import replace

from autotune.core.measurement import Measurement
from autotune.core.outcome import Failure
from autotune.core.spec import Retried, Spec
from autotune.core.study import Study
from autotune.core.work import Work
from autotune.engine.command import UNSET, Settings, describe_settings, same
from autotune.engine.failures import CONTEXT
from autotune.engine.live import LIVE_FLAGS, SEQS
from autotune.engine.memory import COMPILERS, LOADER
from autotune.engine.space import doublings
from autotune.errors import AutotuneError
from autotune.estimates.batch import family
from autotune.planner.cures import at_bound
from autotune.planner.site import Site
from autotune.runner.sizing import higher_loads
from autotune.verdict.blame import blame_for
from autotune.verdict.judge import live_misled
from autotune.verdict.standing import standing

_RETREATS, _CURES = 2, 4
# So many commands must fail alike. A request that the server turns down is turned down whatever the batch limits are.
_ALIKE, _ALIKE_AT_START, _ALIKE_REQUESTS = 5, 2, 2
# The loads reach twice as far as the cache, so one that is larger by less than this is within them.
_LARGER_CACHE = 1.25


def amendment(study: Study, site: Site) -> Spec | Work | None:
    return _retreat(study, site) or _fresh_start(study) or _with_larger_cache(study) or _without_live_trials(study)


def _retreat(study: Study, site: Site) -> Spec | None:
    """If the baseline cannot even start, the nearest command that may takes its place."""
    spec, failed = study.spec, [each for each in study.failures if each.baseline]
    if study.work or not failed or len(failed) > _CURES or failed[-1].command.key != spec.baseline.key:
        return None
    if not (failure := failed[-1].failure) or not failure.at_start:
        return None
    if sum(each.state == "unsafe" for each in failed) > _RETREATS:
        return None
    cure = _cure(spec, failure, site)
    lower = spec.baseline.with_settings(cure)
    # The search tries the memory settings that the user has listed.
    if lower.key == spec.baseline.key or (cure.keys() - LIVE_FLAGS) & spec.space.keys():
        return None
    why = f"did not start. {failure.reason} So" if failure.state != "unsafe" else "was unsafe at start-up, so"
    change = f"The baseline {why} it now has {describe_settings(cure)}."
    return replace(spec, baseline=lower, changes=(*spec.changes, change))


def _cure(spec: Spec, failure: Failure, site: Site) -> Settings:
    if not failure.bound and spec.baseline.get(LOADER) and not spec.given.get(LOADER):
        return {LOADER: UNSET}
    if not (bound := failure.bound):
        return site.accountant.retreat(spec.baseline) if failure.state == "unsafe" else {}
    if bound.flag == COMPILERS:
        return {COMPILERS: int(spec.baseline.number(COMPILERS) or 2) // 2}
    # A tuned flag may make room for the whole context.
    return {} if bound.flag == CONTEXT and spec.space.keys() - LIVE_FLAGS else at_bound(spec.baseline, bound)


def _fresh_start(study: Study) -> Spec | None:
    """Raises if launches fail alike whatever their settings. The next run starts afresh, as the cause may be gone."""
    if not (alike := _failing_alike(study)):
        return None
    spec, last = study.spec, alike[-1]
    # Forgiving a trip would repeat it.
    is_forgivable = not study.measured and all(each.state == "failed" for each in study.failures)
    if last.run < spec.run and is_forgivable:
        return replace(spec, retried=Retried(len(study.trials), len(study.checks), len(study.launches)))
    assert last.failure
    raise AutotuneError(
        f"Every launch fails alike. {last.failure.reason}",
        f"{last.failure.remedy or 'Correct that.'} Then {'run the same command' if is_forgivable else 'add --retry'}. "
        "`autotune show --json` names each trial's log.",
    )


def _failing_alike(study: Study) -> list[Measurement]:
    """The failures since the last complete trial, if no setting can be their cause."""
    since = max((trial.number for trial in study.counted if not trial.failure), default=-1)
    latest = {each.command.key: each for each in study.counted if each.number > since and each.state == "failed"}
    failed = sorted(latest.values(), key=lambda each: each.number)
    if not failed or not (last := failed[-1].failure):
        return []
    alike = [each for each in failed if each.failure and each.failure.cause == last.cause]
    repeats = [each for each in alike if each.failure and each.failure.signature == last.signature and last.at_start]
    if since >= 0:
        # Flags that have never started may each fail for itself. A later run goes on, in case these did too.
        proven = {family(each.command) for each in study.measured}
        repeats = [each for each in repeats if family(each.command) in proven and each.run == study.spec.run]
        is_unexplained = len(repeats) > _ALIKE_AT_START and last.cause != "settings" and not blame_for(study, repeats)
        return repeats if is_unexplained else []
    if len(repeats) >= _ALIKE_AT_START and not _lists_untried_values(study):
        return repeats
    return alike if len(alike) >= (_ALIKE_REQUESTS if last.cause in ("refused", "short") else _ALIKE) else []


def _lists_untried_values(study: Study) -> bool:
    """One of them may be the cure. Of the limits on sequences the lowest comes first, and no higher one is."""
    listed = ((name, value) for name, values in study.spec.space.items() if name != SEQS for value in values)
    return any(not any(same(each.command.setting(name), value) for each in study.counted) for name, value in listed)


def _with_larger_cache(study: Study) -> Work | None:
    """A first launch, which compiles, can get less KV cache than later ones. The loads and the space follow those."""
    spec, work, own = study.spec, study.work, family(study.spec.baseline)
    caches = [each.facts.kv_tokens or 0 for each in study.launches if each.facts and family(each.command) == own]
    if not (work and work.kv_tokens) or (growth := max(caches, default=0) / work.kv_tokens) < _LARGER_CACHE:
        return None
    loads, space = work.loads, work.space
    if study.searches_concurrency:
        most = min(growth * loads[-1], spec.workload.requests if work.window_s else len(work.slots) / 2)
        loads = (*loads, *higher_loads(loads[-1], most, bool(work.window_s)))
    if not spec.space and SEQS in space:
        top = int(space[SEQS][-1])
        most = min(growth * top, study.traffic.in_flight(loads[-1], len(work.slots)))
        space = space | {SEQS: (*space[SEQS], *(each for each in doublings(top, most) if each > top))}
    return replace(work, kv_tokens=max(caches), loads=loads, space=space)


def _without_live_trials(study: Study) -> Spec | None:
    """If real launches contradict them, and no gain was proven all the same."""
    held = standing(study)
    if study.spec.live_set_aside or not held or held[-1][1].finding not in ("no gain", "load"):
        return None
    return replace(study.spec, live_set_aside=True) if live_misled(held[-1][1]) else None
