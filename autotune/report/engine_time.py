"""Where the engine's time went."""

from collections import defaultdict

from autotune.core.measurement import Measurement
from autotune.core.study import Study

_STARTING, _NEVER_READY, _REST = "starting the engine", "launches that never got ready", "warming up and stopping"
_TRIALS, _JOB, _NO_RESULT = "trials", "the rest of the job", "measurements without a result"
_CHECKS = {"round": "confirmation rounds", "burst": "bursts", "headroom": "long replays", "answers": "the quality gate"}


def engine_time(study: Study) -> dict[str, float]:
    """Seconds by use, the largest first. They add up to the study's engine time."""
    served: dict[int | None, list[Measurement]] = defaultdict(list)
    for each in (*study.trials, *(check for check in study.checks if not study.is_a_trial_too(check))):
        served[each.launch].append(each)
    spent: dict[str, float] = defaultdict(float)
    for launch in study.launches:
        parts = [(_STARTING, launch.start_s or 0)]
        parts += [(_use(each), each.observed.metrics.duration_s) for each in served[launch.number] if each.observed]
        got_ready = launch.start_s is not None or launch.loaded or len(parts) > 1
        # A launch that was killed has only the length of its last heartbeat.
        left = launch.seconds
        for use, seconds in parts:
            spent[use] += min(seconds, left)
            left -= min(seconds, left)
        was_cut_off = any(each.failure and not each.observed for each in served[launch.number])
        rest = _JOB if study.spec.job and launch.purpose == "search" else _NO_RESULT if was_cut_off else _REST
        spent[rest if got_ready else _NEVER_READY] += left
    return {use: seconds for use, seconds in sorted(spent.items(), key=lambda item: -item[1]) if seconds > 0}


def _use(measurement: Measurement) -> str:
    return _NO_RESULT if measurement.failure else _CHECKS.get(measurement.purpose, _TRIALS)
