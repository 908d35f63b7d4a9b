"""One engine's share of the job: keeps it fed, writes its answers, and measures it, until another should take over."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from autotune.batch.backlog import Backlog
from autotune.batch.feeder import Feeder, Reply
from autotune.batch.ledger import Ledger
from autotune.batch.meter import Meter, Sample
from autotune.batch.ramp import FIRST_LOAD, WITHOUT_METRICS, Ramp
from autotune.batch.rows import Row, tokens_in
from autotune.batch.work import FirstRows
from autotune.core.outcome import Failure
from autotune.engine.endpoint import Counters
from autotune.runner.aborted import Aborted
from autotune.units import format_duration

# A look at the engine's metrics costs it about 10 ms.
_LOOK_S, _RISING_LOOK_S, _SUSPECT_LOOK_S = 1.0, 0.25, 0.05
# The load is watched this closely for so long after each rise.
_RISING_S = 10
_TRIES, _FIRST_PAUSE_S = 5, 0.5
# With no metrics, a long answer looks like a stall.
_BLIND_PATIENCE = 30
# An engine that is to be replaced finishes rows until this share of its batch is left. The rest start again.
_DRAINED = 0.6


class Events(Protocol):
    def looked(self, shift: "Shift") -> None:
        """After each look at the engine. It may aim the shift at another load, or end it."""

    def refused(self, reply: Reply) -> None: ...

    def overloaded(self, shift: "Shift") -> None: ...


@dataclass(frozen=True)
class Books:
    """What outlasts an engine."""

    backlog: Backlog
    ledger: Ledger
    first_rows: FirstRows
    now: Callable[[], float]
    stall_timeout: float


class Shift:
    def __init__(self, feeder: Feeder, books: Books, events: Events, ramp: Ramp, available: Callable[[], int]) -> None:
        self._feeder, self._books, self._events, self._available = feeder, books, events, available
        self.ramp, self.probation = ramp, float("inf")
        """The most rows in flight while one that has met two crashes is not done."""
        self._own, self._answers = Counters(), 0
        counters = feeder.counters()
        self.meter = Meter(Sample(books.now(), counters or self._own, 0), has_metrics=counters is not None)
        self._looked = self._moved = self._rose = books.now()
        self._watched: tuple[Row, Sample] | None = None
        """A suspect that the engine has not read yet."""
        self._drain_to: float | None = None
        self._is_lone = False

    def time_lone_steps(self) -> None:
        """Holds the other rows back for the first one's first few tokens."""
        self._is_lone = self.meter.has_metrics

    def aim(self, top: int) -> None:
        self.ramp.aim(top, FIRST_LOAD if self.meter.has_metrics else top)
        self._rose = self._books.now()
        self.meter.restart()

    def first_load(self, top: int) -> int:
        return top if self.meter.has_metrics else min(top, WITHOUT_METRICS)

    def drain(self) -> None:
        self._drain_to = _DRAINED * min(self.meter.last.counters.running, len(self._books.backlog.in_flight))

    @property
    def is_draining(self) -> bool:
        return self._drain_to is not None

    def run(self) -> None:
        """Until the job is done, or the engine is drained. Raises `Aborted` if it is lost."""
        backlog = self._books.backlog
        try:
            while backlog.has_work() and not (self.is_draining and self._is_drained):
                self._fill()
                self._take(self._feeder.replies(max(self._next_look - self._books.now(), 0.001)))
                if self._books.now() >= self._next_look:
                    self._look()
        except Aborted:
            self._take([reply for reply in self._feeder.replies(0) if not reply.error])
            raise
        self._sample()

    @property
    def _is_drained(self) -> bool:
        counters = self.meter.last.counters
        return min(counters.running, len(self._books.backlog.in_flight)) <= (self._drain_to or 0)

    @property
    def _next_look(self) -> float:
        is_rising = self.ramp.is_rising and self._looked < self._rose + _RISING_S
        is_quick = (self._watched or self._is_lone) and self.meter.has_metrics
        return self._looked + (_SUSPECT_LOOK_S if is_quick else _RISING_LOOK_S if is_rising else _LOOK_S)

    def _fill(self) -> None:
        books, backlog = self._books, self._books.backlog
        load = int(min(self.ramp.load, self.probation))
        while not (self.is_draining or self._watched) and len(backlog.in_flight) < (1 if self._is_lone else load):
            if not (row := backlog.take(load, books.now())):
                break
            if row.crashes:
                self._watched = row, self._sample()
            books.first_rows.sent(row)
            self._feeder.send(row)

    def _take(self, replies: list[Reply]) -> None:
        for reply in (each for each in replies if not each.error):
            self._settle(reply)
        failed = [each for each in replies if each.error]
        if any(each.is_dropped for each in failed):
            self._feeder.server.require_health()
        if any(each.status == 429 for each in failed):
            self._events.overloaded(self)
        for reply in failed:
            reply.row.tries += 1
            if reply.is_dropped and reply.row.tries < _TRIES:
                self._books.backlog.pause(reply.row, self._books.now() + _FIRST_PAUSE_S * 2**reply.row.tries)
            else:
                self._settle(reply)
        if replies:
            self._moved, self._is_lone = self._books.now(), False
        if self._watched and self._watched[0].number not in self._books.backlog.in_flight:
            self._watched = None

    def _settle(self, reply: Reply) -> None:
        books, row = self._books, reply.row
        if reply.error:
            response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
            books.ledger.failed(
                row, "dropped" if reply.is_dropped else "refused", reply.error, response if reply.status else None
            )
            books.first_rows.failed(row)
            self._events.refused(reply)
        else:
            books.ledger.succeeded(row, reply.body, reply.request_id)
            books.first_rows.answered(row, reply.body)
            prompt, made = tokens_in(reply.body)
            own, self._answers = self._own, self._answers + 1
            self._own = Counters(prompt_tokens=own.prompt_tokens + prompt, output_tokens=own.output_tokens + made)
        books.backlog.settle(row)

    def _look(self) -> None:
        books, backlog = self._books, self._books.backlog
        self._feeder.server.require_life()
        before, sample = self.meter.last.counters, self._sample()
        self._looked, counters = books.now(), sample.counters
        books.ledger.sync()
        # The token counters stand still during a long prefill, and only the KV cache fills.
        if not backlog.in_flight or (self.meter.has_metrics and _progress(counters) != _progress(before)):
            self._moved = self._looked
        if (quiet_s := self._looked - self._moved) > books.stall_timeout * (self.meter.has_metrics or _BLIND_PATIENCE):
            self._feeder.server.require_health()
            raise Aborted(
                Failure("failed", "stall", f"The engine stalled: no progress for {format_duration(quiet_s)}.")
            )
        if self._watched and (
            not self.meter.has_metrics or counters.prompt_tokens > self._watched[1].counters.prompt_tokens
        ):
            self._watched = None
        if self._is_lone:
            # Other clients of the server would spoil that timing.
            self._is_lone = counters.running <= 1 and not self.meter.has_timed_lone_steps()
        if not any(row.crashes > 1 for row in (*backlog.in_flight.values(), *backlog.suspects)):
            self.probation = float("inf")
        is_settling = backlog.suspects or self.probation < self.ramp.load or len(backlog.in_flight) > self.ramp.load
        if backlog.unsent and self.meter.has_metrics and self.ramp.rises(counters, self._available):
            self._rose, is_settling = self._looked, True
        if is_settling:
            self.meter.restart()
        self._events.looked(self)

    def _sample(self) -> Sample:
        books, meter = self._books, self.meter
        own = replace(self._own, running=len(books.backlog.in_flight))
        counters = (self._feeder.counters() or meter.last.counters) if meter.has_metrics else own
        if counters.output_tokens < meter.last.counters.output_tokens:
            # Several replicas stand behind the address, and each has counters of its own.
            self.meter = meter = Meter(Sample(books.now(), counters := own, self._answers), has_metrics=False)
            self.ramp.aim(self.ramp.load, 0)
        gained = meter.add(sample := Sample(books.now(), counters, self._answers))
        books.first_rows.grown(books.backlog.in_flight, counters.running, gained)
        return sample


def _progress(counters: Counters) -> tuple[float, ...]:
    return counters.prompt_tokens, counters.output_tokens, counters.kv_use
