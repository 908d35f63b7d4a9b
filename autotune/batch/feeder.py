"""Sends rows to a server as they are, and hands back each whole reply."""

import asyncio
import contextlib
import json
import queue
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol, Self

import httpx2
import openai

from autotune.batch.rows import Json, Row, answer_in, tokens_in
from autotune.engine.endpoint import Counters, Endpoint
from autotune.replay.client import allow_open_files, fault_of
from autotune.replay.refusals import error_text
from autotune.replay.transport import Client


class Server(Protocol):
    """Both checks raise `Aborted` if it is lost."""

    endpoint: Endpoint

    def require_life(self) -> None: ...

    def require_health(self) -> None: ...


@dataclass(frozen=True)
class Reply:
    row: Row
    status: int
    """0 if there was no answer."""
    body: Any = None
    request_id: str = ""
    error: str | None = None

    @property
    def is_dropped(self) -> bool:
        """Whether the same request may well succeed."""
        return bool(self.error) and (self.status in (0, 200) or fault_of(self.status) == "dropped")


class Feeder:
    """The requests run on a thread of its own. Leaving cuts off those that are still in flight."""

    def __init__(self, server: Server, own_models: Collection[str], scrub: Callable[[str], str]) -> None:
        """`own_models` are the names whose rows do not go to the default model."""
        self.server, self._own_models, self._scrub = server, own_models, scrub
        self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._loop, self._tasks = asyncio.new_event_loop(), set[asyncio.Task[None]]()
        self._leaving, self._ready = asyncio.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="feeder", daemon=True)

    def __enter__(self) -> Self:
        allow_open_files(0)
        self._thread.start()
        self._ready.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._leaving.set)
        self._thread.join(30)

    def send(self, row: Row) -> None:
        self._loop.call_soon_threadsafe(self._begin, row)

    def replies(self, timeout: float) -> list[Reply]:
        """Waits this long for the first."""
        found: list[Reply] = []
        with contextlib.suppress(queue.Empty):
            while True:
                found.append(self._replies.get(timeout=timeout) if timeout and not found else self._replies.get(False))
        return found

    def counters(self) -> Counters | None:
        return self.server.endpoint.counters()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._run())

    async def _run(self) -> None:
        async with Client(self.server.endpoint) as self._client:
            self._ready.set()
            await self._leaving.wait()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _begin(self, row: Row) -> None:
        self._tasks.add(task := self._loop.create_task(self._ask(row)))
        task.add_done_callback(self._tasks.discard)

    async def _ask(self, row: Row) -> None:
        body = {"model": row.model if row.model in self._own_models else self.server.endpoint.model} | row.body
        reply = await self._post(row, body)
        if reply.status == 400 and row.our_bound and _leaves_no_room(reply.error or ""):
            # The context is then the lower bound.
            reply = await self._post(row, body | {row.our_bound: None})
        self._replies.put(reply)

    async def _post(self, row: Row, body: Json) -> Reply:
        url = self.server.endpoint.url.removesuffix("/v1") + row.path
        try:
            response = await self._client.post(url, cast_to=httpx2.Response, content=json.dumps(body).encode())
        except openai.APIStatusError as error:
            said = self._scrub(error_text(error.body))
            return Reply(row, error.status_code, {"error": {"message": said}}, error=said)
        except Exception as error:
            # Transports raise many kinds of error for a connection that breaks.
            return Reply(row, 0, error=f"the connection failed ({type(error.__cause__ or error).__name__})")
        try:
            answer = response.json()
            reason, _ = answer_in(answer).finish_reason, tokens_in(answer)
            if not answer.keys() & {"choices", "output", "data"} or answer.get("error"):
                return Reply(row, 200, error=self._scrub(f"the reply held no answer: {error_text(answer)[:300]}"))
        except (ValueError, LookupError, TypeError, AttributeError):
            return Reply(row, 200, error="the reply was not an answer in OpenAI's format")
        broken = f"the server ended the answer with {reason!r}" if reason in ("abort", "error") else None
        return Reply(row, 200, answer, str(answer.get("id", "")), broken)


def _leaves_no_room(error: str) -> bool:
    """By vLLM's words for a bound that, with the prompt, passes the context."""
    return "maximum context length" in error or "max_model_len" in error
