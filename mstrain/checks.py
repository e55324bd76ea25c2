"""Argument checks and enum conversions, with uniform messages."""

import difflib
import math
import numbers
import re
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from typing import Any, TypeVar

import numpy as np

E = TypeVar("E", bound=StrEnum)

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def _expected(name: str, expectation: str, value: object) -> str:
    return f"{name}: expected {expectation}, got {value!r}"


def suggestion(text: str, options: Iterable[str]) -> str:
    """A sentence that offers the option nearest to `text`, or nothing."""
    nearest = difflib.get_close_matches(text, list(options), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_few(texts: Iterable[str], count: int) -> str:
    """The first `count` texts, for a message, as in "a, b and 5 more"."""
    texts = list(texts)
    shown = ", ".join(texts[:count])
    return f"{shown} and {len(texts) - count} more" if len(texts) > count else shown


def integer(name: str, value: Any, *, minimum: int | None = None) -> int:
    """Return `value` as an int that is at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(_expected(name, "an integer", value))
    if minimum is not None and int(value) < minimum:
        raise ValueError(_expected(name, f"an integer of at least {minimum}", value))
    return int(value)


def number(name: str, value: Any, *, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a finite float within the closed range."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(_expected(name, "a number", value))
    result = float(value)
    if not (math.isfinite(result) and minimum <= result <= maximum):
        limits = {"at least": minimum, "at most": maximum}
        bounds = " and ".join(f"{words} {limit}" for words, limit in limits.items() if math.isfinite(limit))
        raise ValueError(_expected(name, f"a finite number {bounds}".strip(), value))
    return result


def fraction(name: str, value: Any) -> float:
    """Return `value` as a float strictly between 0 and 1."""
    if not 0 < number(name, value) < 1:
        raise ValueError(_expected(name, "a number above 0 and below 1", value))
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool."""
    if not isinstance(value, bool | np.bool_) and not (isinstance(value, int) and value in (0, 1)):
        raise TypeError(_expected(name, "True or False", value))
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """Return the option that `value` spells, in any letter case."""
    expectation = "one of " + ", ".join(repr(str(option)) for option in options)
    if not isinstance(value, str):
        raise TypeError(_expected(name, expectation, value))
    for option in options:
        if option.lower() == value.lower():
            return option
    raise ValueError(f"{_expected(name, expectation, value)}.{suggestion(value.lower(), map(str, options))}")


def member(name: str, value: Any, enum: type[E]) -> E:
    """Return the member of `enum` that `value` spells, in any letter case."""
    return value if isinstance(value, enum) else enum(choice(name, value, list(enum)))


def instance(name: str, value: Any, kind: type | tuple[type, ...], expectation: str) -> Any:
    """Return `value` if it is a `kind`."""
    if not isinstance(value, kind):
        raise TypeError(_expected(name, expectation, value))
    return value


def texts(name: str, value: Any) -> tuple[str, ...]:
    """Return one string, or an iterable of them, as a tuple."""
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(_expected(name, "a string or a list of strings", value))
    return items


def byte_size(name: str, value: Any) -> int:
    """Return a count of bytes, given as a number or as text such as "256MB" (10^6) or "1.5GiB" (2^30)."""
    if not isinstance(value, str):
        return int(number(name, value, minimum=1))
    match = _SIZE.fullmatch(value)
    if not match:
        raise ValueError(_expected(name, "a size such as '256MB'", value))
    power = " kmgt".index((match[2] or " ").lower())
    return byte_size(name, float(match[1]) * (1024 if match[3] else 1000) ** power)


def size_text(size: float) -> str:
    """Spell a count of bytes in the form that `byte_size` reads, rounded up."""
    for unit, scale, smallest in (("GB", 1e9, 1e10), ("MB", 1e6, 1e6), ("kB", 1e3, 1e3)):
        if size >= smallest:
            return f"{math.ceil(size / scale * 10) / 10:g}{unit}"
    return f"{math.ceil(size)}B"


def numeric(name: str, values: Any) -> np.ndarray:
    """Return `values` as an array of numbers, without a copy where none is needed."""
    try:
        array = np.asarray(values)
        # A frame with columns of several types, such as floats and booleans, comes as objects.
        array = np.array(array.tolist()) if array.dtype == object and array.ndim else array
    except ValueError as error:
        raise ValueError(f"{name}: expected an array, but its rows differ in length") from error
    # Kind "V" without fields is bfloat16, or another type of ml_dtypes.
    if array.dtype.kind not in "biufV" or array.dtype.fields:
        raise TypeError(f"{name}: expected an array of numbers, got {type(values).__name__} of {array.dtype}")
    return array


def same_but_for_ones(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes of batches differ by axes of length 1 at most."""
    return first == second or (
        first[:1] == second[:1] and [n for n in first if n != 1] == [n for n in second if n != 1]
    )


def shape_text(shape: Sequence[Any]) -> str:
    """Spell a shape as a tuple, with open axes by their names or as "?"."""
    sizes = ", ".join("?" if size is None else str(size) for size in shape)
    return f"({sizes},)" if len(shape) == 1 else f"({sizes})"
