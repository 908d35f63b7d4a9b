"""Azure's inference traces: a date and two lengths."""

from autotune.workload.formats.common import trace_row
from autotune.workload.row import Draft, Format, Row


def read(row: Row) -> Draft:
    return trace_row(row, ("ContextTokens",), ("GeneratedTokens",))


FORMAT = Format("azure", (("ContextTokens",),), read)
