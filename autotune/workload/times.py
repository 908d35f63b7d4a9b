"""Arrival times, from numbers in several units and dates in many spellings."""

import math
import re
from array import array

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError
from autotune.workload.dates import NO_DATE, read_date
from autotune.workload.row import PER_SECOND, Broken, Unreadable, is_blank, quote

DATE_ORDERS = ("day-first", "month-first")
IGNORE = "none"
DAYS = "days"
WHOLE_MS, PERHAPS_MS = "whole ms", "perhaps ms"
"""For a format that counts whole milliseconds, and for a row that only resembles it. A fraction belies both."""

_UNIX_YEARS = (1e9, 4.1e9)
"""2001 to 2099 in Unix seconds. A number in this range, in any unit, is a date and so tells its unit."""
_SPREADSHEET_YEARS = (36_526, 73_050)
"""2000 to 2099 in the day numbers that spreadsheets hold dates as."""
_HOUR, _DAY = 3600, 86_400
_SUSPECT_RATE = 50
"""Requests a second. Mooncake's traces have under ten, and seconds read as milliseconds give far more."""
_NUMBER = re.compile(r"[+-]?(?=[.,]?\d)\d*(?:([.,])\d*)?(?:e[+-]?\d+)?", re.IGNORECASE)
_FRACTION_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,](\d+))?")
_IGNORE_HINT = "or pass --time-unit none to ignore the times."


class Clock:
    """Collects one time per request. Whether 01/02 is in January is settled by the file as a whole."""

    def __init__(self, unit: str | None) -> None:
        self._unit = unit.strip().lower() if unit else None
        if self._unit not in (None, *PER_SECOND, DAYS, *DATE_ORDERS, IGNORE):
            raise InputError(
                f"--time-unit is {quote(unit)}.",
                "Use s, ms, us, ns or days for numbers, day-first or month-first for dates, or none.",
            )
        self._timed: bool | None = None
        self._day_first = array("d")
        self._month_first = array("d")
        self._doubt = self._decimal_mark = ""
        self._previous = 0.0
        self._assumed: set[str | None] = set()
        self.notices: list[str] = []
        """Doubts about the times. Known after `arrivals`."""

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
        possible = [self._across_midnight(times) for times in readings if not np.isnan(times).any()]
        readings = [np.round(times - times.min(), 6) for times in possible]
        if not readings:
            raise Unreadable("some dates have the day first and others the month", "Write them as 2024-12-31.")
        if not np.array_equal(readings[0], readings[-1]):
            raise Unreadable(
                f"dates such as {self._doubt} could have the day or the month first",
                "Pass --time-unit day-first or --time-unit month-first.",
            )
        if not readings[0].any():
            return None
        self._doubt_the_unit(possible[0])
        return readings[0]

    def _across_midnight(self, times: NDArray[np.float64]) -> NDArray[np.float64]:
        """Times without dates get the days that keep them in order, oldest or newest first, to within an hour."""
        if np.abs(times[[0, -1]] - NO_DATE.timestamp()).max() > 2 * _DAY or len(times) < 2:
            return times
        for direction in (1, -1):
            steps = direction * np.diff(times)
            days = (steps < -_DAY / 2).astype(np.int64) - (steps > _DAY - _HOUR)
            if (steps + days * _DAY).min() > -_HOUR:
                return np.asarray(times + direction * _DAY * np.append(0, np.cumsum(days)))
        self.notices = ["The times have no dates and are not in order, so all are taken to be of one day."]
        return times

    def _doubt_the_unit(self, times: NDArray[np.float64]) -> None:
        first, span = float(times.min()), float(np.ptp(times))
        too_fast = len(times) > 1 + _SUSPECT_RATE * span
        could_be_unix_seconds = _UNIX_YEARS[0] <= first * 1e3 <= _UNIX_YEARS[1]
        if PERHAPS_MS in self._assumed or (WHOLE_MS in self._assumed and (too_fast or could_be_unix_seconds)):
            self.notices.append(
                f"The times are read as milliseconds, as in Mooncake's traces, and so span {span:g} s. "
                "Pass --time-unit s if they are seconds, or --time-unit ms if that is right."
            )
        elif "s" in self._assumed and _is_day_number(first) and span < 31 and first % 1:
            self.notices.append(
                f"The times are read as seconds, and so span {span:g} s. They look like a spreadsheet's day numbers: "
                "pass --time-unit days if they are, or --time-unit s if not."
            )

    def _seconds(self, value: object, unit: str | None) -> tuple[float, float]:
        number = self._number(value)
        if number is not None and self._unit == DAYS:
            # Spreadsheets keep a date to the millisecond.
            readings = (round(number * _DAY, 3),) * 2
        elif number is not None:
            seconds = number / self._per_second(number, value, unit)
            readings = seconds, seconds
        else:
            readings = read_date(value.strip()) if isinstance(value, str) else (math.nan, math.nan)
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
        is_whole_ms = unit in (WHOLE_MS, PERHAPS_MS)
        stated = PER_SECOND["ms" if is_whole_ms else unit] if unit else None
        for scale in PER_SECOND.values():
            if _UNIX_YEARS[0] <= number / scale <= _UNIX_YEARS[1] and (not stated or scale >= stated):
                return scale
        if stated and (number.is_integer() or not is_whole_ms):
            self._assumed.add(unit)
            return stated
        if _is_day_number(number):
            raise Unreadable(
                f"the time {quote(value)} has no known unit, and looks like a spreadsheet's day number",
                f"Pass --time-unit days if it is one, or else s, ms, us or ns, {_IGNORE_HINT}",
            )
        raise Unreadable(
            f"the time {quote(value)} has no known unit", f"Pass --time-unit s, ms, us or ns, {_IGNORE_HINT}"
        )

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


def tells_its_unit(value: object) -> bool:
    """Whether it is a date, a time of day or a Unix time."""
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    if _NUMBER.fullmatch(text):
        number = float(text.replace(",", "."))
        return any(_UNIX_YEARS[0] <= number / scale <= _UNIX_YEARS[1] for scale in PER_SECOND.values())
    return not all(map(math.isnan, read_date(text)))


def _is_day_number(number: float) -> bool:
    return _SPREADSHEET_YEARS[0] <= number <= _SPREADSHEET_YEARS[1]
