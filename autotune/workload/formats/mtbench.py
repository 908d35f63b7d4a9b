"""`turns`, as MT-Bench and AIPerf have them: the user's side of a conversation. The request is the first."""

from autotune.workload import messages
from autotune.workload.formats.common import OUTPUT_NAMES, complete
from autotune.workload.jsontext import structure
from autotune.workload.request import Message
from autotune.workload.row import Broken, Draft, Format, NoRequest, Row, describe, listing

_TEXT_NAMES = ("content", "text", "prompt", "value")


def read(row: Row) -> Draft:
    turns = structure(row, "turns", list)
    if not turns:
        raise NoRequest("the conversation is empty")
    draft = complete(Draft(messages=messages.single_turn(row, _text(turns[0])), later=turns[1:]), row)
    if draft.output_tokens is None and isinstance(turns[0], dict):
        draft.output_tokens = Row(turns[0]).tokens(*OUTPUT_NAMES)
    return draft


def read_turn(item: object) -> tuple[Message, int | None, float | None]:
    """A later turn: its message, the length of its answer, and the seconds of thought before it."""
    turn = Row(item if isinstance(item, dict) else {})
    message = {"role": messages.role_of(turn.get("role", "from") or "user"), "content": _text(item)}
    think_s = turn.seconds("delay", unit="ms") if turn.has("delay") else turn.seconds("think_time")
    return message, turn.tokens(*OUTPUT_NAMES), think_s


def _text(item: object) -> str:
    text = Row(item).get(*_TEXT_NAMES) if isinstance(item, dict) else item
    if isinstance(text, str):
        return text
    if isinstance(item, dict):
        raise Broken(f"one of `turns` has no `text` or `content`; its fields are {listing(item)}")
    raise Broken(f"one of `turns` is {describe(item)}, not text")


FORMAT = Format("mt-bench", (("turns",),), read)
