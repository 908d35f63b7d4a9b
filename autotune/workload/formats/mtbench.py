"""MT-Bench: `turns` of the user alone. Later ones need answers that the file lacks."""

from autotune.workload.formats.common import complete
from autotune.workload.jsontext import structure
from autotune.workload.messages import single_turn
from autotune.workload.row import Broken, Draft, Format, NoRequest, Row, describe


def read(row: Row) -> Draft:
    turns = structure(row, "turns", list)
    if not turns:
        raise NoRequest("the conversation is empty")
    first = Row(turns[0]).get("content") if isinstance(turns[0], dict) else turns[0]
    if not isinstance(first, str):
        raise Broken(f"the first of `turns` is {describe(turns[0])}, not text")
    return complete(Draft(messages=single_turn(row, first)), row)


FORMAT = Format("mt-bench", (("turns",),), read)
