"""Follows one streamed answer, byte by byte as it arrives."""

import json
from array import array
from typing import Any

_OUTPUT = ("content", "reasoning", "reasoning_content", "tool_calls", "refusal")


class Stream:
    """Chunks are not tokens, so counts come from the usage that the server reports."""

    def __init__(self) -> None:
        self.stamps = array("d")
        """When each chunk of output arrived."""
        self.finish_reason: str | None = None
        self.usage: dict[str, Any] | None = None
        self.error: str | None = None
        self._unread = b""

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]"):
                try:
                    self._take(json.loads(line[5:].decode()), now)
                except (ValueError, TypeError, AttributeError, KeyError):
                    self.error = "the stream held an event that is no chunk"

    def _take(self, event: dict[str, Any], now: float) -> None:
        if usage := event.get("usage"):
            self.usage = {key: int(usage.get(key) or 0) for key in ("prompt_tokens", "completion_tokens")}
        if choices := event.get("choices"):
            choice = choices[0]
            finished = choice.get("finish_reason")
            self.finish_reason = finished or self.finish_reason
            # The role chunk is no output. An answer of special tokens alone has no text until it ends.
            if self.stamps or finished or choice.get("text") or any(map((choice.get("delta") or {}).get, _OUTPUT)):
                self.stamps.append(now)
        elif event.get("error") or event.get("object") == "error":
            self.error = f"error in the stream: {error_text(event)}"

    def verdict(self, expected: int | None) -> str | None:
        """What is wrong with the finished stream, if anything."""
        if self.error:
            return self.error
        if self.finish_reason is None:
            return "the stream ended with no finish reason"
        if self.finish_reason in ("error", "abort"):
            return f"the server ended the answer with {self.finish_reason!r}"
        if self.usage is None:
            return "the stream ended with no usage"
        if expected and self.usage["completion_tokens"] < expected:
            return f"the answer came back short, with {self.usage['completion_tokens']} of {expected} tokens"
        return None


def error_text(body: object) -> str:
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return " ".join(str(body).split())[:300]


def without_prompt(message: str, body: dict[str, Any]) -> str:
    """Servers quote requests in their errors, and errors are stored. So the message stops where it quotes."""
    text = " ".join(" ".join(_strings([body.get("messages"), body.get("prompt"), body.get("tools")])).split())
    width = max(4, min(16, len(text)))
    for start in range(len(message) - width + 1):
        if message[start : start + width] in text:
            return message[:start] + "..."
    return message


def _strings(value: object) -> list[str]:
    if isinstance(value, dict):
        value = [inner for key, inner in value.items() if key not in ("role", "type")]
    if isinstance(value, list):
        return [text for inner in value for text in _strings(inner)]
    return [value] if isinstance(value, str) else []
