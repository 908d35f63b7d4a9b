"""What `autotune watch --out` makes up from a server's metrics."""

from autotune.workload.formats import lengths
from autotune.workload.row import Draft, Format, Row
from autotune.workload.sessions.marks import FINE_BLOCK_TOKENS, block_ids

LINE_START = '{"approximate": true'
NOTICE = (
    "The workload is approximate: it was made up from metrics, and has no real text, sessions or brief bursts. "
    "`autotune record` gives a true one."
)


def read(row: Row) -> Draft:
    draft = lengths.read(row)
    shared = min(row.tokens("shared_tokens") or 0, draft.input_tokens or 0)
    draft.prefix_blocks, draft.block_tokens = tuple(block_ids("shared", 0, shared)), FINE_BLOCK_TOKENS
    draft.notices = (NOTICE,)
    return draft


FORMAT = Format("approximate", (("approximate",), ("shared_tokens",), ("input_tokens",)), read)
