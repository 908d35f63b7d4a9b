"""As much HTTP/1.1 as the API needs: keep-alive, whole responses and event streams."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

KEEP_ALIVE_S = 5  # vLLM's default


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


class Connection(asyncio.Protocol):
    """Hands each request to `handle`, which answers now or later through this object."""

    def __init__(self, handle: Callable[[Request, "Connection"], None]) -> None:
        self.on_disconnect: Callable[[], None] | None = None
        self._handle = handle
        self._buffer = bytearray()
        self._request: Request | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if self.on_disconnect:
            self.on_disconnect()

    def data_received(self, data: bytes) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._buffer += data
        if self._request is None and (request := self._take_request()):
            self._request = request
            self._handle(request, self)

    def respond(self, status: int, content: dict | str = "") -> None:
        is_json = isinstance(content, dict)
        body = (json.dumps(content) if is_json else content).encode()
        kind = "application/json" if is_json else "text/plain; charset=utf-8"
        self._write(_head(status, kind, f"content-length: {len(body)}") + body)
        self._finish()

    def start_stream(self) -> None:
        self._write(_head(200, "text/event-stream; charset=utf-8", "transfer-encoding: chunked"))

    def send_event(self, data: str) -> None:
        event = f"data: {data}\n\n".encode()
        self._write(b"%x\r\n%b\r\n" % (len(event), event))

    def end_stream(self) -> None:
        self.send_event("[DONE]")
        self._write(b"0\r\n\r\n")
        self._finish()

    def close(self) -> None:
        self._transport.close()

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _finish(self) -> None:
        if self._request.headers.get("connection", "").lower() == "close":
            self.close()
        else:
            self._idle_timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self.close)
        self._request = self.on_disconnect = None

    def _take_request(self) -> Request | None:
        head, complete, rest = bytes(self._buffer).partition(b"\r\n\r\n")
        if not complete:
            return None
        first, *lines = head.decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        if headers.get("transfer-encoding") == "chunked":
            body = _join_chunks(rest)
        else:
            body = rest if len(rest) >= int(headers.get("content-length", 0)) else None
        if body is None:
            return None
        self._buffer.clear()
        method, target, _ = first.split(" ")
        return Request(method, target.partition("?")[0], headers, body)


def _head(status: int, content_type: str, framing: str) -> bytes:
    status_line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"
    return f"{status_line}\r\ncontent-type: {content_type}\r\n{framing}\r\n\r\n".encode()


def _join_chunks(data: bytes) -> bytes | None:
    body = b""
    while True:
        size, complete, data = data.partition(b"\r\n")
        if not complete or len(data) < (length := int(size, 16)) + 2:
            return None
        if length == 0:
            return body
        body, data = body + data[:length], data[length + 2 :]
