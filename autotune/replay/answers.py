"""Asks an engine for greedy answers, with their log-probabilities."""

import hashlib
import itertools
import json
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any, Literal, Self

from autotune.engine.endpoint import Counters, Endpoint
from autotune.replay.body import Body, bounded_to
from autotune.replay.calls import Call

Part = Literal["beginnings", "long prompts", "a repeated prefix", "long answers", "structured output", "your check"]

_ALTERNATIVES = 5
# The caller watches the engine's progress, so this only ends a thread that was left behind.
_TIMEOUT_S = 24 * 3600
_CROWD_TOKENS, _PAUSE_S = 32, 0.02
# A prompt may have been evicted, or may have gone to another replica.
_TRIES_TO_HIT = 3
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
    cached: int | None = None
    """For a repeat, the tokens that the engine says the repeats took from its prefix cache. None if it has none."""


class NoAnswer(Exception):
    """The message says what the engine did instead."""


def ask(
    endpoint: Endpoint, questions: Sequence[Question], in_flight: int, tick: Callable[[int, int], None]
) -> list[Reply]:
    """Each is asked among `in_flight` requests. Repeats go last, and must find their prompts in the prefix cache.

    A batch that fills the cache evicts those, so the repeats then get a smaller one.
    """
    first = [each for each in questions if each.part != "a repeated prefix"]
    repeats, start, replies = questions[len(first) :], endpoint.counters(), list[Reply]()
    for size in dict.fromkeys((in_flight, max(1, in_flight // 4), 1)):
        with _Batch(endpoint, size) as batch:
            replies = replies or batch.ask(first, lambda done: tick(done, len(questions)))
            for _ in range(_TRIES_TO_HIT):
                before = endpoint.counters()
                again = batch.ask(repeats, lambda done: tick(len(first) + done, len(questions)))
                cached = _cached(start, before, endpoint.counters())
                replies[len(first) :] = [replace(each, cached=cached) for each in again]
                if cached != 0 or not repeats:
                    return replies
    return replies


def _cached(start: Counters | None, before: Counters | None, after: Counters | None) -> int | None:
    """An engine with a prefix cache looks every prompt up in it. One that has no metrics proves nothing."""
    if not (start and before and after):
        return 0
    return round(after.cache_hits - before.cache_hits) if after.cache_queries > start.cache_queries else None


class _Batch:
    """Keeps so many requests in flight: the questions that wait, and short ones in the places that are left."""

    def __init__(self, endpoint: Endpoint, in_flight: int) -> None:
        self._endpoint, self._in_flight, self._salt = endpoint, in_flight, secrets.token_hex(8)
        self._waiting: SimpleQueue[tuple[Question, Future[Reply]]] = SimpleQueue()
        self._pool, self._is_open = ThreadPoolExecutor(in_flight), True

    def __enter__(self) -> Self:
        for place in range(self._in_flight):
            self._pool.submit(self._fill, place)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        self._pool.shutdown(wait=False)

    def ask(self, questions: Sequence[Question], tick: Callable[[int], None]) -> list[Reply]:
        asked = [Future[Reply]() for _ in questions]
        for each in zip(questions, asked, strict=True):
            self._waiting.put(each)
        while (waited := wait(asked, 0.1)).not_done:
            tick(len(waited.done))
        return [each.result() for each in asked]

    def _fill(self, place: int) -> None:
        """Each place starts with a short request, so that the first question too meets a full batch."""
        self._crowd(f"{place}-first", _CROWD_TOKENS // 4 + place % _CROWD_TOKENS)
        for turn in itertools.takewhile(lambda _: self._is_open, itertools.count()):
            try:
                question, reply = self._waiting.get_nowait()
            except Empty:
                self._crowd(f"{place}-{turn}", _CROWD_TOKENS)
                continue
            try:
                reply.set_result(_reply(self._endpoint, question, self._salt))
            except Exception as error:
                reply.set_exception(error)

    def _crowd(self, name: str, tokens: int) -> None:
        """Its salt is its own, so that every hit in the cache is a question's."""
        body = {"model": self._endpoint.model, "prompt": f"{name} is a number, and", "max_tokens": tokens}
        body |= {"ignore_eos": True, "cache_salt": f"{self._salt}-{name}"}
        if self._in_flight == 1 or self._endpoint.fetch("/v1/completions", body, _TIMEOUT_S)[0] != 200:
            time.sleep(_PAUSE_S)


def _reply(endpoint: Endpoint, question: Question, salt: str) -> Reply:
    call, chat = question.call, "messages" in question.call.body
    body = bounded_to(call.plain().body_for(endpoint, salt), question.tokens) | {"temperature": 0, "ignore_eos": False}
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
    return Reply(steps, _parses(message), quoted_share(text, text_in(call.body)))


def text_in(body: Body) -> str:
    if "messages" not in body:
        return str(body["prompt"])
    contents = (message.get("content") or "" for message in body["messages"])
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


def quoted_share(answer: str, prompt: str) -> float:
    def runs(text: str) -> list[tuple[str, ...]]:
        words = text.split()
        return [tuple(words[at : at + _QUOTATION]) for at in range(len(words) - _QUOTATION + 1)]

    own, known = runs(answer), set(runs(prompt))
    return sum(run in known for run in own) / max(len(own), 1)
