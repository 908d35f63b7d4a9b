"""vLLM's `--speculative-config`: who drafts, and how many tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autotune.engine.command import ServeCommand

SPECULATION = "speculative-config"
_DEPTH, _SCHEDULE = "num_speculative_tokens", "num_speculative_tokens_per_batch_size"


@dataclass(frozen=True)
class Drafter:
    name: str
    """The model, or else the method. Drafters of one name are accepted alike, whatever their depth."""
    depth: int
    tapers_from: int | None = None
    """The batch beyond which it drafts less, if its depth follows the load."""

    @property
    def looks_up(self) -> bool:
        """Whether it finds its drafts in the text, and runs no model."""
        return self.name.startswith(("ngram", "suffix"))


def config_of(command: ServeCommand) -> dict[str, Any]:
    """Given whole or key by key. Empty if the command does not speculate, or its JSON is hidden as a secret."""
    config: dict[str, Any] = {}
    for flag in command.flags:
        name, _, key = flag.name.partition(".")
        if name == SPECULATION and flag.values and not command.secret_in(flag.values[0]):
            given = {key: flag.values[0]} if key else json.loads(flag.values[0])
            config |= given if isinstance(given, dict) else {}
    return config


def drafter_of(command: ServeCommand) -> Drafter | None:
    if not (config := config_of(command)):
        return None
    depth, schedule = str(config.get(_DEPTH, 1)), config.get(_SCHEDULE)
    tapers_from = schedule[0][1] if schedule and isinstance(schedule, list) else None
    return Drafter(
        str(config.get("model") or config.get("method")), int(depth) if depth.isdecimal() else 1, tapers_from
    )


def at_depths(config: dict[str, Any], depths: Sequence[int]) -> list[str]:
    fixed = {key: value for key, value in config.items() if key != _SCHEDULE}
    return [_compact(fixed | {_DEPTH: depth}) for depth in depths]


def tapering(config: dict[str, Any], depths: Sequence[int], even_batch: float) -> str:
    """Deep drafts for a small batch, and none past `even_batch`, whose tokens cost as much as the rest of a step."""
    deep, small = depths[len(depths) // 2], max(1, round(even_batch / 4))
    large = max(small + 1, round(even_batch))
    schedule = [[1, small, deep], [small + 1, large, depths[0]], [large + 1, max(large + 1, 4096), 0]]
    return _compact(config | {_DEPTH: deep, _SCHEDULE: schedule})


def fakes_acceptance(command: ServeCommand) -> bool:
    return config_of(command).get("rejection_sample_method") == "synthetic"


def _compact(config: dict[str, Any]) -> str:
    return json.dumps(config, separators=(",", ":"))
