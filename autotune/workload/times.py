"""Arrival times, from numbers in several units and dates in many spellings."""

import math
import re
from array import array
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError
from autotune.workload.row import PER_SECOND, Broken, Unreadable, is_blank, quote

DATE_ORDERS = ("day-first", "month-first")
IGNORE = "none"

_UNIX_YEARS = (1e9, 4.1e9)
"""2001 to 2099 in Unix seconds. A number in this range, in any unit, is a date and so tells its unit."""
_EPOCH = datetime(1970, 1, 1)
_NUMBER = re.compile(r"[+-]?(?=[.,]?\d)\d*(?:([.,])\d*)?(?:e[+-]?\d+)?", re.IGNORECASE)
_FRACTION_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,](\d+))?")
# Only the gaps between times matter, so CST may as well be China's.
_ZONE_HOURS = (
    {"z": 0, "utc": 0, "gmt": 0, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3}
    | {"ist": 5.5, "sgt": 8, "hkt": 8, "jst": 9, "kst": 9, "aest": 10, "aedt": 11}
    | {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
)
_CLOCK = re.compile(
    r"(?<!\d)(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))?\s*(?:(?P<half>[ap])\.?m\.?)?"
    rf"\s*(?P<zone>{'|'.join(_ZONE_HOURS)})?"
    r"\s*(?:(?P<sign>[+-])(?P<zone_h>\d\d):?(?P<zone_m>\d\d)?)?",
    re.IGNORECASE,
)
_FILLER = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|\b(?:at|of)\b|(?<=\d)(?:st|nd|rd|th|t)\b")
_CLEAR_DATES = ("%Y %m %d", "%Y%m%d", "%Y %b %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_IGNORE_HINT = "or pass --time-unit none to ignore the times."


class Clock:
    """Collects one time per request. Whether 01/02 is in January is settled by the file as a whole."""

    def __init__(self, unit: str | None) -> None:
        self._unit = unit.strip().lower() if unit else None
        if self._unit not in (None, *PER_SECOND, *DATE_ORDERS, IGNORE):
            raise InputError(
                f"--time-unit is {quote(unit)}.",
                "Use s, ms, us or ns for numbers, day-first or month-first for dates, or none.",
            )
        self._timed: bool | None = None
        self._day_first = array("d")
        self._month_first = array("d")
        self._doubt = self._decimal_mark = ""
        self._previous = 0.0

    def add(self, value: object, unit: str | None) -> float:
        """Takes the next request's time, and returns it in seconds, or NaN. `unit` is its format's for numbers."""
        if self._unit == IGNORE:
            return math.nan
        timed = not is_blank(value)
        if self._timed is not None and timed != self._timed:
            # If the first row lacks a time, skipping all that have one would be the wrong way round.
            raise (Unreadable if timed else Broken)(
                f"it has {'an' if timed else 'no'} arrival time, unlike the rows before it",
                f"Give every row a time, {_IGNORE_HINT}",
            )
        if timed:
            day_first, month_first = self._seconds(value, unit)
            if not self._doubt and day_first != month_first:
                self._doubt = quote(value)
            self._day_first.append(day_first)
            self._month_first.append(month_first)
        self._timed = timed
        return (month_first if math.isnan(day_first) else day_first) if timed else math.nan

    def since_last(self, value: object, unit: str | None) -> float | None:
        """The seconds from the latest request's time to this one, if both can be read."""
        if not self._timed:
            return None
        previous = self._previous
        try:
            day_first, month_first = self._seconds(value, unit)
        except Broken:
            return None
        finally:
            self._previous = previous
        spans = day_first - self._day_first[-1], month_first - self._month_first[-1]
        return min((span for span in spans if span >= 0), default=None)

    def arrivals(self) -> NDArray[np.float64] | None:
        """Seconds after the earliest request, or None if the requests are not spread over time."""
        if not self._timed:
            return None
        readings = [np.frombuffer(times) for times in (self._day_first, self._month_first)]
        readings = [np.round(times - times.min(), 6) for times in readings if not np.isnan(times).any()]
        if not readings:
            raise Unreadable("some dates have the day first and others the month", "Write them as 2024-12-31.")
        if not np.array_equal(readings[0], readings[-1]):
            raise Unreadable(
                f"dates such as {self._doubt} could have the day or the month first",
                "Pass --time-unit day-first or --time-unit month-first.",
            )
        return readings[0] if readings[0].any() else None

    def _seconds(self, value: object, unit: str | None) -> tuple[float, float]:
        number = self._number(value)
        if number is not None:
            seconds = number / self._per_second(number, value, unit)
            readings = seconds, seconds
        else:
            readings = _date(value.strip()) if isinstance(value, str) else (math.nan, math.nan)
            if self._unit in DATE_ORDERS:
                chosen = readings[DATE_ORDERS.index(self._unit)]
                readings = chosen, chosen
        if not (abs(readings[0]) < 1e12 or abs(readings[1]) < 1e12):
            raise Broken(
                f"the time {quote(value)} is not a usable number or date",
                f"Write it like 2024-12-31 23:59:59.5, {_IGNORE_HINT}",
            )
        return readings

    def _per_second(self, number: float, value: object, unit: str | None) -> float:
        if self._unit in PER_SECOND:
            return PER_SECOND[self._unit]
        for scale in PER_SECOND.values():
            if _UNIX_YEARS[0] <= number / scale <= _UNIX_YEARS[1] and (not unit or scale >= PER_SECOND[unit]):
                return scale
        if unit is None:
            raise Unreadable(
                f"the time {quote(value)} has no known unit",
                f"Pass --time-unit s, ms, us or ns, {_IGNORE_HINT}",
            )
        return PER_SECOND[unit]

    def _number(self, value: object) -> float | None:
        if isinstance(value, int | float) and not isinstance(value, bool):
            return float(value) if abs(value) < 1e30 else None
        if not isinstance(value, str) or len(value) > 64:
            return None
        text = value.strip()
        if doubtful := _FRACTION_OR_THOUSANDS.fullmatch(text):
            # A point marks a fraction unless that would send a column of whole numbers back in time.
            fraction = float(text.replace(",", "."))
            if doubtful[1] != self._decimal_mark and (doubtful[1] == "," or fraction < self._previous):
                raise Unreadable(
                    f"the time {text} could mean {fraction:g} or {text.replace(doubtful[1], '')}",
                    "Write times with a decimal point and no thousands separator.",
                )
        elif grouped := _GROUPED.fullmatch(text):
            text = text.replace(grouped[1], "")
        if not (plain := _NUMBER.fullmatch(text)):
            return None
        self._decimal_mark = plain[1] or self._decimal_mark
        self._previous = float(text.replace(",", "."))
        return self._previous


def _date(text: str) -> tuple[float, float]:
    """Unix seconds if the day comes first, and if the month does; NaN where there is no such date."""
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        return seconds, seconds
    if len(text) > 64:
        return math.nan, math.nan
    seconds = 0.0
    if clock := _CLOCK.search(text):
        hour, minute, second = int(clock["h"]), int(clock["m"]), float((clock["s"] or "0").replace(",", "."))
        if hour > 23 or minute > 59 or second >= 61:
            return math.nan, math.nan
        if clock["half"]:
            hour = hour % 12 + (12 if clock["half"].lower() == "p" else 0)
        seconds = hour * 3600 + minute * 60 + round(second, 6)
        if clock["sign"]:
            seconds -= int(clock["sign"] + "1") * (int(clock["zone_h"]) * 3600 + int(clock["zone_m"] or 0) * 60)
        elif clock["zone"]:
            seconds -= _ZONE_HOURS[clock["zone"].lower()] * 3600
        text = f"{text[: clock.start()]} {text[clock.end() :]}"
    day_first, month_first = _midnight(text)
    return day_first + seconds, month_first + seconds


@lru_cache(maxsize=1024)
def _midnight(text: str) -> tuple[float, float]:
    words = " ".join(re.findall(r"[0-9]+|[a-z]+", _FILLER.sub(" ", text.lower()))).replace("sept ", "sep ")
    if not text.strip():
        return 0.0, 0.0

    def first_fit(*layouts: str) -> float:
        for layout in layouts:
            with suppress(ValueError):
                return (datetime.strptime(words, layout) - _EPOCH).total_seconds()
        return math.nan

    if not math.isnan(clear := first_fit(*_CLEAR_DATES)):
        return clear, clear
    day_first = first_fit("%d %m %Y", "%d %m %y")
    # No country writes the month first with dots.
    dotted = re.search(r"\d\.\s?\d+\.\s?\d", text)
    return day_first, day_first if dotted else first_fit("%m %d %Y", "%m %d %y")
