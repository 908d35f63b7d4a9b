"""Mooncake's traces: lengths, times in milliseconds, and an id for each block of the prompt."""

from autotune.workload.formats.common import OUTPUT_NAMES, block_ids_of, trace_row
from autotune.workload.request import BLOCK_TOKENS
from autotune.workload.row import Draft, Format, Row


def read(row: Row) -> Draft:
    draft = trace_row(row, ("input_length",), OUTPUT_NAMES)
    draft.time_unit = draft.time_unit or "ms"
    draft.block_tokens = row.tokens("block_size") or BLOCK_TOKENS
    draft.prefix_blocks = block_ids_of(row, draft.input_tokens or 0, draft.block_tokens)
    return draft


FORMAT = Format("mooncake", (("input_length",),), read)
