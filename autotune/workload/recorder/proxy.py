"""Passing each call on to the server, and its answer back."""

import json
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web

from autotune.workload import jsontext
from autotune.workload.bodies import ENDPOINTS
from autotune.workload.recorder.journal import Call, Journal
from autotune.workload.recorder.usage import StreamTap, asking_for_usage, note_answer
from autotune.workload.row import Broken

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_HOP_BY_HOP = (
    "connection",
    "keep-alive",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
)
_OF_THE_CLIENT = ("host", "expect", "content-length", "content-encoding")
"""These describe the request as it came; aiohttp has since read and unpacked its body."""
_KEEP_ALIVE_S = 2
"""Under uvicorn's 5 s, so that no call is sent on a connection that vLLM is just closing."""


def upstream_session() -> aiohttp.ClientSession:
    """A client that adds nothing of its own: no cap, no deadline for answers, no cookies, no headers."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(sock_connect=30),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )


class Proxy:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        root: str,
        journal: Journal,
        *,
        verbatim: bool,
        on_warning: Callable[[str], None],
    ) -> None:
        self._session, self._root, self._journal = session, root, journal
        self._verbatim, self._warn = verbatim, on_warning
        self._reachable = True
        # Arrivals follow the monotonic clock, so that setting the wall clock cannot make a burst.
        self._epoch = time.time() - time.monotonic()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        began = time.monotonic()
        if not _is_local(request):
            return web.Response(status=403, text="The recorder answers only at localhost.\n")
        data = await request.read()
        endpoint = next((end for end in ENDPOINTS if request.path.rstrip("/").endswith(end)), None)
        if request.method != "POST" or not endpoint:
            return await self._forward(request, data, None, hide_usage=False)
        call = Call(self._epoch + began, f"/v1{endpoint}", _body(data), began=began)
        changed = None if self._verbatim or endpoint == "/responses" else asking_for_usage(call.body)
        try:
            data = json.dumps(changed).encode() if changed else data
            return await self._forward(request, data, call, hide_usage=bool(changed))
        finally:
            self._journal.write(call)

    async def _forward(
        self, request: web.Request, data: bytes, call: Call | None, *, hide_usage: bool
    ) -> web.StreamResponse:
        # A compressed answer could not be read for its counts.
        headers = _passed(request.headers, *_OF_THE_CLIENT, *(["accept-encoding"] if call else []))
        response = web.StreamResponse()
        try:
            async with self._session.request(
                request.method,
                self._root + request.rel_url.raw_path_qs,
                headers=headers,
                data=data or None,
                allow_redirects=False,
            ) as answer:
                self._reachable = True
                response.set_status(answer.status, answer.reason)
                response.headers.extend(_passed(answer.headers))
                if call and answer.status >= 300:
                    call.error = f"HTTP {answer.status}"
                if call and answer.content_type != "text/event-stream":
                    await self._relay_whole(request, answer, response, call)
                elif call and not answer.headers.get("Content-Encoding"):
                    await self._relay_events(request, answer, response, call, hide_usage)
                else:
                    await response.prepare(request)
                    async for chunk in answer.content.iter_any():
                        await response.write(chunk)
        except (aiohttp.ClientError, OSError) as error:
            return self._failed(request, response, call, error)
        return response

    async def _relay_whole(
        self, request: web.Request, answer: aiohttp.ClientResponse, response: web.StreamResponse, call: Call
    ) -> None:
        content = await answer.read()
        note_answer(call, content)
        self._journal.write(call)
        await response.prepare(request)
        await response.write(content)

    async def _relay_events(
        self,
        request: web.Request,
        answer: aiohttp.ClientResponse,
        response: web.StreamResponse,
        call: Call,
        hide_usage: bool,
    ) -> None:
        tap = StreamTap(call, hide_usage=hide_usage)
        response.headers.popall("Content-Length", None)
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            passed = tap.feed(chunk)
            # Written before the end is sent, so any call that a client saw finish is in the file.
            if tap.done:
                self._journal.write(call)
            await response.write(passed)
        await response.write(tap.flush())

    def _failed(
        self, request: web.Request, response: web.StreamResponse, call: Call | None, error: Exception
    ) -> web.StreamResponse:
        if request.transport is None or request.transport.is_closing():
            return response
        if response.prepared:
            if call:
                call.error = "the server broke off its answer"
            # Ending the answer properly would make half of it look whole.
            request.transport.close()
            return response
        if call:
            call.error = "the server did not answer"
        cause = f"{self._root} did not answer ({type(error).__name__})."
        if self._reachable:
            self._warn(f"{cause} Check that the server runs and that --upstream names it.")
        self._reachable = False
        return web.json_response({"error": {"message": f"autotune record: {cause}", "code": 502}}, status=502)


def _is_local(request: web.Request) -> bool:
    """A web page can reach a loopback port too, directly or under a name of its own that it points there."""
    names = f"//{request.headers.get('Host', 'localhost')}", request.headers.get("Origin", "//localhost")
    try:
        return all(urlsplit(name).hostname in _LOOPBACK for name in names)
    except ValueError:
        return False


def _body(data: bytes) -> dict[str, Any]:
    try:
        body = jsontext.parse(data.decode("utf-8-sig"))
    except (Broken, UnicodeError):
        body = None
    return body if isinstance(body, dict) else {}


def _passed(headers: Mapping[str, str], *dropped: str) -> list[tuple[str, str]]:
    return [
        (name, value)
        for name, value in headers.items()
        if name.lower() not in _HOP_BY_HOP and name.lower() not in dropped
    ]
