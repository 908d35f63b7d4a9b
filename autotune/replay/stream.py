"""Follows one streamed answer, byte by byte as it arrives."""

import contextlib
import json
from array import array
from typing import Any

_OUTPUT = ("content", "reasoning", "reasoning_content", "tool_calls", "refusal")
_LONGEST_ERROR = 300
# In characters: a part of a text is a quotation from this length on, and a whole text from the shorter one.
_QUOTE, _SHORTEST_TEXT = 16, 4
# In characters: a first chunk this long is seldom one token.
_LONG_CHUNK = 12


class Stream:
    """Chunks are not tokens, so counts come from the usage that the server reports."""

    def __init__(self) -> None:
        self.stamps = array("d")
        """When each chunk of output arrived."""
        self.finish_reason: str | None = None
        self.error: str | None = None
        self._unread = b""
        self._first_chunk = 0
        self._usage: dict[str, int] | None = None
        self._running_usage: bytes | None = None

    @property
    def usage(self) -> dict[str, int] | None:
        """The latest counts. Any thread may ask."""
        if line := self._running_usage:
            with contextlib.suppress(ValueError, TypeError, AttributeError):
                return _counts(json.loads(line[5:])) or self._usage
        return self._usage

    @property
    def was_held_back(self) -> bool:
        """Whether many tokens came in the first chunk, which makes the first look late and the others quick."""
        tokens = (self.usage or {}).get("completion_tokens", 0)
        # Speculation also sends fewer chunks than tokens, but its first token comes alone.
        return tokens - len(self.stamps) >= max(8, tokens / 4) and self._first_chunk >= _LONG_CHUNK

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if not line:
                continue
            # Most chunks only continue the answer, and need no parsing. Text cannot hold these bare quotes.
            if self.stamps and b'"finish_reason":null' in line:
                self.stamps.append(now)
                if b'"usage"' in line:
                    self._running_usage = line
            elif line.startswith(b"data:") and not line.rstrip().endswith(b"[DONE]"):
                try:
                    self._take(json.loads(line[5:].decode()), now)
                except (ValueError, TypeError, AttributeError, KeyError):
                    self.error = "the stream held an event that is no chunk"

    def _take(self, event: dict[str, Any], now: float) -> None:
        if counts := _counts(event):
            self._usage, self._running_usage = counts, None
        if choices := event.get("choices"):
            choice = choices[0]
            finished = choice.get("finish_reason")
            self.finish_reason = finished or self.finish_reason
            # The role chunk is no output. An answer of special tokens alone has no text until it ends.
            output = choice.get("text") or next(filter(None, map((choice.get("delta") or {}).get, _OUTPUT)), "")
            if not self.stamps:
                self._first_chunk = len(str(output))
            if self.stamps or finished or output:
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
        if (usage := self.usage) is None:
            return "the stream ended with no usage"
        if expected and usage["completion_tokens"] < expected:
            cause = "the server ignores `ignore_eos`" if self.finish_reason == "stop" else "the server caps its length"
            return f"the answer came back short, with {usage['completion_tokens']} of {expected} tokens: {cause}"
        return None


def _counts(event: dict[str, Any]) -> dict[str, int] | None:
    usage = event.get("usage")
    return {key: int(usage.get(key) or 0) for key in ("prompt_tokens", "completion_tokens")} if usage else None


def error_text(body: object) -> str:
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return " ".join(str(body).split())


def redact(message: str, body: dict[str, Any], api_key: str | None) -> str:
    """Servers quote requests in their errors, and errors are stored. So the message stops where it quotes."""
    message = message.replace(api_key, "***") if api_key else message
    texts = [" ".join(text.split()) for text in _strings([body.get(key) for key in ("messages", "prompt", "tools")])]
    whole = " ".join(texts)
    quotes = [message.find(text) for text in texts if len(text) >= _SHORTEST_TEXT and text in message]
    starts = range(min(_LONGEST_ERROR, len(message) - _QUOTE + 1))
    quotes += [start for start in starts if message[start : start + _QUOTE] in whole]
    end = min([*quotes, _LONGEST_ERROR])
    return message[:end] + "..." if end < len(message) else message


def _strings(value: object) -> list[str]:
    if isinstance(value, dict):
        value = [inner for key, inner in value.items() if key not in ("role", "type")]
    if isinstance(value, list):
        return [text for inner in value for text in _strings(inner)]
    return [value] if isinstance(value, str) else []
