"""Dates and times of day as loggers, spreadsheets and people write them."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

DAY = 86400

_CLOCK = re.compile(
    r"T?(?<!\d)(?P<first>\d+):(?P<second>\d\d)(?::(?P<third>\d\d))?(?:[.,:](?P<fraction>\d+))?"
    r" ?(?:(?P<half>[AaPp])\.?[Mm]\.?)?(?: ?(?:Z|[A-Z]{3,4})\b)?"
    r"(?: ?(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_FILLERS = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b|\bat\b", re.IGNORECASE)
_DATES = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%Y%m%d", "%Y %m", "%m %Y"),
    *(
        pattern.format(month)
        for month in ("%b", "%B")
        for pattern in ("%d {} %Y", "{} %d %Y", "%Y {} %d", "%d {} %y", "{} %Y", "%Y {}", "{} %y")
    ),
)
"""The orders of a date's parts, whatever separates them."""
_NO_DATE = ""


def is_timestamp(text: str) -> bool:
    """Whether `text` is a date, a time of day, or both."""
    return bool(_orders(text))


def is_time_of_day(text: str) -> bool:
    """Whether `text` is a time without a date."""
    return _orders(text) == [_NO_DATE]


def seconds(texts: Sequence[str]) -> np.ndarray:
    """Each text's time, or NaN. Where 01/02/2024 may be in either month, the reading with more even steps is taken."""
    with suppress(ValueError):
        return np.fromiter((_epoch(datetime.fromisoformat(text)) for text in texts), np.float64, len(texts))
    dates, clocks = zip(*map(_split, texts))
    readings = []
    for order in _orders(texts[0]):
        days = {date: _midnight(date, order) for date in set(dates)}
        readings.append(np.fromiter(map(days.get, dates), np.float64, len(dates)) + clocks)
    return min(readings, key=_unevenness)


def _unevenness(times: np.ndarray) -> tuple[int, int]:
    unread, steps = int(np.isnan(times).sum()), np.diff(times)
    if unread or not steps.any():
        return unread, 0
    usual = np.median(steps[steps != 0])
    return 0, int((abs(steps - usual) > abs(usual) / 2).sum())


def _orders(text: str) -> list[str]:
    date, _ = _split(text)
    if not date:
        return [_NO_DATE] if _CLOCK.search(text) else []
    return [order for order in _DATES if not np.isnan(_midnight(date, order))]


def _split(text: str) -> tuple[str, float]:
    """The parts of the date, with spaces between them, and the seconds since its midnight."""
    clock = _CLOCK.search(text)
    if not clock:
        return _date_parts(text), 0.0 if text else np.nan
    units = [int(part) for part in clock.group("first", "second", "third") if part]
    # Without a third part, a fraction follows minutes and seconds.
    hours, minutes, whole = units if len(units) == 3 else (0, *units) if clock["fraction"] else (*units, 0)
    if clock["half"]:
        hours = hours % 12 + (12 if clock["half"] in "Pp" else 0)
    if clock["sign"]:
        zone = 60 * int(clock["zone_hours"]) + int(clock["zone_minutes"] or 0)
        minutes -= zone if clock["sign"] == "+" else -zone
    date = _date_parts(f"{text[: clock.start()]} {text[clock.end() :]}")
    return date, 3600 * hours + 60 * minutes + whole + float(f"0.{clock['fraction'] or 0}")


@functools.lru_cache(1024)
def _date_parts(text: str) -> str:
    return " ".join(re.findall(r"\d+|[^\W\d_]+", re.sub("[年月日]", " ", _FILLERS.sub(" ", text))))


def _midnight(date: str, order: str) -> float:
    if order == _NO_DATE:
        return np.nan if date else 0.0
    # strptime would read 2411 as the first of January 24.
    if order == "%Y%m%d" and len(date) != 8:
        return np.nan
    try:
        return _epoch(datetime.strptime(date, order))
    except ValueError:
        return np.nan


def _epoch(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
