"""What else happens on the machine during a pass: pauses of autotune itself, and other heavy processes."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import psutil

from autotune.guard.guarded import is_watchdog

_BEAT_S = 0.05
# Even busy cores give a waiting thread its turn within this time.
_PAUSE_S = 1
# Other processes disturb a pass once they keep this share of the cores busy. A short pass cannot tell.
_HEAVY_SHARE, _SHORTEST_S = 0.25, 1


class Surroundings:
    """`engine_cpu_s` reads the engine's own processor time. The study itself runs `launches` on this host."""

    def __init__(self, engine_cpu_s: Callable[[], float], launches: int) -> None:
        self.paused_s = 0.0
        self._engine_cpu_s, self._launches = engine_cpu_s, launches
        self._cores = os.sched_getaffinity(0)
        self._over = threading.Event()

    def __enter__(self) -> Self:
        self._began, self._before = time.monotonic(), self._foreign_cpu_s()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._heart.join()

    def shared(self) -> bool:
        seconds = time.monotonic() - self._began
        share = (self._foreign_cpu_s() - self._before) / (seconds * len(self._cores))
        guards = sum(is_watchdog(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
        return guards > self._launches or (seconds > _SHORTEST_S and share > _HEAVY_SHARE)

    def _beat(self) -> None:
        last, over = time.monotonic(), False
        while not over:
            over, now = self._over.wait(_BEAT_S), time.monotonic()
            self.paused_s += now - last if now - last > _PAUSE_S else 0
            last = now

    def _foreign_cpu_s(self) -> float:
        """The study's other launches are taken to use as much as this one."""
        cores = (each for number, each in enumerate(psutil.cpu_times(percpu=True)) if number in self._cores)
        busy = sum(each.user + each.nice + each.system for each in cores)
        return busy - self._launches * (self._engine_cpu_s() + time.process_time())


def other_studies() -> list[int]:
    """The processes that run another study or guard on this machine. Ask before any launch."""
    ancestors = {os.getpid(), *(each.pid for each in psutil.Process().parents())}
    found = set()
    for process in psutil.process_iter(["cmdline", "ppid"]):
        words = process.info["cmdline"] or []
        if is_watchdog(words):
            found.add(process.info["ppid"])
        elif "study" in words[:4] and Path(words[words.index("study") - 1]).name == "autotune":
            found.add(process.pid)
    return sorted(found - ancestors)
