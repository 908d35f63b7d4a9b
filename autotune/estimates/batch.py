"""How many requests a command runs at once: by its limits, and by its KV cache as far as launches have shown that."""

from dataclasses import replace

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.kv_cache import CacheNeed
from autotune.engine.live import LIVE_FLAGS, SEQS, TOKENS, USUAL_LIMITS, BatchLimits
from autotune.engine.rules import DATA
from autotune.engine.speculation import SPECULATION, drafter_of

# Each token of a step's budget needs memory for activations, which is about this many tokens of KV cache.
_ACTIVATION = 1.5
# A smaller batch says too little of what a request takes.
_TELLING_BATCH = 8
NEARLY_FULL = 0.8
"""Of the KV cache."""


def family(command: ServeCommand) -> str:
    """Equal for commands that differ only in their batch limits, and whose steps therefore cost the same."""
    return command.without(*LIVE_FLAGS).key


def engine_kind(command: ServeCommand) -> str:
    """Equal for commands that one engine model serves: it knows the batch limits, and drafting."""
    return family(command.without(SPECULATION))


def need_of(study: Study, command: ServeCommand) -> CacheNeed:
    """A recurrent state is kept for each draft too."""
    assert study.work
    ours, theirs = (
        1 + (drafter.depth if (drafter := drafter_of(each)) else 0) for each in (command, study.spec.baseline)
    )
    return replace(study.work.need, state=study.work.need.state * ours / theirs)


def limits_of(study: Study, command: ServeCommand) -> BatchLimits:
    """Those that the command leaves to the engine are what a launch resolved them to."""

    def limit(name: str) -> int:
        if (given := command.number(name)) is not None:
            return int(given)
        left = (each.limits for each in study.launches if each.limits and each.command.get(name) is None)
        return next(left, USUAL_LIMITS)[name]

    limits = {name: limit(name) for name in LIVE_FLAGS}
    return limits | {SEQS: min(limits[SEQS], limits[TOKENS])}


def most_sequences(study: Study, command: ServeCommand) -> int:
    return limits_of(study, command)[SEQS] * int(command.number(DATA) or 1)


def cached_share(study: Study, command: ServeCommand) -> float:
    """Of the prompts' tokens."""
    return study.work.prefix_sharing if study.work and command.get("enable-prefix-caching") is not False else 0


def cache_tokens(study: Study, command: ServeCommand) -> int | None:
    """The cache that the command's own launch would get."""
    sized = [each for each in study.launches if each.facts and each.facts.kv_tokens]
    kin = [each for each in sized if family(each.command) == family(command)]
    alike = [each for each in sized if engine_kind(each.command) == engine_kind(command)] or sized
    # Of one command the last launch counts, since a first one can get less.
    kin = kin or [each for each in alike if each.command.key == alike[0].command.key]
    sizes = {limits_of(study, each.command)[TOKENS]: _cache_of(each) for each in kin}
    if not sizes:
        return study.work.kv_tokens if study.work else None
    own, low, high = limits_of(study, command)[TOKENS], min(sizes), max(sizes)
    slope = max(0, (sizes[low] - sizes[high]) / (high - low)) if high > low else _ACTIVATION
    if command.get("kv-cache-memory-bytes"):
        slope = 0
    nearest = min(sizes, key=lambda tokens: abs(tokens - own))
    return max(sizes[nearest] // 2, round(sizes[nearest] - slope * (own - nearest)))


def request_cache(study: Study, command: ServeCommand) -> float:
    """What a running request takes of the cache: as the largest batch of a window has shown, or else by its lengths."""
    seen = [
        (
            (family(trial.command) == family(command), drafter_of(trial.command) == drafter_of(command)),
            use.peak_running,
            use.request_kv_use * _cache_of(study.launches[trial.launch]) / expected_request_cache(study, trial.command),
        )
        for trial in study.measured
        if trial.result.window and trial.launch is not None and (use := trial.result.engine) and use.request_kv_use
    ]
    telling = [(kinship, batch, excess) for kinship, batch, excess in seen if excess and batch >= _TELLING_BATCH]
    return (max(telling)[2] if telling else 1) * expected_request_cache(study, command)


def expected_request_cache(study: Study, command: ServeCommand) -> float:
    assert study.work
    means, need = study.work.means, need_of(study, command)
    own = means.running_prompt * (1 - cached_share(study, command)) + means.running_age
    return need.token * own + need.fixed(means.running_prompt + means.running_age)


def may_fill_cache(study: Study, attempt: Attempt) -> bool:
    """For a window at a concurrency. Elsewhere the batch is not known beforehand."""
    if not (study.work and study.work.window_s and not study.traffic.has_arrivals):
        return False
    size, batch = cache_tokens(study, attempt.command), min(attempt.load, most_sequences(study, attempt.command))
    return size is not None and batch * request_cache(study, attempt.command) > NEARLY_FULL * size


def _cache_of(launch: LaunchRecord) -> int:
    return (launch.facts and launch.facts.kv_tokens) or 0
