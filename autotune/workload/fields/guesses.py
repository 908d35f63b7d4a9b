"""The fields whose roles are plain enough to need no --field."""

from dataclasses import dataclass
from functools import lru_cache

from autotune.workload.fields.names import role_of, unit_of
from autotune.workload.row import fold

_CUSTOMARY_UNITS = {"thinktime": "s", "apitime": "s", "delay": "ms"}
"""As agent traces and AIPerf's files define them."""


@dataclass(frozen=True)
class Source:
    """Where a role's value is."""

    path: str
    unit: str | None = None
    is_guess: bool = False
    """A guess gives way to the format's own fields, and is dropped if its value does not fit."""


@lru_cache(maxsize=256)
def by_name(paths: tuple[str, ...]) -> dict[str, Source]:
    """For each role, the outermost field that is named for it beyond doubt."""
    found: dict[str, Source] = {}
    for path in paths:
        role = role_of(path)
        unit = unit_of(path) or _CUSTOMARY_UNITS.get(fold(path))
        if role in ("session", "end") or (role in ("think", "duration") and unit):
            found.setdefault(role, Source(path, unit, is_guess=True))
    return found
