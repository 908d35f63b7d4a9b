"""Reading a server's token counts from an answer on its way to the client."""

import json
import re
from typing import Any

from autotune.workload.recorder.journal import Call
from autotune.workload.row import MAX_TOKENS

_EVENT = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")
_TELLING = re.compile(rb'"usage"\s*:\s*\{|"error"\s*:\s*[{"]|"(?:type|object)"\s*:\s*"error"')
"""Quotes inside generated text are escaped, so only events that hold these fields are parsed."""
_FINISH = re.compile(rb'"finish_reason"\s*:\s*"')
_DONE = re.compile(rb'^data: ?\[DONE\]|"type"\s*:\s*"response\.(?:completed|incomplete|failed)"', re.MULTILINE)


def asking_for_usage(body: dict[str, Any]) -> dict[str, Any] | None:
    """The body with a request for token counts, if its stream would otherwise end without them."""
    options = body.get("stream_options") or {}
    if body.get("stream") is not True or not isinstance(options, dict) or options.get("include_usage"):
        return None
    # That option is idle without `include_usage`, and would now put counts in every chunk.
    options = {name: value for name, value in options.items() if name != "continuous_usage_stats"}
    return {**body, "stream_options": {**options, "include_usage": True}}


def note_answer(call: Call, answer: bytes) -> dict[str, Any]:
    """Takes the counts, or the fact of an error, from a whole answer or one event's data."""
    try:
        fields = json.loads(answer)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(fields, dict):
        return {}
    inner = fields["response"] if isinstance(fields.get("response"), dict) else fields
    if inner.get("error") or "error" in (fields.get("type"), fields.get("object")):
        call.error = call.error or "an error inside the answer"
    if isinstance(usage := inner.get("usage"), dict):
        call.input_tokens = _count(usage.get("prompt_tokens", usage.get("input_tokens")))
        call.output_tokens = _count(usage.get("completion_tokens", usage.get("output_tokens")))
    return fields


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= MAX_TOKENS else None


class StreamTap:
    """Watches server-sent events. If only the recorder asked for the counts, it hides them again."""

    def __init__(self, call: Call, *, hide_usage: bool) -> None:
        self.done = False
        self._call, self._hide_usage = call, hide_usage
        self._partial = b""
        self._finish = b""

    def feed(self, chunk: bytes) -> bytes:
        """The bytes to send on now."""
        *events, self._partial = _EVENT.split(self._partial + chunk)
        passed = b"".join(map(self._event, events))
        return passed if self._hide_usage else chunk

    def flush(self) -> bytes:
        rest, self._partial = self._partial, b""
        passed = self._event(rest) + self._finish
        self._finish = b""
        return passed if self._hide_usage else b""

    def _event(self, event: bytes) -> bytes:
        fields = note_answer(self._call, event.partition(b"data:")[2]) if _TELLING.search(event) else {}
        self.done = self.done or bool(_DONE.search(event))
        held, self._finish = self._finish, b""
        if fields.get("usage") and not fields.get("choices"):
            return _with_fingerprint(held, fields.get("system_fingerprint"))
        if _FINISH.search(event):
            self._finish = event
            return held
        return held + event


def _with_fingerprint(event: bytes, fingerprint: object) -> bytes:
    """vLLM puts its fingerprint on a stream's last chunk, so it moves back when the counts are hidden."""
    if not fingerprint or b'"system_fingerprint"' in event or b"}" not in event:
        return event
    start, _, end = event.rpartition(b"}")
    return b'%s,"system_fingerprint":%s}%s' % (start, json.dumps(fingerprint).encode(), end)
