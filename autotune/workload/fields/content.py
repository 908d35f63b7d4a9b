"""Reading a row whose content lies where its format does not look."""

import shlex
from contextlib import suppress

from autotune.workload.fields import guesses, paths
from autotune.workload.fields.roles import Source, Sources, option
from autotune.workload.formats import batch, chat, lengths, plain, sharegpt
from autotune.workload.jsontext import structure
from autotune.workload.row import Broken, Format, NoRequest, Row, listing, quote

_FAILED = ("error", "failure", "failed", "timeout", "cancelled", "canceled")
_STATUS_NAMES = ("status", "level", "status_code", "http_status")


def rewritten(row: Row, role: str, sources: Sources) -> tuple[Format, Row]:
    """A format, and the row with this role's value under the name that the format knows."""
    _require_success(row)
    path = sources[role].path
    value = paths.look_up(row, path)
    if value is paths.MISSING:
        raise Broken(
            f"it has no {quote(path)}, which --field names; its fields are {listing(row.fields)}", way_out(row)
        )
    if value is None:
        raise NoRequest(f"{quote(path)} is empty")
    if role == "prompt":
        return plain.FORMAT, row.changed({"prompt": value, "text": None})
    if role == "input_tokens":
        output = paths.look_up(row, sources["output_tokens"].path) if "output_tokens" in sources else None
        stated = {} if output in (None, paths.MISSING) else {"output_tokens": output}
        return lengths.FORMAT, row.changed({"input_tokens": value, **stated})
    if role == "request":
        body = structure(Row({path: value}), path, dict)
        return (
            (chat.FORMAT, row.changed(body))
            if Row(body).has("messages")
            else (batch.FORMAT, row.changed({"body": body}))
        )
    turns = structure(Row({path: value}), path, list)
    if turns and isinstance(turns[0], dict) and "from" in turns[0]:
        return sharegpt.FORMAT, row.changed({"conversations": turns})
    return chat.FORMAT, row.changed({"messages": turns, "conversation": None})


def _require_success(row: Row) -> None:
    """Logs hold failed calls too."""
    for name in _STATUS_NAMES:
        status = str(row.get(name)).strip().lower()
        if status in _FAILED or (len(status) == 3 and status.isdecimal() and status >= "400"):
            raise NoRequest("the request failed")
    if row.get("error") and str(row.get("error")).strip().lower() not in ("false", "0", "none", "null"):
        raise NoRequest("the request failed")


def with_cure(error: Broken, row: Row) -> Broken:
    """The error of a row that its format refused, with the mapping under which it reads, if there is one."""
    for role, path in guesses.prompts(row, named_only=True)[:1]:
        with suppress(Broken, NoRequest):
            format, known = rewritten(row, role, {role: Source(path)})
            format.read(known)
            return type(error)(
                error.cause, f"{error.remedy} To send {quote(path)} as it is, pass {option(role, path)}."
            )
    return error


def way_out(row: Row) -> str:
    """The remedy for a row in which nothing was found to send."""
    name, value = max(row.fields.items(), key=lambda field: len(str(field[1])), default=("", ""))
    if not guesses.prompts(row) and isinstance(value, list) and value and isinstance(value[0], dict):
        return f"If {quote(name)} holds the rows, save that list alone."
    if not (found := guesses.remedy(row)):
        return "Name the field that holds the prompt or its length, as in --field prompt=NAME or input_tokens=NAME."
    role, path = found
    if role == "prompt":
        template = shlex.quote("{" + path[:200] + "}")
        return (
            f"If {quote(path)} is the prompt, pass {option(role, path)}, or add words to it with --template {template}."
        )
    held = {"request": "the request", "messages": "the chat", "input_tokens": "the prompt's length in tokens"}[role]
    return f"If {quote(path)} is {held}, pass {option(role, path)}."
