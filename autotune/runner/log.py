"""Keeps an engine's output, without its secrets. Of a flood it keeps the start and the end."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator
from itertools import chain, takewhile
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from autotune.engine.logs import states_a_fact
from autotune.engine.secrets import Scrubber
from autotune.units import MIB

# Of the start, and of the end. A real start-up logs well under one MiB, even on eight GPUs.
KEPT_BYTES = 4 * MIB
_LONGEST_LINE = 32_000
# What a line takes in memory beside its text.
_LINE_BYTES = 100
_KEPT_FACTS = 64


class _Line(NamedTuple):
    number: int
    text: str

    @property
    def size(self) -> int:
        return len(self.text.encode()) + _LINE_BYTES


class EngineLog:
    """Give `descriptor` to the engine, then call `detach`. The log ends when the engine does."""

    def __init__(self, path: Path, scrub: Scrubber) -> None:
        self.lines = 0
        self._start: list[_Line] = []
        self._facts: deque[_Line] = deque(maxlen=_KEPT_FACTS)
        self._end: deque[_Line] = deque()
        self._start_bytes = self._end_bytes = self._dropped_bytes = 0
        self._lock = threading.Lock()
        source, self.descriptor = os.pipe()
        self._thread = threading.Thread(target=self._copy, args=(source, path, scrub), daemon=True)
        self._thread.start()

    def detach(self) -> None:
        os.close(self.descriptor)

    def finish(self) -> None:
        self._thread.join(2)

    def text(self, since_line: int = 0) -> str:
        with self._lock:
            latest_first = chain(reversed(self._end), reversed(self._facts), reversed(self._start))
            lines = list(takewhile(lambda line: line.number >= since_line, latest_first))
        return "".join(line.text for line in reversed(lines))

    def _copy(self, source: int, path: Path, scrub: Scrubber) -> None:
        # The pipe must be emptied even on a full disk, or the engine would block and look stalled.
        with os.fdopen(source, encoding="utf-8", errors="replace") as pipe, contextlib.closing(_File(path)) as file:
            for text in _lines(pipe, scrub):
                if '"GET /metrics ' in text or '"GET /health ' in text:
                    continue
                with self._lock:
                    self._keep(_Line(self.lines, text))
                    self.lines += 1
                file.append(text)
                if self._dropped_bytes > KEPT_BYTES:
                    self._dropped_bytes = 0
                    file.replace(self._without_the_middle())

    def _keep(self, line: _Line) -> None:
        if self._start_bytes < KEPT_BYTES:
            self._start.append(line)
            self._start_bytes += line.size
            return
        self._end.append(line)
        self._end_bytes += line.size
        while self._end_bytes > KEPT_BYTES:
            dropped = self._end.popleft()
            self._end_bytes -= dropped.size
            self._dropped_bytes += dropped.size
            if states_a_fact(dropped.text):
                self._facts.append(dropped)

    def _without_the_middle(self) -> str:
        missing = self.lines - len(self._start) - len(self._facts) - len(self._end)
        gap = f"[autotune left out {missing:,} lines: it keeps {KEPT_BYTES // MIB} MiB of the start and of the end.]\n"
        return "".join(line.text for line in (*self._start, _Line(0, gap), *self._facts, *self._end))


def _lines(pipe: TextIO, scrub: Scrubber) -> Iterator[str]:
    # More is read than is kept, so that the cut leaves no half of a secret.
    while read := pipe.readline(2 * _LONGEST_LINE):
        text, rest = scrub(read), read
        while len(rest) == 2 * _LONGEST_LINE and not rest.endswith("\n"):
            rest = pipe.readline(2 * _LONGEST_LINE)
        yield text if len(read) <= _LONGEST_LINE else f"{text[: len(text) // 2]} [autotune cut this line.]\n"


class _File:
    """Loses what the disk does not take."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, -1
        self.replace("")

    def append(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._descriptor, text.encode())

    def replace(self, text: str) -> None:
        """With a new file, by which those who follow it know to start again."""
        self.close()
        with contextlib.suppress(OSError):
            self._path.unlink(missing_ok=True)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        self.append(text)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        self._descriptor = -1


class Follower:
    """Reads a log as it grows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO | None = None

    def read(self) -> tuple[bytes, bool]:
        """What is new, and whether it takes the place of all that was read before."""
        with contextlib.suppress(OSError):
            if self._file and os.path.samestat(os.fstat(self._file.fileno()), self.path.stat()):
                return self._file.read(), False
            self.close()
            self._file = self.path.open("rb")
            return self._file.read(), True
        return b"", False

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
