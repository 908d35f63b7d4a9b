"""Servers that are healthy, and would be mismeasured."""

import contextlib
import json
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from autotune.engine.endpoint import Endpoint
from autotune.replay.calls import Sampling, Slot, make_calls
from autotune.replay.load import Load
from autotune.replay.standalone import run_pass
from autotune.workload import Request

TOKENS = 40


def replayed(drops, reset=False):
    """Three requests. `drops` is given how many requests the connection has had."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, earlier = "HTTP/1.1", 0

        def log_message(self, *_):
            pass

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if drops(self.earlier):
                self.close_connection = True
                if reset:
                    self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    self.connection.close()
                return
            self.earlier += 1
            events = [{"choices": [{"text": "a ", "finish_reason": None}]} for _ in range(TOKENS)]
            events[-1]["choices"][0]["finish_reason"] = "length"
            events.append({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": TOKENS}})
            body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    requests = [Request(line=n + 1, index=n, messages=[{"role": "user", "content": "Hi"}]) for n in range(3)]
    calls = make_calls(requests, [Slot(each.index, each.line, 1, TOKENS, None) for each in requests], Sampling())
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        endpoint = Endpoint(f"http://127.0.0.1:{server.server_port}/v1", "m")
        result, _, _, problems = run_pass(endpoint, calls, Load("concurrency", 1), 60, None)
    return result.metrics, " ".join(problems)


@pytest.mark.parametrize("reset", [False, True])
def test_a_kept_alive_connection_that_closes_unanswered_fails_nothing(reset):
    metrics, _ = replayed(drops=lambda earlier: earlier > 0, reset=reset)
    assert (metrics.completed, metrics.failed) == (3, 0)


def test_a_new_connection_that_closes_unanswered_is_a_failure():
    metrics, problems = replayed(drops=lambda earlier: True)
    assert (metrics.completed, metrics.failed) == (0, 3)
    assert "the connection failed" in problems
