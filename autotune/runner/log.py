"""Keeps an engine's output, without its secrets."""

import contextlib
import os
import threading
from collections import deque
from itertools import islice
from pathlib import Path

from autotune.engine.secrets import Scrubber

_KEPT_LINES = 20_000


class EngineLog:
    """Give `descriptor` to the engine, then call `detach`. The log ends when the engine does."""

    def __init__(self, path: Path, scrub: Scrubber) -> None:
        self.lines = 0
        self._recent: deque[str] = deque(maxlen=_KEPT_LINES)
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
            return "".join(islice(self._recent, max(0, len(self._recent) - (self.lines - since_line)), None))

    def _copy(self, source: int, path: Path, scrub: Scrubber) -> None:
        target = None
        # The pipe must be emptied even on a full disk, or the engine would block and look stalled.
        with contextlib.suppress(OSError):
            target = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with os.fdopen(source, encoding="utf-8", errors="replace") as pipe:
            for line in map(scrub, pipe):
                if '"GET /metrics ' in line or '"GET /health ' in line:
                    continue
                with self._lock:
                    self._recent.append(line)
                    self.lines += 1
                if target is not None:
                    with contextlib.suppress(OSError):
                        os.write(target, line.encode())
        if target is not None:
            os.close(target)
