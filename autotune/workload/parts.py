"""The parts of a message's content, as OpenAI's chat API has them. One that is not understood is refused."""

import json
from typing import Any

from autotune.workload.request import Message
from autotune.workload.row import Broken, Row, describe, fold, listing, quote

Part = dict[str, Any]

_MEDIA = ("image_url", "audio_url", "video_url", "input_audio", "image_embeds", "audio_embeds")
"""vLLM takes each of these under its own name."""
_TEXT_KINDS = ("", "text", "inputtext", "outputtext", "refusal")
_CALL_KINDS = ("tooluse", "toolcall", "functioncall")
_RESULT_KINDS = ("toolresult", "toolcallresponse", "functionresponse")
_THOUGHT_KINDS = ("thinking", "redactedthinking", "reasoning")
_URL_STARTS = ("http://", "https://", "data:")
_REMEDY = 'Write each part as {"type": "text", "text": ...} or {"type": "image_url", "image_url": {"url": ...}}.'


class UnknownPart(Broken):
    """A well-formed part of a kind that has no known form in a chat."""


def unfold(message: Message) -> list[Message]:
    """A message whose content is a list, with its tool calls as a field and its tool results as messages."""
    content: list[Part] = []
    calls: list[Part] = []
    results: list[Message] = []
    for part in map(_fields, message["content"]):
        kind = _kind(part)
        if kind in _CALL_KINDS:
            calls.append(_call(Row(part)))
        elif kind in _RESULT_KINDS:
            results.append(_result(Row(part)))
        elif kind not in _THOUGHT_KINDS or "text" in part:
            content.append(_content(part))
    if calls:
        return [*results, {**message, "content": content or "", "tool_calls": calls}]
    return [*results, {**message, "content": content}] if content or not results else results


def image(value: object) -> Part | None:
    """The part for an image's URL, or None for what a server could not fetch, such as a file's name."""
    url = value.get("url") if isinstance(value, dict) else value
    is_url = isinstance(url, str) and url.startswith(_URL_STARTS)
    return {"type": "image_url", "image_url": {"url": url}} if is_url else None


def _fields(part: object) -> Part:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise Broken(f"a part of a message's content is {describe(part)}, not an object", _REMEDY)
    return {name.lower(): value for name, value in part.items() if value is not None}


def _kind(part: Part) -> str:
    return fold(str(part.get("type", "")))


def _content(part: Part) -> Part:
    if "text" in part:
        if not isinstance(part["text"], str):
            raise Broken(f"the text of a content part is {describe(part['text'])}", _REMEDY)
        return part
    kind = _kind(part)
    media = next((name for name in _MEDIA if name in part), None)
    if media and kind in ("", fold(media), "inputimage"):
        return part
    values = [value for name, value in part.items() if name != "type"]
    if kind in _TEXT_KINDS:
        text = Row(part).get("value", "content", "refusal")
        if isinstance(text, str) or (kind and not any(values)):
            return {"type": "text", "text": text or ""}
    if kind in ("image", "imageurl", "inputimage") and (found := _image(Row(part))):
        return found
    described = f"of the type {quote(part['type'])} " if kind else ""
    raise UnknownPart(f"a content part {described}with the fields {listing(part)} is not understood", _REMEDY)


def _image(part: Row) -> Part | None:
    source = part.get("source", "image", "image_url", "url")
    if isinstance(source, dict) and "data" in source and "media_type" in source:
        source = f"data:{source['media_type']};base64,{source['data']}"
    return image(source)


def _call(part: Row) -> Part:
    if not (name := part.text("name", "tool_name")):
        raise Broken(f"a tool call with the fields {listing(part.fields)} has no `name`")
    function = {"name": name, "arguments": _written(part.get("input", "arguments", "args") or {})}
    return {"id": part.text("id", "tool_call_id", "call_id") or "call_0", "type": "function", "function": function}


def _result(part: Row) -> Message:
    names = ("content", "result", "output", "response")
    value = part.get(*names)
    are_parts = isinstance(value, list) and all(isinstance(item, dict) and "type" in item for item in value)
    content = [_content(_fields(item)) for item in value] if are_parts else _written(value)
    call = part.text("tool_use_id", "tool_call_id", "call_id", "id") or "call_0"
    return {"role": "tool", "content": content, "tool_call_id": call}


def _written(value: object) -> str:
    return value or "" if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)
