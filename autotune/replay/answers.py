"""Greedy answers with their log-probabilities, and how far two engines' answers drift apart."""

import hashlib
import json
import math
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from autotune.engine.endpoint import Endpoint
from autotune.replay.calls import Call

_TOKENS = 32
_ALTERNATIVES = 5
# The caller watches the engine's progress, so this only ends a thread that was left behind.
_TIMEOUT_S = 24 * 3600


@dataclass(frozen=True)
class Step:
    """Tokens are digests keyed by their prompt, so a stored answer cannot be read without it."""

    token: str
    likely: dict[str, float]
    """The log-probabilities of the likeliest tokens."""


Answer = tuple[Step, ...]


@dataclass(frozen=True)
class Drift:
    distance: float
    """The share of the next token's probability that moved, on average: the total variation distance."""
    agreement: float
    """The share of compared steps at which both engines chose the same token."""
    steps: int
    noise: float = 0
    """The baseline's distance from itself."""

    @property
    def net(self) -> float:
        return max(0.0, self.distance - self.noise)


class NoAnswer(Exception):
    """The message says what the engine did instead."""


def ask(endpoint: Endpoint, calls: Sequence[Call], in_flight: int, tick: Callable[[int, int], None]) -> list[Answer]:
    salt, pool = secrets.token_hex(8), ThreadPoolExecutor(in_flight)
    try:
        asked = [pool.submit(_answer, endpoint, call, salt) for call in calls]
        while (waited := wait(asked, 0.1)).not_done:
            tick(len(waited.done), len(asked))
        return [each.result() for each in asked]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _answer(endpoint: Endpoint, call: Call, salt: str) -> Answer:
    chat = "messages" in call.body
    body = {**call.body, "model": endpoint.model, "cache_salt": salt, "temperature": 0, "ignore_eos": False}
    body |= {"max_tokens": _TOKENS, "return_tokens_as_token_ids": True}
    body |= {"logprobs": True, "top_logprobs": _ALTERNATIVES} if chat else {"logprobs": _ALTERNATIVES}
    status, content = endpoint.fetch("/v1/chat/completions" if chat else "/v1/completions", body, _TIMEOUT_S)
    key = hashlib.sha256(json.dumps(call.body["messages" if chat else "prompt"]).encode()).digest()

    def digest(token: str, position: int) -> str:
        return hashlib.blake2s(f"{position} {token!r}".encode(), key=key, digest_size=4).hexdigest()

    try:
        answer = tuple(
            Step(digest(token, at), {digest(each, at): float(value) for each, value in likely.items()})
            for at, (token, likely) in enumerate(_steps(json.loads(content)["choices"][0]["logprobs"]))
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        answer = ()
    if not answer or not all(step.likely for step in answer):
        raise NoAnswer(f"the request from line {call.slot.line} got no log-probabilities (HTTP {status})")
    return answer


def _steps(logprobs: dict[str, Any]) -> list[tuple[str, dict[str, float]]]:
    if "content" not in logprobs:
        return list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))
    return [
        (step["token"], {each["token"]: each["logprob"] for each in step["top_logprobs"]})
        for step in logprobs["content"]
    ]


def compare(reference: Sequence[Answer], answers: Sequence[Answer], noise: float = 0) -> Drift:
    """Each answer counts up to its first different token, since later steps continue different texts."""
    distances, steps, parted = [], 0, 0
    for theirs, ours in zip(reference, answers, strict=True):
        own = []
        for first, second in zip(theirs, ours, strict=False):
            own.append(max(_lost(first, second), _lost(second, first)))
            if first.token != second.token:
                parted += 1
                break
        distances.append(fmean(own))
        steps += len(own)
    return Drift(fmean(distances), 1 - parted / steps, steps, noise)


def _lost(first: Step, second: Step) -> float:
    """The probability that surely left the first's tokens. An unlisted token is no likelier than any listed."""
    least = min(second.likely.values())
    lost = [math.exp(value) - math.exp(second.likely.get(token, least)) for token, value in first.likely.items()]
    return 1.0 if any(map(math.isnan, lost)) else sum(share for share in lost if share > 0)
