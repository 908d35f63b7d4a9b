"""What `autotune record` writes: a call's time, lengths and, unless left out, its body."""

from autotune.workload.bodies import read_body
from autotune.workload.formats.common import model_of
from autotune.workload.jsontext import structure
from autotune.workload.row import Draft, Format, NoRequest, Row

LINE_START = '{"recorded_at"'
"""How the recorder begins each line, by which one that a kill cut short is known."""


def read(row: Row) -> Draft:
    if error := row.text("error"):
        raise NoRequest(f"the request failed: {error[:80]}")
    body = Row(structure(row, "body", dict))
    if body.fields:
        draft = read_body(row.text("url"), body)
    elif length := row.tokens("input_tokens"):
        draft = Draft(input_tokens=length, model=model_of(row))
    else:
        raise NoRequest("the server did not report its length")
    draft.output_tokens = row.tokens("output_tokens")
    draft.time, draft.time_unit = row.get("recorded_at"), "s"
    return draft


FORMAT = Format("recording", (("recorded_at",),), read)
