"""Numbers as spreadsheets and people write them."""

import math
import re
from collections.abc import Iterable

_MISSING = frozenset({"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"})

_CURRENCY = r"[$€£¥]"
_FORMATTED = re.compile(
    rf"(?P<bracket>\()?(?P<sign>[-+]?)(?:{_CURRENCY} ?)?(?P<digits>[-+]?[\d.,][\d.,' ]*?(?:e[-+]?\d+)?)"
    rf"(?P<minus>-)? ?(?:(?P<percent>%)|{_CURRENCY})?(?(bracket)\))"
)
_PLAIN = str.maketrans("\N{MINUS SIGN}\u2019\xa0\u202f\u2009\uff0d\uff0e\uff0c", "-'   -.,")
"""Typeset and full-width minus signs, apostrophes, spaces, points and commas."""
_LONGEST = 400
_TRUTHS = {"true": 1.0, "false": 0.0}
_BARE = {decimal: re.compile(rf"-?\d{{1,40}}(?:[{decimal}]\d+)?") for decimal in ".,"}
"""The usual spelling, which is read several times as fast."""
_GROUPED = {
    decimal: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}([{group}' ])\d{{3}}(?:\1\d{{3}})*|\d*)(?:[{decimal}]\d*)?(?:e[-+]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}


def parse(text: str, decimal: str) -> float | None:
    """The finite number that `text` spells with this decimal mark, if any."""
    if _BARE[decimal].fullmatch(text):
        return float(text.replace(",", "."))
    text = text.strip().lower().translate(_PLAIN)
    match = _FORMATTED.fullmatch(text) if len(text) <= _LONGEST else None
    if not match or not _GROUPED[decimal].fullmatch(digits := match["sign"] + match["digits"]):
        return _TRUTHS.get(text)
    try:
        value = float(re.sub(rf"[^-+\de{decimal}]", "", digits).replace(",", "."))
    except ValueError:
        return None
    if match["bracket"] or match["minus"]:
        value = -abs(value)
    if match["percent"]:
        value /= 100
    return value if math.isfinite(value) else None


def is_missing(text: str) -> bool:
    """Whether `text` stands for an absent value."""
    return text.strip().lower() in _MISSING


def is_number(text: str) -> bool:
    """Whether `text` is a number with either decimal mark."""
    return parse(text, ".") is not None or parse(text, ",") is not None


def is_word(text: str) -> bool:
    return not is_missing(text) and not is_number(text)


def decimal_mark(cells: Iterable[tuple[str, str]], delimiter: str) -> str:
    """The decimal mark of the first cell that is a number with only one of the two marks.

    Args:
        cells: The place and text of the cells that hold a point or a comma.

    Raises:
        ValueError: If there are only numbers such as 1,234, which either mark explains.
    """
    doubtful = None
    for place, text in cells:
        point, comma = parse(text, "."), parse(text, ",")
        if (point is None) != (comma is None):
            return "." if comma is None else ","
        # Points group thousands only where semicolons separate the cells.
        if point != comma and doubtful is None and ("," in text or delimiter == ";"):
            doubtful = f"{place}: {text!r} may be {point:g} or {comma:g}. Give the decimal mark: decimal='.' or ','"
    if doubtful:
        raise ValueError(doubtful)
    return "."
