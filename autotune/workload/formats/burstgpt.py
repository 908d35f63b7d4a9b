"""BurstGPT: seconds and two lengths. Its `Model` names a hosted service, so it is not kept."""

from autotune.workload.formats.common import trace_row
from autotune.workload.row import Draft, Format, Row


def read(row: Row) -> Draft:
    draft = trace_row(row, ("Request tokens",), ("Response tokens",))
    draft.time_unit = draft.time_unit or "s"
    return draft


FORMAT = Format("burstgpt", (("Request tokens",),), read)
