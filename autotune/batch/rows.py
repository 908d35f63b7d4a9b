"""The request that each row of a job sends, and what its answer says."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from autotune.core.spec import Spec
from autotune.workload import FileRow, Request, Workload
from autotune.workload.jsontext import unpacked
from autotune.workload.params import BOUNDS
from autotune.workload.row import Row as Fields

Json = dict[str, Any]

# A line of Batch input may go to these, and to nothing that would change the server. Each has its name for a bound.
_BOUND_AT = {
    "/v1/chat/completions": "max_tokens",
    "/v1/completions": "max_tokens",
    "/v1/responses": "max_output_tokens",
    "/v1/embeddings": None,
}


@dataclass(eq=False)
class Row:
    number: int
    line: int
    custom_id: str
    request: Request | None = None
    problem: str = ""
    """Why it cannot be sent."""
    path: str = ""
    body: Json = field(default_factory=dict)
    """Without its model, which only a running server can settle."""
    model: str | None = None
    our_bound: str | None = None
    """The key of its bound, if that is --max-tokens."""
    digest: str = ""
    """Of all that it asks."""

    tries: int = 0
    """How often a healthy engine has dropped it."""
    crashes: int = 0
    """How often the engine was lost with it in flight."""


class Answer(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[Json]
    finish_reason: str


def rows_of(workload: Workload, spec: Spec, limit: int | None = None) -> Iterator[Row]:
    options = workload.options
    is_reworded = bool(options.template or options.system or options.extra_body or options.fields)
    for each in islice(workload.file_rows(), limit):
        row = Row(each.number, each.line, custom_id_of(each), each.request)
        if not is_reworded and (call := _as_written(each)):
            row.path, row.body, row.model = call
        elif each.request and each.request.input_tokens is None:
            row.path, row.body, row.model = _as_read(each.request)
        else:
            row.problem = each.problem or "it has a length in place of its text"
        if not row.problem:
            _apply_options(row, spec)
        asked = json.dumps([row.custom_id, row.path, row.body, row.model], sort_keys=True, default=str)
        row.digest = hashlib.blake2b(asked.encode(), digest_size=8).hexdigest()
        yield row


def custom_id_of(row: FileRow) -> str:
    own = Fields(row.fields).get("custom_id", "id")
    return str(own if isinstance(own, str | int | float) else row.number)


def _as_written(row: FileRow) -> tuple[str, Json, str | None] | None:
    """For a line of Batch input."""
    fields = Fields(row.fields)
    path, body = fields.get("url"), unpacked(fields.get("body"))
    if not (isinstance(path, str) and path in _BOUND_AT and isinstance(body, dict)):
        return None
    kept = {name: value for name, value in body.items() if name not in ("model", "stream", "stream_options")}
    return path, kept, model if isinstance(model := body.get("model"), str) else None


def _as_read(request: Request) -> tuple[str, Json, str | None]:
    body = request.params | ({"max_tokens": request.max_tokens} if request.max_tokens else {})
    if request.messages is not None:
        return "/v1/chat/completions", {"messages": request.messages} | body, request.model
    # With no word of it, that endpoint would end the answer after 16 tokens.
    return "/v1/completions", {"prompt": request.prompt, "max_tokens": None} | body, request.model


def _apply_options(row: Row, spec: Spec) -> None:
    if not (usual := _BOUND_AT[row.path]):
        return
    if spec.temperature is not None:
        row.body["temperature"] = spec.temperature
    key = next((name for name in BOUNDS if row.body.get(name)), usual)
    own = row.body.get(key)
    if spec.max_tokens and not (isinstance(own, int) and own <= spec.max_tokens):
        row.body[key], row.our_bound = spec.max_tokens, key


def answer_in(body: Json) -> Answer:
    """Of several choices the first, unless another did not end by itself."""
    if choices := body.get("choices"):
        message = choices[0].get("message") or {"content": choices[0].get("text")}
        reasons = [each.get("finish_reason") or "" for each in choices]
        reason = next((each for each in reasons if each in ("abort", "error", "length")), reasons[0])
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        return Answer(message.get("content") or "", reasoning or "", message.get("tool_calls") or [], reason)
    items = body.get("output") or []

    def texts(kind: str) -> str:
        parts = (part for each in items if each.get("type") == kind for part in each.get("content") or ())
        return "".join(part.get("text") or "" for part in parts)

    calls = [each for each in items if each.get("type") == "function_call"]
    reason = {"completed": "stop", "incomplete": "length", "failed": "error"}.get(body.get("status", ""), "")
    return Answer(texts("message"), texts("reasoning"), calls, reason)


def tokens_in(body: Json) -> tuple[int, int]:
    """Of the prompt, and of all answers."""
    usage = body.get("usage") or {}
    return (
        int(usage.get("prompt_tokens") or usage.get("input_tokens") or 0),
        int(usage.get("completion_tokens") or usage.get("output_tokens") or 0),
    )
