"""Any other trace of lengths: `input_tokens` and `output_tokens`."""

from autotune.workload.formats.common import OUTPUT_NAMES, model_of, trace_row
from autotune.workload.row import Draft, Format, Row

_INPUT_NAMES = ("input_tokens", "prompt_tokens", "input_len", "prompt_len")


def read(row: Row) -> Draft:
    draft = trace_row(row, _INPUT_NAMES, OUTPUT_NAMES)
    draft.model = model_of(row)
    return draft


FORMAT = Format("lengths", (_INPUT_NAMES,), read)
