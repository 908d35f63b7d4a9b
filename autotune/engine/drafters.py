"""The speculative configs that are valid here: the model's own head, n-grams, and the drafters that the user names."""

import json

from autotune.engine.command import UNSET, Value
from autotune.engine.features import drafts_by_batch_size
from autotune.engine.offers import ASYNC
from autotune.engine.rules import speculates
from autotune.engine.situation import Situation
from autotune.engine.speculation import (
    SHORTHANDS,
    SPECULATION,
    at_depths,
    config_of,
    drafter_of,
    own_revision,
    tapering,
)

_HEAD = {"method": "mtp"}
_HEAD_DEPTHS, _DRAFTER_DEPTHS = range(1, 6), (2, 4, 7)


def ngram(s: Situation) -> list[Value] | str:
    if not s.real_text:
        return "it can be judged only on real text with natural answer lengths"
    if speculates(s.baseline):
        return "the command speculates already"
    if s.hybrid or s.baseline.get(ASYNC) or (s.baseline.number("pipeline-parallel-size") or 1) > 1:
        return "it does not go with a hybrid model, --async-scheduling or pipeline parallelism"
    if refusal := s.why_no_drafting:
        return refusal
    drafts = ({"method": "ngram", "num_speculative_tokens": tokens, "prompt_lookup_max": 4} for tokens in (3, 6))
    return [json.dumps(each, separators=(",", ":")) for each in drafts]


def drafters(s: Situation) -> tuple[list[Value], list[str]]:
    """The configs to try, and why others are not."""
    if refusal := s.why_no_drafting:
        return [], [refusal]
    named = named_drafters(s)
    if speculates(s.baseline):
        own = drafter_of(s.baseline)
        if not own or s.baseline.get(SPECULATION) is None or s.sets(*SHORTHANDS):
            return [], [f"its depth is tuned only if the command gives --{SPECULATION} as one JSON value"]
        step = (s.shape and s.shape.draft_layers) or 1
        depths = [
            depth for depth in sorted({*_HEAD_DEPTHS, 2 * own.depth}) if depth != own.depth and _suits(depth, step)
        ]
        config = config_of(s.baseline)
        return [UNSET, *at_depths(config | own_revision(config, s.baseline), depths), *named], []
    head, lookup = _own_head(s), ngram(s)
    offers = {"the model's own head": head, "n-gram drafting": lookup}
    reasons = [f"{what}, since {offer}" for what, offer in offers.items() if isinstance(offer, str)]
    return [*(each for offer in offers.values() if not isinstance(offer, str) for each in offer), *named], reasons


def named_drafters(s: Situation) -> list[Value]:
    return [each for model in s.drafters for each in at_depths({"model": model}, _DRAFTER_DEPTHS)]


def _own_head(s: Situation) -> list[Value] | str:
    if not s.shape:
        return "its config cannot be read"
    if not s.shape.draft_layers:
        return "this checkpoint has no MTP head"
    if (s.baseline.number("pipeline-parallel-size") or 1) > 1:
        return "it does not go with pipeline parallelism"
    depths = [depth for depth in _HEAD_DEPTHS if _suits(depth, s.shape.draft_layers)]
    # Under a concurrency the batch is steady, and one depth suits it.
    tapers = s.even_batch and drafts_by_batch_size(s.flags) and not s.sets("data-parallel-size")
    config = _HEAD | own_revision(_HEAD, s.baseline)
    return [*at_depths(config, depths), *([tapering(config, depths, s.even_batch)] if tapers else [])]


def _suits(depth: int, layers: int) -> bool:
    return depth <= layers or depth % layers == 0
