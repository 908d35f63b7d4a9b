"""What a job launches when no engine runs: at its start, when it is resumed, and after a trip or a crash."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.batch.ramp import LOADS
from autotune.core.measurement import Attempt
from autotune.core.spec import Spec
from autotune.core.study import Study
from autotune.engine.command import CHECKPOINT, ServeCommand, Settings
from autotune.engine.memory import as_demanding
from autotune.engine.rules import lossy_changes
from autotune.errors import AutotuneError
from autotune.planner.search.space import SearchSpace
from autotune.planner.site import Site
from autotune.replay.drift import Drift
from autotune.verdict.answers import is_unchecked
from autotune.verdict.exclusions import ruled_out
from autotune.verdict.finalist import best_of
from autotune.verdict.judge import judge
from autotune.verdict.news import overturning_check
from autotune.verdict.standing import contenders

_MOST_RETREATS = 3


@dataclass(frozen=True)
class Start:
    point: Attempt
    """With the most that its load may rise to."""
    is_open: bool = False
    """Whether that is a mere bound, and the load is found on the way."""
    drift: Drift | None = None
    """From a quality gate that the point has passed."""


@dataclass(frozen=True)
class Known:
    """The verdict of an earlier study."""

    study: str
    settings: Settings
    load: int | None
    """None if no other was compared with it."""
    drift: Drift | None


def known_verdict(earlier: Sequence[Study], spec: Spec) -> Known | None:
    """The latest for this command. Changes that need the gate count only if they passed it on this very engine."""
    for study in earlier:
        differences, verdict = set(spec.differences(study.spec)), judge(study)
        is_alike = study.is_batch_job and study.spec.objective.goal == "throughput" and "the command" not in differences
        if not (verdict and is_alike) or overturning_check(study):
            continue
        command, settings = verdict.winner.command, study.changes(verdict.winner.command)
        lossy = lossy_changes(command, study.spec.baseline)
        is_allowed = all(
            each in spec.checkpoints if name == CHECKPOINT else spec.allow_lossy for name, each in lossy.items()
        )
        own_terms = {"the engine version", "the image", "the check of quality", *["the workload"] * bool(lossy)}
        gated = Study("", spec).gated_changes(spec.baseline.with_settings(settings))
        passed = verdict.drift and verdict.drift.net <= spec.objective.max_drift and not differences & own_terms
        if gated and passed and is_allowed:
            return Known(study.name, settings, int(verdict.load), verdict.drift)
        settings = {name: value for name, value in settings.items() if name not in gated}
        was_searched = study.searches_concurrency and max(each.load for each in study.measured) > verdict.load
        if settings or (was_searched and not gated):
            return Known(study.name, settings, int(verdict.load) if was_searched and not gated else None, None)
    return None


def next_start(study: Study, site: Site, known: Known | None, most: int) -> Start:
    """The best that is known, or else the user's command. After two trips, that gets a smaller KV cache too."""
    for settings, load, drift in _choices(study, site, known):
        command = study.command_for(settings)
        top = min(most, safe_load(study, command))
        if top and not (study.gated_changes(command) and load and load > top):
            point = SearchSpace(study, site).trial(settings, min(top, load or top))
            return Start(point, is_open=not load or load > top, drift=drift)
    failure = study.failures[-1].failure
    assert failure
    raise AutotuneError(
        f"The engine cannot do the job. {failure.reason}",
        "Correct the command. If the cause is gone, add --retry. `autotune show --json` names each launch's log.",
    )


def safe_load(study: Study, command: ServeCommand) -> int:
    """Half of any at which memory ran out, in this study or an earlier one. 0 if the command cannot run."""
    stands = [
        each for each in study.failures if each.state == "unsafe" or not each.baseline or each.run == study.spec.run
    ]
    if ruled_out(study, command, 0, stands) or study.drift_against(command):
        return 0
    if any(each.state == "failed" and each.command.key == command.key for each in stands):
        return 0
    earlier = [each.load for each in study.spec.warm_start.unsafe if each.load and as_demanding(command, each.command)]
    allowed = (load for load in LOADS if not ruled_out(study, command, 2 * load - 1, stands))
    return max((load for load in allowed if all(2 * load <= each for each in earlier)), default=1)


def _choices(study: Study, site: Site, known: Known | None) -> Iterator[tuple[Settings, int | None, Drift | None]]:
    if best := best_of(study, [each for each in contenders(study) if not is_unchecked(study, each)]):
        has_a_higher = any(each.command.key == best.command.key and each.load > best.load for each in study.measured)
        if not best.baseline or (has_a_higher and not study.failures):
            is_fixed = has_a_higher or study.gated_changes(best.command)
            yield study.changes(best.command), int(best.load) if is_fixed else None, None
    elif known:
        yield known.settings, known.load, known.drift
    trips = [each for each in study.failures if each.state == "unsafe" and not study.gated_changes(each.command)]
    retreats = sum(1 if each.failure and each.failure.at_start else 0.5 for each in trips)
    command = study.spec.baseline
    for _ in range(min(int(retreats), _MOST_RETREATS)):
        command = command.with_settings(site.accountant.retreat(command))
    yield study.changes(command), None, None
    yield {}, None, None
