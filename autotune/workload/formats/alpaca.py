"""Alpaca: an `instruction`, an `input` that is often empty, and the `output`."""

from autotune.workload.formats.common import complete
from autotune.workload.messages import single_turn
from autotune.workload.row import Draft, Format, Row


def read(row: Row) -> Draft:
    parts = (row.text("instruction"), row.text("input", "context"))
    answer = row.get("output", "response")
    draft = Draft(
        messages=single_turn(row, "\n\n".join(part for part in parts if part.strip())),
        answer={"role": "assistant", "content": answer} if isinstance(answer, str) else None,
    )
    return complete(draft, row)


FORMAT = Format("alpaca", (("instruction",),), read)
