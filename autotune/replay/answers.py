"""Asks an engine for greedy answers, with their log-probabilities."""

import hashlib
import json
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Literal

from autotune.engine.endpoint import Endpoint
from autotune.replay.calls import Call

Part = Literal["beginnings", "long prompts", "a repeated prefix", "long answers", "structured output", "your check"]

_ALTERNATIVES = 5
# The caller watches the engine's progress, so this only ends a thread that was left behind.
_TIMEOUT_S = 24 * 3600
_CROWD_TOKENS = 64
# An answer quotes where this many words in a row are in its prompt.
_QUOTATION = 3


@dataclass(frozen=True)
class Question:
    call: Call
    part: Part
    tokens: int
    scored: bool = True
    """Whether it needs log-probabilities."""


@dataclass(frozen=True)
class Step:
    """Tokens are digests keyed by their prompt, so a stored answer cannot be read without it."""

    token: str
    likely: dict[str, float]
    """The log-probabilities of the likeliest tokens."""


Answer = tuple[Step, ...]


@dataclass(frozen=True)
class Reply:
    """It holds no text."""

    steps: Answer
    parses: bool = False
    """Whether it is JSON, or tool calls whose arguments are."""
    quoted: float = 0
    """The share of it that is in its prompt."""


class NoAnswer(Exception):
    """The message says what the engine did instead."""


def ask(
    endpoint: Endpoint, questions: Sequence[Question], in_flight: int, tick: Callable[[int, int], None]
) -> list[Reply]:
    """Short requests fill the batch up to `in_flight`. Repeats go last, and find their prompts in the prefix cache."""
    salt, pool, replies = secrets.token_hex(8), ThreadPoolExecutor(in_flight), dict[int, Reply]()
    crowd = {"model": endpoint.model, "max_tokens": _CROWD_TOKENS, "ignore_eos": True, "cache_salt": salt}
    try:
        for number in range(in_flight - len(questions)):
            pool.submit(endpoint.fetch, "/v1/completions", crowd | {"prompt": f"{number} is a number, and"}, _TIMEOUT_S)
        for repeats in (False, True):
            turn = {at: each for at, each in enumerate(questions) if (each.part == "a repeated prefix") == repeats}
            asked = {at: pool.submit(_reply, endpoint, each, salt) for at, each in turn.items()}
            while (waited := wait(asked.values(), 0.1)).not_done:
                tick(len(replies) + len(waited.done), len(questions))
            replies |= {at: each.result() for at, each in asked.items()}
        return [replies[at] for at in range(len(questions))]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _reply(endpoint: Endpoint, question: Question, salt: str) -> Reply:
    call, chat = question.call, "messages" in question.call.body
    body = {**call.body, "model": endpoint.model, "cache_salt": salt, "temperature": 0, "ignore_eos": False}
    body["max_tokens"] = question.tokens
    if question.scored:
        body["return_tokens_as_token_ids"] = True
        body |= {"logprobs": True, "top_logprobs": _ALTERNATIVES} if chat else {"logprobs": _ALTERNATIVES}
    status, content = endpoint.fetch("/v1/chat/completions" if chat else "/v1/completions", body, _TIMEOUT_S)
    prompt = call.body["messages" if chat else "prompt"]
    try:
        choice = json.loads(content)["choices"][0]
        message = choice.get("message") or {"content": choice.get("text")}
        steps = _digested(choice["logprobs"], json.dumps(prompt)) if question.scored else ()
    except (ValueError, LookupError, TypeError, AttributeError):
        message, steps = {}, ()
    if question.scored and not (steps and all(step.likely for step in steps)):
        raise NoAnswer(f"the request from line {call.slot.line} got no log-probabilities (HTTP {status})")
    text = " ".join(str(message.get(key) or "") for key in ("reasoning", "content"))
    return Reply(steps, _parses(message), _quoted(text, text_of(call)))


def text_of(call: Call) -> str:
    if "messages" not in call.body:
        return str(call.body["prompt"])
    contents = (message.get("content") or "" for message in call.body["messages"])
    return "\n".join(
        each if isinstance(each, str) else " ".join(part.get("text", "") for part in each) for each in contents
    )


def _digested(logprobs: dict[str, Any], prompt: str) -> Answer:
    key = hashlib.sha256(prompt.encode()).digest()

    def digest(token: str, position: int) -> str:
        return hashlib.blake2s(f"{position} {token!r}".encode(), key=key, digest_size=4).hexdigest()

    return tuple(
        Step(digest(token, at), {digest(each, at): float(value) for each, value in likely.items()})
        for at, (token, likely) in enumerate(_steps(logprobs))
    )


def _steps(logprobs: dict[str, Any]) -> list[tuple[str, dict[str, float]]]:
    if "content" not in logprobs:
        return list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))
    return [
        (step["token"], {each["token"]: each["logprob"] for each in step["top_logprobs"]})
        for step in logprobs["content"]
    ]


def _parses(message: dict[str, Any]) -> bool:
    try:
        for text in [each["function"]["arguments"] for each in message.get("tool_calls") or ()] or [message["content"]]:
            json.loads(text)
    except (ValueError, LookupError, TypeError):
        return False
    return True


def _quoted(answer: str, prompt: str) -> float:
    def runs(text: str) -> list[tuple[str, ...]]:
        words = text.split()
        return [tuple(words[at : at + _QUOTATION]) for at in range(len(words) - _QUOTATION + 1)]

    own, known = runs(answer), set(runs(prompt))
    return sum(run in known for run in own) / max(len(own), 1)
