"""Dates and times of day, in the spellings of logs and spreadsheets."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime

from dateutil import parser  # type: ignore[import-untyped]

NO_DATE = datetime(1904, 12, 31, tzinfo=UTC)
"""The day given to a time that has none. No log is that old."""

# Only the gaps between times matter, so CST may as well be China's.
_ZONE_HOURS = (
    {"BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
    | {"IST": 5.5, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11}
    | {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
)
_NOISE = re.compile(
    r"[^A-Z0-9:+./,-]|(?<=[\d.]{4}):(?=\d\d:)|\.(?=\s)"  # Marks such as 年, and others between a date's parts.
    r"|\b(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*[.,]?"
    rf"|(?:GMT|UTC|{'|'.join(_ZONE_HOURS)})(?=\s*[+-]\d)"  # dateutil reads GMT+9 as POSIX does: nine hours behind.
)
_DAY_AND_MONTH = re.compile(r"(?<![\d:+-])(?<!\d[./,])(\d\d?)([./ -])\s*(\d\d?)[./ -]+(?:\d{4}|\d\d)(?![\d:])")


def read_date(text: str) -> tuple[float, float]:
    """Unix seconds if the day comes first, and if the month does; NaN where there is no such date."""
    # Most long traces are in ISO form, which this reads thirty times as fast as dateutil.
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        return seconds, seconds
    plain = _NOISE.sub(" ", text[:64].upper().replace(".M.", "M"))
    if len(text) > 64 or not (":" in plain or len(re.findall(r"\d+|[A-Z]{3}[A-Z]*", plain)) >= 3):
        return math.nan, math.nan
    if not (numeric := _DAY_AND_MONTH.search(plain)):
        seconds = _seconds(plain, day_first=False)
        return seconds, seconds
    # dateutil swaps a day and month that do not fit, which would hide that the rows disagree.
    day_first = _seconds(plain, day_first=True) if int(numeric[3]) <= 12 else math.nan
    # No country writes the month first with dots.
    if re.search(r"\d\.\s?\d+\.\s?\d", text):
        return day_first, day_first
    return day_first, _seconds(plain, day_first=False) if int(numeric[1]) <= 12 else math.nan


def _seconds(text: str, *, day_first: bool) -> float:
    try:
        moment: datetime = parser.parse(text, default=NO_DATE.replace(tzinfo=None), dayfirst=day_first, tzinfos=_offset)
        lacks_only_its_year = moment.year == NO_DATE.year and moment.date() != NO_DATE.date()
        return math.nan if lacks_only_its_year else moment.timestamp()
    except (ValueError, ArithmeticError, LookupError):
        return math.nan


def _offset(zone: str | None, offset: int | None) -> int:
    return offset if offset is not None else round(_ZONE_HOURS[zone] * 3600) if zone else 0
