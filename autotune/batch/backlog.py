"""The rows that are not done yet, and the order in which they go."""

import heapq
from collections import deque
from collections.abc import Iterator

from autotune.batch.ledger import Ledger
from autotune.batch.rows import Row

# With this many times the load left, the longest rows go first, so that the job does not end on one of them.
_LAST_WAVES = 4


class Backlog:
    """It reads the input as it goes. A row with no request gets its error line on the way."""

    def __init__(self, rows: Iterator[Row], ledger: Ledger) -> None:
        self.in_flight: dict[int, Row] = {}
        """By number, in the order in which they were sent."""
        self.suspects: deque[Row] = deque()
        """They were in flight when the engine was lost."""
        self._rows, self._ledger = rows, ledger
        self._next: deque[Row] = deque()
        self._paused: list[tuple[float, int, Row]] = []
        self._killers: list[Row] = []
        self._is_sorted = False

    @property
    def unsent(self) -> int:
        tally = self._ledger.tally
        return tally.rows - tally.succeeded - tally.failed - len(self.in_flight)

    def has_work(self) -> bool:
        return bool(self.in_flight or self.suspects or self._paused or self._read(1) or self._killers)

    def take(self, load: int, now: float) -> Row | None:
        """None if no row may go now."""
        if not self._is_sorted and self.unsent <= _LAST_WAVES * load:
            self._read(self.unsent + 1)
            self._next, self._is_sorted = deque(sorted(self._next, key=_expected_length, reverse=True)), True
        if self.suspects:
            row = self.suspects.popleft()
        elif self._paused and self._paused[0][0] <= now:
            row = heapq.heappop(self._paused)[2]
        elif self._read(1):
            row = self._next.popleft()
        elif self._killers and not (self.in_flight or self._paused):
            row = self._killers.pop()
        else:
            return None
        self.in_flight[row.number] = row
        return row

    def settle(self, row: Row) -> None:
        del self.in_flight[row.number]

    def pause(self, row: Row, until: float) -> None:
        self.settle(row)
        heapq.heappush(self._paused, (until, row.number, row))

    def recall(self) -> None:
        """The rows in flight were cut off through no fault of theirs."""
        self._next.extendleft(reversed(self.in_flight.values()))
        self.in_flight.clear()

    def suspect(self) -> None:
        """A row that kills the engine mostly does so as it is read. So the latest go first, and one at a time."""
        for row in self.in_flight.values():
            row.crashes += 1
        self.suspects.extendleft(self.in_flight.values())
        self.in_flight.clear()

    def acquit(self) -> None:
        for row in self.suspects:
            row.crashes = 0
        self._next.extendleft(reversed(self.suspects))
        self.suspects.clear()

    def _read(self, wanted: int) -> bool:
        while len(self._next) < wanted and (row := next(self._rows, None)):
            if self._ledger.is_done(row):
                continue
            if row.problem:
                self._ledger.failed(row, "no_request", f"The row at line {row.line} was not sent: {row.problem}.")
            elif row.number in self._ledger.killers:
                # Last and alone, where one more crash costs no other row anything.
                row.crashes = 1
                self._killers.append(row)
            else:
                self._next.append(row)
        return bool(self._next)


def _expected_length(row: Row) -> tuple[int, int, int]:
    request = row.request
    return (request.output_tokens or 0, request.max_tokens or 0, request.size) if request else (0, 0, 0)
