"""Whether an attempt needs a launch, and of what. One launch can serve every batch limit below its own."""

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.core.outcome import Cause
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.live import SEQS, TOKENS, too_low
from autotune.engine.space import every_setting
from autotune.estimates.batch import may_fill_cache
from autotune.planner.retries import suspects
from autotune.planner.search.space import SearchSpace
from autotune.verdict.exclusions import ruled_out
from autotune.verdict.rounds import is_dear


def can_reuse(study: Study, engine: LaunchRecord | None, attempt: Attempt) -> bool:
    if engine is None or not engine.serves(attempt.command):
        return False
    # A check may give the same flags to two engines.
    if study.spec.recheck and engine.command != attempt.command:
        return False
    if attempt.purpose == "trial":
        if _cache_is_short(study, attempt) and engine.command.number(TOKENS) != attempt.command.number(TOKENS):
            return False
        return engine.command.key == attempt.command.key or not (engine.not_live or needs_own_launch(study, attempt))
    if engine.purpose != "confirmation" and attempt.purpose != "round":
        return engine.is_plain(attempt.command)
    if engine.purpose != "confirmation" and (attempt.round or not may_open_rounds(study, engine, attempt.command)):
        return False
    # Each round has launches of its own, so that the rounds are independent.
    served = (check for check in study.checks if check.launch == engine.number)
    own = (attempt.purpose, attempt.confirmation, attempt.round)
    return attempt.purpose != "round" or all((each.purpose, each.confirmation, each.round) == own for each in served)


def may_open_rounds(study: Study, engine: LaunchRecord | None, command: ServeCommand) -> bool:
    """Whether a launch of the search serves the first round too.

    Its luck has helped to choose it, so that is allowed only where a launch is dear.
    """
    if not (engine and engine.purpose == "search" and engine.is_plain(command) and engine.serves(command)):
        return False
    return not study.spec.recheck and any(
        is_dear(study, each) for each in study.measured if each.launch == engine.number
    )


def needs_own_launch(study: Study, attempt: Attempt) -> bool:
    """After a failure on a borrowed engine, only its own can show whose fault that was."""
    memory: tuple[Cause, ...] = ("host memory", "host allocation", "GPU memory", "reboot", "neighbour")
    return suspects(study, attempt, "crash", "stall", "installation", *memory)


def host_for(space: SearchSpace, trial: Attempt) -> Attempt:
    """The most demanding settings that may be launched, and that can then be lowered to the trial's."""
    study = space.study
    if trial.baseline or study.work is None or needs_own_launch(study, trial):
        return trial
    if any(launch.ignores_salt or too_low(trial.command, launch.limits) for launch in study.launches):
        return trial
    tuned = [name for name in ((SEQS,) if _cache_is_short(study, trial) else (SEQS, TOKENS)) if name in space.values]
    # Only an engine that leaves a limit to vLLM too can act as one that does.
    limits = {name: space.values[name] for name in tuned if trial.command.get(name) is not None}
    baseline = study.spec.baseline
    serves = any(each.command.key == baseline.key and each.serves(trial.command) for each in study.launches)
    if len(limits) < len(tuned) and serves and not ruled_out(study, baseline, trial.load):
        return space.trial({}, trial.load)
    hosts = [space.trial(trial.settings | each, trial.load) for each in every_setting(limits)]
    if _is_near_a_limit(study):
        proven = {each.command.key for each in study.launches if each.start_s}
        hosts = [host for host in hosts if host.command.key in proven]
    for host in reversed(hosts):
        covers = all((host.command.number(name) or 0) >= (trial.command.number(name) or 0) for name in limits)
        is_as_safe = space.chance_to_run(host.command) >= space.chance_to_run(trial.command)
        if covers and is_as_safe and not (space.why_not(host) or space.is_blamed(host.command, host.load)):
            return host
    return trial


def _cache_is_short(study: Study, attempt: Attempt) -> bool:
    """Then each limit on tokens needs a launch of its own, since that limit decides the cache's size."""
    has_been = any(trial.failure and trial.failure.cause == "small cache" for trial in study.trials)
    return has_been or may_fill_cache(study, attempt)


def _is_near_a_limit(study: Study) -> bool:
    """Then it is not probed further just to save a launch."""
    for trial in study.trials:
        if (failure := trial.failure) and not study.is_forgiven(trial):
            did_not_start = failure.state == "failed" and failure.at_start and not trial.baseline
            if did_not_start or failure.state == "unsafe" or failure.cause == "neighbour":
                return True
    return False
