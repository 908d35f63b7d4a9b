"""Which field of a row plays which role: as `--field ROLE=PATH` says, or as its name leaves no doubt."""

from contextlib import suppress
from typing import Any

from autotune.errors import InputError
from autotune.workload.fields import guesses, paths
from autotune.workload.fields.guesses import Source
from autotune.workload.fields.names import unit_of
from autotune.workload.row import PER_SECOND, Broken, Draft, Row, describe, is_blank, quote

ROLES = ("session", "think", "duration", "end")


def read_option(texts: tuple[str, ...]) -> dict[str, Source]:
    """The sources that the user named. A path may end in a unit of time, as in `duration=latency:ms`."""
    sources: dict[str, Source] = {}
    for text in texts:
        role, _, path = (part.strip() for part in text.partition("="))
        role = role.lower().replace("-", "_")
        if role not in ROLES or not path:
            raise InputError(
                f"--field is {quote(text)}, not ROLE=PATH.",
                f"Write it like --field prompt=input.text. The roles are {', '.join(ROLES)}.",
            )
        if role in sources:
            raise InputError(f"--field names the role {role} twice.", "Keep one of them.")
        name, _, unit = path.rpartition(":")
        sources[role] = Source(name, unit) if name and unit in PER_SECOND else Source(path, unit_of(path))
        if role in ("think", "duration") and not sources[role].unit:
            raise InputError(
                f"--field {text} has no known unit.", f"Add :s, :ms, :us or :ns, as in --field {role}={path}:ms."
            )
    return sources


def sources_of(row: Row, given: dict[str, Source]) -> dict[str, Source]:
    guessed = guesses.by_name(paths.shape(row.fields))
    return guessed | given if given else guessed


def fill(draft: Draft, row: Row, sources: dict[str, Source]) -> None:
    """Adds to the draft what the sources hold."""
    for role, source in sources.items():
        value = paths.look_up(row, source.path)
        if value is paths.MISSING or is_blank(value):
            continue
        try:
            _fill_role(draft, role, source, value)
        except Broken:
            if not source.is_guess:
                raise


def _fill_role(draft: Draft, role: str, source: Source, value: Any) -> None:
    field = Row({source.path: value})
    if role == "session":
        if isinstance(value, dict | list):
            raise Broken(f"`{source.path}` is {describe(value)}, not the id of a session")
        draft.session = str(value).strip()
    elif role == "think":
        draft.think_s = field.seconds(source.path, unit=source.unit or "s")
    elif role == "duration":
        draft.duration_s = field.seconds(source.path, unit=source.unit or "s")
    elif role == "end":
        draft.end, draft.end_unit = value, source.unit
