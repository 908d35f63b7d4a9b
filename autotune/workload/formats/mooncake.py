"""Mooncake's traces: lengths, times in milliseconds, and an id for each block of the prompt."""

from autotune.workload.formats.common import OUTPUT_NAMES, trace_row
from autotune.workload.jsontext import structure
from autotune.workload.request import BLOCK_TOKENS
from autotune.workload.row import Broken, Draft, Format, Row


def read(row: Row) -> Draft:
    draft = trace_row(row, ("input_length",), OUTPUT_NAMES)
    draft.time_unit = draft.time_unit or "ms"
    ids = structure(row, "hash_ids", list)
    if not all(type(number) is int for number in ids):
        ids = [_id(number) for number in ids]
    blocks = -(-(draft.input_tokens or 0) // BLOCK_TOKENS)
    if blocks and len(ids) > 4 * blocks + 4:
        raise Broken(
            f"it has {len(ids)} `hash_ids` for {draft.input_tokens} tokens, not one for every {BLOCK_TOKENS}",
            f"Keep one id for every {BLOCK_TOKENS} tokens, or remove `hash_ids`.",
        )
    draft.prefix_blocks = tuple(ids[:blocks])
    return draft


def _id(value: object) -> int:
    digits = str(value).removesuffix(".0")
    if not digits.isdecimal() or len(digits) > 80:
        raise Broken("`hash_ids` holds something other than whole numbers")
    return int(digits)


FORMAT = Format("mooncake", (("input_length",),), read)
