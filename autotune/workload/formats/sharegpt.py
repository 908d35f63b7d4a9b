"""ShareGPT: `conversations` of `from` and `value`."""

from autotune.workload import messages
from autotune.workload.formats.common import complete
from autotune.workload.jsontext import structure
from autotune.workload.request import Message
from autotune.workload.row import Draft, Format, Row, fold

_CALLS = ("functioncall", "toolcall")
_RESULTS = ("observation", "tool", "function", "functionresponse", "toolresponse")


def read(row: Row) -> Draft:
    turns = [_message(messages.turn_of(item)) for item in structure(row, "conversations", list)]
    turns = messages.with_system_prompt(row, turns)
    draft = complete(messages.cut_conversation(turns), row)
    # The model of a shared chat is the one that answered then, not the one to tune.
    draft.model = None
    return draft


def _message(turn: Row) -> Message:
    """Tool calls here are bare text with no ids, so they stay the text of their turn."""
    speaker = turn.get("from", "role")
    kind = fold(speaker) if isinstance(speaker, str) else None
    role = "assistant" if kind in _CALLS else "tool" if kind in _RESULTS else messages.role_of(speaker)
    message = {"role": role, "content": turn.text("value", "content")}
    return {**message, "tool_call_id": "call_0"} if role == "tool" else message


FORMAT = Format("sharegpt", (("conversations",),), read)
