"""The order of a table's rows in time, and where that breaks off."""

import re
import warnings
from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from mstrain.data import timestamps
from mstrain.data.cells import Cells

_TIME = {"time", "date", "timestamp", "datetime", "stamp", "zeit", "zeitstempel", "datum", "fecha", "tiempo"}
_UNITS = {"s", "sec", "secs", "seconds", "ms", "msec", "millis", "milliseconds", "us", "micros", "ns", "nanos", "min"}
_QUALIFIERS = {*_UNITS, "minutes", "h", "hours", "utc", "gmt", "local", "unix", "epoch", "elapsed", "in", "t", "ts"}
_COUNTERS = {
    "step",
    "timestep",
    "tick",
    "sample",
    "frame",
    "index",
    "idx",
    "id",
    "year",
    "month",
    "week",
    "day",
    "hour",
}
_MOSTLY = 0.9
_EPOCH_UNITS = (1, 1e3, 1e6, 1e9)
_EARLIEST_EPOCH, _LATEST_EPOCH = 1e9, 4e9
_JITTER_MARGIN = 5
"""A step is a gap if it is half as long again as the usual one, and this many deviations of the steps longer."""


class Clock(IntEnum):
    """What a column that tells the time holds. Of several, the highest orders the rows."""

    UNREADABLE = 0
    COUNT = 1
    NUMBERS = 2
    TIMES_OF_DAY = 3
    DATES = 4


class Timeline(NamedTuple):
    """Rows in time order.

    Attributes:
        order: The table's row at each position, unless the two are the same.
        edges: The positions at which each unbroken run starts, and then the number of rows.
        groups: The recording at each position, as a number, if there are several.
    """

    order: np.ndarray | None
    edges: np.ndarray
    groups: np.ndarray | None

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.order is None else self.order[positions]


def clocks(cells: Cells, others: Collection[int]) -> dict[int, Clock]:
    """The columns that tell the time, by their names or their values. `others` are known to have another use."""
    positions = [*cells.names, *([] if cells.index is None else [cells.index])]
    found = {position: _clock(cells, position) for position in positions if position not in others}
    return {position: clock for position, clock in found.items() if clock is not None}


def named_clock(cells: Cells, position: int) -> dict[int, Clock]:
    """The column that the user says tells the time."""
    clock = _clock(cells, position)
    if position in cells.text and not clock:
        first = cells.values(position, 1)[0]
        raise ValueError(f"time: expected dates, times or numbers, got {first!r} in {cells.place(0)}")
    return {position: clock or Clock.NUMBERS}


def _clock(cells: Cells, position: int) -> Clock | None:
    name = cells.names.get(position, "")
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    is_named = bool(words & {"timestamp", "datetime"}) or (bool(words & _TIME) and words <= _TIME | _QUALIFIERS)
    if position in cells.text or position == cells.index:
        first = cells.values(position, 1)
        if first.dtype.kind in "Mm":
            return Clock.DATES
        if isinstance(first[0], str) and timestamps.is_timestamp(first[0]):
            return Clock.TIMES_OF_DAY if timestamps.is_time_of_day(first[0]) else Clock.DATES
        return Clock.UNREADABLE if is_named else None
    if is_named:
        return Clock.NUMBERS
    # Other names, such as "t" and "cycle time", may as well be a sensor's. The values must then run as a clock does.
    is_likely = bool(words & {*_TIME, "at"}) or (bool(words) and words <= _QUALIFIERS and name != "T")
    is_counter = bool(words) and words <= _COUNTERS | _QUALIFIERS and name != "T"
    is_unnamed = position == 0 and not cells.has_header
    if not (is_likely or is_counter or is_unnamed) or len(cells) < 3:
        return None
    values = cells.numbers((position,))[:, 0].astype(np.float64)
    if is_unnamed:
        is_likely = any(_EARLIEST_EPOCH < values.min() / unit < _LATEST_EPOCH for unit in _EPOCH_UNITS)
    steps = np.diff(values)
    if is_likely and max((steps > 0).mean(), (steps < 0).mean()) >= _MOSTLY:
        return Clock.NUMBERS
    return Clock.COUNT if is_counter and (steps > 0).all() else None


def timeline(cells: Cells, found: dict[int, Clock], group: int | None, gaps: str | None) -> Timeline:
    """The order by the `found` clocks within each recording of the column `group`. Rows out of order are refused."""
    order, groups = np.arange(len(cells)), None
    is_break = np.zeros(len(cells) - 1, bool)
    if group is not None:
        numbers: dict[object, int] = {}
        groups = np.array([numbers.setdefault(name, len(numbers)) for name in cells.labels(group, ()).tolist()])
        order = np.argsort(groups, kind="stable")
        is_break = np.diff(groups[order]) != 0
    if (times := _times(cells, found, order)) is not None:
        steps = np.where(is_break, 0, np.diff(times))
        if (steps < 0).sum() > _MOSTLY * np.count_nonzero(steps):  # The newest row stands first.
            order, is_break, steps = order[::-1], is_break[::-1], -steps[::-1]
        if (steps < 0).any():
            before, row = order[(steps < 0).argmax() :][:2]
            raise ValueError(
                f"{cells.place(row)}: the rows are out of order, as its time is before that of {cells.place(before)}. "
                "Sort them by time. For several recordings, name the column that tells them apart with group. "
                "To take the rows as they stand, give time=False."
            )
        if gaps != "ignore":
            is_gap = _gaps(steps)
            if gaps is None and is_gap.any():
                warnings.warn(
                    f"{cells.place(order[is_gap.argmax() + 1])}: a gap in time comes before it ({is_gap.sum()} in all), "
                    "and no window spans a gap. Give gaps='split' to confirm this, or gaps='ignore'.",
                    stacklevel=3,
                )
            is_break = is_break | is_gap
    edges = np.concatenate([[0], np.flatnonzero(is_break) + 1, [len(cells)]])
    return Timeline(order if (np.diff(order) != 1).any() else None, edges, None if groups is None else groups[order])


def _gaps(steps: np.ndarray) -> np.ndarray:
    """A clock that is coarser than the rows repeats its values, so only the steps above 0 tell the usual one."""
    moving = steps[steps > 0]
    if not len(moving):
        return steps > 0
    usual = np.median(moving)
    return steps > usual + max(usual / 2, _JITTER_MARGIN * float(np.median(abs(moving - usual))))


def _times(cells: Cells, found: dict[int, Clock], order: np.ndarray) -> np.ndarray | None:
    """The time of the rows in `order`, by the best of the clocks."""
    if not found:
        return None
    best = max(found.values())
    if best == Clock.UNREADABLE:
        first = cells.values(next(iter(found)), 1)[0]
        warnings.warn(
            f"{cells.place(0)}: cannot read the time {first!r}, so the rows are taken to be in order and without gaps. "
            "Give time=False to confirm this.",
            stacklevel=4,
        )
        return None
    # Beside the time of each row, a table may have that of a whole recording.
    candidates = [_read(cells, position)[order] for position, clock in found.items() if clock == best]
    times = max(candidates, key=lambda each: np.count_nonzero(np.diff(each)))
    of_day = [position for position, clock in found.items() if clock == Clock.TIMES_OF_DAY]
    if best == Clock.DATES and of_day and not (np.diff(times) % timestamps.DAY).any():
        return times + _read(cells, of_day[0])[order]
    if best == Clock.TIMES_OF_DAY and times.max() <= timestamps.DAY:
        return np.unwrap(times, period=timestamps.DAY)
    return times


def _read(cells: Cells, position: int) -> np.ndarray:
    if position in cells.text or position == cells.index:
        values = cells.values(position)
        is_typed = values.dtype.kind in "Mm"
        times = _elapsed(values) if is_typed else timestamps.seconds(values.tolist())
        if np.isnan(times).any():
            row = int(np.isnan(times).argmax())
            raise ValueError(
                f"{cells.place(row)}: expected a time such as {str(values[0])!r}, got {str(values[row])!r}"
            )
        return times
    numbers = cells.numbers((position,))[:, 0].astype(np.float64)
    # Dates such as 20240131 jump at the end of each month.
    for digits in (8, 12, 14):
        if 1900 <= numbers.min() / 10 ** (digits - 4) <= numbers.max() / 10 ** (digits - 4) < 2100:
            texts = (f"{number:.0f}" for number in numbers.tolist())
            times = timestamps.seconds([f"{text[:8]}T{text[8:] or '00'}" for text in texts])
            return numbers if np.isnan(times).any() else times
    return numbers


def _elapsed(values: np.ndarray) -> np.ndarray:
    """NumPy's times as seconds. Its months and years have no fixed length until they are dates."""
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in ("Y", "M"):
        values = values.astype("datetime64[D]")
    return (values - values[0]) / np.timedelta64(1, "s")
