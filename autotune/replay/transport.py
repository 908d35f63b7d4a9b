"""The openai client, with aiohttp directly under it.

The client's own aiohttp back end holds at most 100 connections when it is told to have no limit, cannot say
when a request left, and passes every chunk through five generators.
"""

import time
from collections.abc import AsyncIterator
from contextvars import ContextVar
from functools import cache
from types import SimpleNamespace
from typing import Any

import aiohttp
import httpx2
import openai

from autotune.engine.endpoint import Endpoint

# vLLM closes a connection after 5 idle seconds. Dropping it sooner avoids sending into one as it closes.
_KEEP_ALIVE_S = 2

departures: ContextVar[list[float]] = ContextVar("departures")
"""A list that a task puts here gets the `perf_counter` time at which its request is written to the socket."""

_parse_url = cache(httpx2.URL)


class Client(openai.AsyncOpenAI):
    """Uses no proxy, follows no redirect, repeats no request that the server took, and has no limit on connections.

    It has no timeout either: a healthy burst can wait many minutes for a first token.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        key = endpoint.api_key or "none"
        super().__init__(base_url=endpoint.url, api_key=key, max_retries=0, http_client=_Wire(endpoint.url))

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        # Each of the usual dozen costs time on every request. A proxy that compresses holds chunks back.
        return {"Content-Type": "application/json", "Accept-Encoding": "identity"}


def reader_of(response: httpx2.Response) -> aiohttp.StreamReader:
    """The response's bytes as they arrive, with no layer between."""
    reader: aiohttp.StreamReader = response.extensions["reader"]
    return reader


class _Wire(httpx2.AsyncClient):
    def __init__(self, url: str) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport(), trust_env=False)
        trace = aiohttp.TraceConfig()
        trace.on_request_chunk_sent.append(_note_departure)
        trace.on_connection_reuseconn.append(_note_reuse)
        tls = httpx2.create_ssl_context() if url.lower().startswith("https") else True
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S, ssl=tls),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=[trace],
        )

    def build_request(self, method: str, url: httpx2.URL | str, **parts: Any) -> httpx2.Request:
        return httpx2.Request(method, _parse_url(url), headers=parts["headers"], content=parts.get("content"))

    async def send(self, request: httpx2.Request, *, stream: bool = False, **_: Any) -> httpx2.Response:
        answer = await self._ask(request)
        extensions = {"reader": answer.content}
        response = httpx2.Response(answer.status, stream=_Body(answer), request=request, extensions=extensions)
        if not stream:
            await response.aread()
        return response

    async def _ask(self, request: httpx2.Request) -> aiohttp.ClientResponse:
        """A server may close a kept-alive connection just as a request leaves, which then goes by another."""
        while True:
            connection = SimpleNamespace(reused=False)
            try:
                return await self._session.request(
                    request.method,
                    str(request.url),
                    headers=request.headers.multi_items(),
                    data=request.content or None,
                    allow_redirects=False,
                    trace_request_ctx=connection,
                )
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
                if not connection.reused:
                    raise

    async def aclose(self) -> None:
        await self._session.close()
        await super().aclose()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        self._answer = answer

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield await self._answer.read()

    async def aclose(self) -> None:
        # This closes the connection of an unfinished answer, which tells the server to drop it.
        self._answer.release()


async def _note_departure(*_: object) -> None:
    departures.get([]).append(time.perf_counter())


async def _note_reuse(_: object, trace: SimpleNamespace, __: object) -> None:
    trace.trace_request_ctx.reused = True
