"""One pass of calls against a server, through the openai client's raw stream."""

import asyncio
import contextlib
import gc
import json
import resource
import secrets
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal, NamedTuple, Self

import httpx2
import openai

from autotune.engine.endpoint import Endpoint
from autotune.errors import AutotuneError
from autotune.replay.body import can_stream, timed
from autotune.replay.calls import Call
from autotune.replay.chunks import mean_token_s
from autotune.replay.dispatch import Dispatcher, visits_of
from autotune.replay.history import answer_in
from autotune.replay.load import Load
from autotune.replay.metrics import Metrics, Timing, session_times, steady_rate, summarise
from autotune.replay.refusals import error_text, redact
from autotune.replay.stream import Stream
from autotune.replay.throughput import Timeline, timeline_of
from autotune.replay.transport import Client, departures, reader_of

Fault = Literal["dropped", "refused", "short"]
"""How a request failed: lost on the way or by a busy server, turned down as wrong, or answered in part."""


@dataclass(frozen=True)
class Pass:
    timings: tuple[Timing, ...]
    """Of the calls that were sent, in the order of the calls."""
    metrics: Metrics
    timeline: Timeline | None
    """None if no answer began."""


@dataclass(frozen=True)
class _Sent:
    due: float
    began: float
    stream: Stream
    departures: list[float] = field(default_factory=list)


class _Seen(NamedTuple):
    timing: Timing
    stamps: Sequence[float]
    """When each chunk of output arrived, of any of its answers."""
    held_back: bool


class Replay:
    """Entering starts the pass on a thread of its own. Leaving cuts off whatever is still in flight.

    Under arrivals, the first `wave` calls go at once, and the schedule starts when their answers have all begun.
    """

    def __init__(self, endpoint: Endpoint, calls: Sequence[Call], load: Load, wave: int = 0) -> None:
        self.done = self.in_flight = self.reads = 0
        self.faults: list[tuple[Fault, Timing]] = []
        self._endpoint, self._calls, self._load, self._wave = endpoint, calls, load, wave
        self._salt = secrets.token_hex(8)
        self._results: dict[int, _Seen] = {}
        self._sent: dict[int, _Sent] = {}
        self._peak = 0
        self._start = self._cpu_s = 0.0
        self._loop = asyncio.new_event_loop()
        self._over = threading.Event()
        self._crash: BaseException | None = None

    def __enter__(self) -> Self:
        allow_open_files(int(self._load.level) if self._load.kind == "concurrency" else 0)
        self._task = self._loop.create_task(self._run())
        threading.Thread(target=self._serve, name="replay", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._over.wait(30)

    def wait(self, timeout: float) -> bool:
        return self._over.wait(timeout)

    @property
    def elapsed(self) -> float:
        """Seconds since the pass began, on the clock of its timings. 0 until then."""
        return self._now() if self._start else 0.0

    def finished(self) -> list[Timing]:
        """The requests that have ended so far, in the order in which they did. Any thread may ask."""
        return [each.timing for each in self._results.copy().values()]

    def result(self) -> Pass:
        """While the pass runs, any thread may ask what it would be if it were cut off now."""
        if self._crash:
            raise self._crash
        sent, ended = self._sent.copy(), self._results.copy()
        results = [ended.get(at) or self._seen(at, each) for at, each in sorted(sent.items())]
        timings = tuple(each.timing for each in results)
        closed = self._load.kind == "concurrency"
        whole = closed and len(timings) == len(self._calls) and not self._load.of_sessions
        stamps = [each.stamps for each in results]
        steady = steady_rate(timings, stamps, int(self._load.level)) if whole else None
        metrics = summarise(timings, steady=steady, scheduled=not closed, peak_in_flight=self._peak, cpu_s=self._cpu_s)
        metrics = replace(metrics, buffered=sum(each.held_back for each in results))
        if self._load.of_sessions:
            visits = ([ended[at].timing if at in ended else None for at in visit] for visit in visits_of(self._calls))
            metrics = replace(metrics, sessions=session_times(visits))
        return Pass(timings, metrics, timeline_of(timings, stamps))

    def _serve(self) -> None:
        # A full collection over the imported libraries stalls every stream for tens of milliseconds.
        gc.freeze()
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop):
                self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except BaseException as error:
            self._crash = error
        finally:
            gc.unfreeze()
            self._over.set()

    async def _run(self) -> None:
        async with Client(self._endpoint) as self._client:
            # The client imports and probes things on first use, which must not be timed.
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._client.get("/models", cast_to=httpx2.Response), 5)
            self._start, cpu = time.perf_counter(), time.thread_time()
            try:
                await Dispatcher(self._calls, self._load, self._now, self._send, self._has_begun).run(self._wave)
            finally:
                self._cpu_s = time.thread_time() - cpu

    def _now(self) -> float:
        return time.perf_counter() - self._start

    def _has_begun(self, position: int) -> bool:
        return position in self._sent and self._sent[position].stream.has_begun

    async def _send(self, position: int, call: Call, due: float) -> str:
        sent = self._sent[position] = _Sent(due, self._now(), Stream(call.slot.answers, can_stream(call.body)))
        fault: Fault | None = None
        error, cut_off, received = None, True, bytearray()
        departures.set(sent.departures)
        self.in_flight += 1
        self._peak = max(self._peak, self.in_flight)
        try:
            fault, error = await self._follow(call, sent.stream, received) or (None, None)
            cut_off = False
        finally:
            seen = self._results[position] = self._seen(position, sent, error, cut_off)
            if fault:
                self.faults.append((fault, seen.timing))
            self.in_flight -= 1
            self.done += 1
        return "" if error else answer_in(bytes(received))

    def _seen(self, position: int, sent: _Sent, error: str | None = None, cut_off: bool = True) -> _Seen:
        call, (prompt_tokens, output_tokens) = self._calls[position], sent.stream.usage or (0, 0)
        answers = sent.stream.deliveries(output_tokens, sent.due)
        stamps = answers[0].stamps if len(answers) == 1 else sorted(chain(*(each.stamps for each in answers)))
        ended = stamps[-1] if stamps and not cut_off and not error else self._now()
        timing = Timing(
            line=call.slot.line,
            due=sent.due,
            lag=max(0, (sent.departures[0] - self._start if sent.departures else sent.began) - sent.due),
            ttft=stamps[0] - sent.due if stamps else None,
            e2e=ended - sent.due,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            error=error and redact(error, call.body, self._endpoint.api_key),
            cut_off=cut_off,
            answers=call.slot.answers,
            token_s=mean_token_s(answers),
        )
        return _Seen(timing, stamps, call.slot.streamed and any(each.held_back for each in answers))

    async def _follow(self, call: Call, stream: Stream, received: bytearray) -> tuple[Fault, str] | None:
        """Reads the answer to its end, and returns what went wrong. One that has an echo is kept in `received`."""
        body = timed(call.body_for(self._endpoint, f"{call.salt or self._salt}-{call.lap}"))
        url = self._endpoint.url + ("/chat/completions" if "messages" in body else "/completions")
        start, clock = self._start, time.perf_counter
        try:
            # Unlike `create`, this spares the client a slow walk through every message.
            response = await self._client.post(
                url, cast_to=httpx2.Response, content=json.dumps(body).encode(), stream=True
            )
            try:
                read = reader_of(response).readany
                while data := await read():
                    stream.feed(data, clock() - start)
                    self.reads += 1
                    if call.echo:
                        received += data
                stream.close(clock() - start)
            finally:
                await response.aclose()
        except openai.APIStatusError as error:
            return fault_of(error.status_code), f"HTTP {error.status_code}: {error_text(error.body)}"
        except Exception as error:
            # Transports raise many kinds of error for a connection that breaks.
            cause = error.__cause__ or error
            return "dropped", f"the connection failed ({type(cause).__name__})"
        if problem := stream.why_broken():
            return fault_of(stream.status or 500), problem
        problem = stream.why_short(call.body["max_tokens"] if call.exact else None)
        return ("short", problem) if problem else None


def fault_of(status: int) -> Fault:
    return "dropped" if status >= 500 or status in (408, 429) else "refused"


def allow_open_files(streams: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if 0 <= hard < streams + 64:
        raise AutotuneError(
            f"{streams:,} streams need more open files than the limit of {hard:,}.",
            "Raise the hard limit (`ulimit -Hn`), or lower --concurrency.",
        )
