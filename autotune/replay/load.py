"""How hard a pass drives the server."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from autotune.errors import InputError

Levels = str | float | Sequence[float]
LoadKind = Literal["concurrency", "speed", "rate"]
# Each stream is a connection, and one address has about 28,000 ports to open them from.
_MOST_IN_FLIGHT = 20_000


@dataclass(frozen=True)
class Load:
    """Requests in flight, a factor on the recorded speed, or Poisson arrivals a second. Sessions count as one each."""

    kind: LoadKind
    level: float
    of_sessions: bool = False
    seconds: float | None = None
    """If set, no turn of a session is sent later than this."""

    def __str__(self) -> str:
        at_once, rate = (" sessions at once", " sessions/s") if self.of_sessions else (" in flight", " requests/s")
        return f"{self.level:g}" + {"concurrency": at_once, "speed": "x the recorded speed", "rate": rate}[self.kind]


def tidy(level: float) -> float:
    """A whole level as an int, so that JSON says 8 and not 8.0."""
    return int(level) if level == int(level) else level


def _levels(given: Levels | None, option: str) -> tuple[float, ...]:
    if given is None:
        return ()
    parts = given.split(",") if isinstance(given, str) else given if isinstance(given, Sequence) else [given]
    try:
        return tuple(float(part) for part in parts)
    except ValueError:
        raise InputError(f"{option} is {given!r}, which is not a list of numbers.", "Write it like 1,8,32.") from None


def choose_loads(
    concurrency: Levels | None, speed: Levels | None, rate: Levels | None, timed: bool
) -> tuple[LoadKind, tuple[float, ...]]:
    """The kind of load that the options ask for, and its levels in rising order: none if left to autotune."""
    options: dict[LoadKind, tuple[float, ...]] = {
        "concurrency": _levels(concurrency, "--concurrency"),
        "speed": _levels(speed, "--speed"),
        "rate": _levels(rate, "--rate"),
    }
    given = [kind for kind, levels in options.items() if levels]
    if len(given) > 1:
        raise InputError(f"--{given[0]} and --{given[1]} are two ways to set the load.", "Give one of them.")
    kind: LoadKind = given[0] if given else "speed" if timed else "concurrency"
    if kind == "speed" and not timed:
        raise InputError("--speed needs arrival times, and this workload has none.", "Use --concurrency or --rate.")
    for level in options[kind]:
        if not (math.isfinite(level) and level > 0):
            raise InputError(f"--{kind} cannot be {level:g}.", "Use numbers above 0, like 1,8,32.")
        if kind == "concurrency" and (level % 1 or level > _MOST_IN_FLIGHT):
            raise InputError(f"--concurrency cannot be {level:g}.", f"Use whole numbers up to {_MOST_IN_FLIGHT:,}.")
    return kind, tuple(sorted({tidy(level) for level in options[kind]}))


def schedule(arrivals: Sequence[float | None], load: Load) -> list[float] | None:
    """When each request is due, given its recorded arrival, or None if each waits for a free place."""
    if load.kind == "speed":
        return [((arrival or 0) - (arrivals[0] or 0)) / load.level for arrival in arrivals]
    if load.kind == "rate":
        # Every pass draws the same gaps, scaled so that their mean is exactly the rate's.
        draw = random.Random(0)
        gaps = [draw.expovariate(1) for _ in arrivals[1:]]
        scale = len(gaps) / (sum(gaps) or 1) / load.level
        return [0.0, *accumulate(gap * scale for gap in gaps)]
    return None
