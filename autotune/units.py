"""Sizes and durations, as people write and read them."""

import re

from autotune.errors import InputError

MIB = 2**20
GIB = 2**30

_NUMBER = r"(\d{1,18}(?:\.\d*)?|\.\d+)"
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(_NUMBER + r"\s*(ms|sec|s|min|m|h|d)\s*")


def parse_size(text: str, what: str) -> int:
    """Bytes in `8GiB`, `8G` (both binary), `8GB` (decimal) or `0`. `what` names the option."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])(i?b?)|(b))?", text.strip().lower())
    # A bare `8` is surely not meant as eight bytes, and as a memory floor it would guard nothing.
    if not match or (not match[2] and not match[4] and 0 < float(match[1]) < MIB):
        raise InputError(f"{what} is {text!r}, which is not a size.", "Write it like 8GiB or 512MiB.")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def parse_duration(text: str, what: str) -> float:
    """Seconds in `90`, `250ms`, `10m` or `1h30m`. `what` names the option."""
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain):
        seconds = float(plain)
    elif not _SPAN.sub("", plain):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(plain))
    else:
        seconds = 0
    if seconds <= 0:
        raise InputError(
            f"{what} is {text!r}, which is not a positive duration.", "Write it like 500ms, 90s, 10m or 8h."
        )
    return seconds


def format_size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if abs(size) >= GIB else f"{size / MIB:,.0f} MiB"


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 99.95:
        return f"{seconds:.3g} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.{1 if seconds < 600 else 0}f} min"
    if seconds < 72 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:,.1f} days"


def count(number: int, noun: str) -> str:
    """`1 launch`, `2 launches`."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith(("ch", "ss")) else "s")
