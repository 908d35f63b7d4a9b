"""Puts the server's own answers into a session's later prompts.

A real client sends back what it was told, which the engine still has in its cache. A recorded answer is not there.
"""

import contextlib
import json
import os
from dataclasses import dataclass
from typing import Any

from autotune.workload.messages import estimate_tokens

Body = dict[str, Any]

# A history that holds less of an answer than this share has left out its reasoning, which no cache can then serve.
_MOST_OF_IT = 0.5
# In words: a prompt that parts from the one before earlier than this is no continuation of it.
_LAST_BLOCKS = 130


@dataclass(frozen=True)
class Echo:
    """Where a call's answer stands in the turns after it."""

    recorded: str
    message: int | None = None
    """Its place among the messages. None for filler."""
    lead: str = ""
    """For filler, the end of the call's own prompt, which a trace's blocks do not cover."""

    def into(self, body: Body, answer: str) -> Body:
        if self.message is None:
            is_raw = isinstance(body.get("prompt"), str)
            return body | {"prompt": body["prompt"].replace(self.recorded, self.lead + answer, 1)} if is_raw else body
        messages = list(body.get("messages", ()))
        if len(messages) <= self.message or messages[self.message]["content"] != self.recorded:
            return body
        messages[self.message] = messages[self.message] | {"content": answer}
        return body | {"messages": messages}


def chat_echo(turn: Body, following: Body, answer_tokens: int) -> Echo | None:
    own, later = turn.get("messages", ()), following.get("messages", ())
    if not own or len(later) <= len(own) or later[: len(own)] != own:
        return None
    said = later[len(own)]
    is_text = said["role"] == "assistant" and isinstance(said["content"], str) and not said.get("tool_calls")
    is_whole = is_text and estimate_tokens(said["content"]) >= _MOST_OF_IT * answer_tokens
    return Echo(said["content"], len(own)) if is_whole else None


def filler_echo(turn: Body, following: Body, answer_tokens: int) -> Echo | None:
    own, later = turn.get("prompt", ""), following.get("prompt", "")
    shared = max(0, os.path.commonprefix([f"{own} ", later]).rfind(" "))  # noqa: RUF071 (these are no paths)
    lead, rest = own[shared:], later[shared:].split(" ")
    words = lead.count(" ") + answer_tokens
    if not shared or lead.count(" ") > _LAST_BLOCKS or len(rest) <= words + 1:
        return None
    # A few words of the common part keep a short answer from matching elsewhere.
    anchor = own[max(0, shared - 80) : shared]
    return Echo(anchor + " ".join(rest[: words + 1]), lead=anchor + lead)


def answer_in(stream: bytes) -> str:
    """The text of a whole stream, without its reasoning."""
    text = []
    for line in stream.splitlines():
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            choice = json.loads(line[5:])["choices"][0]
            text.append(str(choice.get("text") or choice["delta"]["content"] or ""))
    return "".join(text)
