"""What earlier failures rule out."""

from collections import Counter
from collections.abc import Sequence

from autotune.engine.command import ServeCommand, same
from autotune.store.records import Trial
from autotune.units import MIB

# More of any of these takes more memory.
_DEMANDS = {
    "api-server-count",
    "cpu-offload-gb",
    "gpu-memory-utilization",
    "kv-cache-memory-bytes",
    "kv-offloading-size",
    "max-cudagraph-capture-size",
    "max-num-batched-tokens",
    "max-num-seqs",
    "mm-processor-cache-gb",
}
# These take none. Of any other flag nothing is known, so only the same value is as demanding.
_HARMLESS = {
    "long-prefill-token-threshold",
    "scheduling-policy",
    "stream-interval",
    "prefix-caching-hash-algo",
}
# The highest default that any vLLM gives these, which stands in where a failed command left them unset.
_HIGHEST_DEFAULT = {"max-num-seqs": 1024, "max-num-batched-tokens": 16384}
# Other programs move the available memory by this much all the time.
_NOISE = 256 * MIB


def as_demanding(command: ServeCommand, other: ServeCommand) -> bool:
    """Whether the command surely takes at least as much memory as the other."""
    if command.env != other.env:
        return False
    for name in {flag.subject for flag in command.flags + other.flags} - _HARMLESS:
        mine, theirs = command.number(name), other.number(name) or _HIGHEST_DEFAULT.get(name)
        if name in _DEMANDS and mine is not None and theirs is not None:
            if mine < theirs:
                return False
        elif not same(command.get(name), other.get(name)):
            return False
    return True


def ruled_out(command: ServeCommand, load: float, trials: Sequence[Trial]) -> str | None:
    """Why this is not worth a launch, given the trials so far."""
    for trial in trials:
        outcome = trial.outcome
        if outcome.state not in ("unsafe", "failed"):
            continue
        if (bound := outcome.bound) and (value := command.number(bound.flag)) is not None:
            beyond = value > (bound.high or value) or value < (bound.low or value)
            if beyond:
                return f"Trial {trial.number} showed that {bound.flag} cannot be {value}."
        if not (outcome.at_start or load >= trial.load):
            continue
        when = "at start-up" if outcome.at_start else f"at load {trial.load:g}"
        if outcome.state == "unsafe" and as_demanding(command, trial.command):
            return f"It needs at least as much memory as trial {trial.number}, which was unsafe {when}."
        if outcome.metrics is None and command.key == trial.command.key:
            return f"The engine failed with these settings {when}, in trial {trial.number}."
    return None


def common_failure(trials: Sequence[Trial]) -> str | None:
    """The failure that other settings evidently do not cure, if nothing has worked so far."""
    if any(trial.outcome.state == "complete" for trial in trials):
        return None
    failures = {(trial.outcome.reason or "", trial.command.key) for trial in trials if trial.outcome.state == "failed"}
    for reason, settings in Counter(reason for reason, _ in failures).items():
        # A request that the server rejects is rejected whatever the batch limits are.
        if settings >= (2 if "failed: HTTP 400" in reason else 5):
            return reason
    return None


def headroom_runs_out(steps: Sequence[tuple[float, int]], load: float, floor: int) -> int | None:
    """The memory that would be left at this load, if that is below the floor.

    `steps` are the loads of one launch so far, each with the lowest available memory; load 0 is idle.
    """
    if len(steps) < 2 or load <= steps[-1][0] or steps[-1][0] <= steps[-2][0]:
        return None
    (earlier, before), (last, lowest) = steps[-2:]
    if before - lowest < _NOISE:
        return None
    # Part of any fall is paid only once, so it is not extrapolated far.
    ahead = min((load - last) / (last - earlier), 4)
    expected = int(lowest - (before - lowest) * ahead)
    return expected if expected < floor else None
