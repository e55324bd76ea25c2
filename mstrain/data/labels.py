"""Class names: their typos, and the numbers that a model gets for them."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.data import numerals

_MOST_LISTED = 20
_RARE = 0.05


def key(name: str) -> str:
    """The name of a column or a class, normalised in letter case and in the spacing between its words."""
    return re.sub(r"(?<=[^\s_-])[\s_-]+(?=[^\s_-])", " ", unicodedata.normalize("NFKC", name).casefold().strip())


def is_whole(values: np.ndarray) -> bool:
    """Whether all values are whole numbers."""
    values = np.asarray(values)
    return values.dtype.kind in "biu" or (values.dtype.kind == "f" and bool((values == np.floor(values)).all()))


def listed(names: Collection[str]) -> str:
    """The first few names, for a message."""
    return checks.first_few(map(repr, names), _MOST_LISTED)


def class_names(argument: str, classes: Any) -> tuple[str, ...]:
    """A user's list of classes, as text."""
    if isinstance(classes, str | Mapping) or not isinstance(classes, Iterable):
        raise TypeError(f"{argument}: expected a list of names, got {classes!r}")
    names = tuple(map(_name, classes))
    if len(set(names)) != len(names) or not names:
        raise ValueError(f"{argument}: expected distinct names, got {list(names)}")
    return names


def recorded_names(metadata: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The class names in a model's metadata."""
    return None if metadata.get("classes") is None else class_names("the model's classes", metadata["classes"])


def sorted_names(labels: np.ndarray) -> tuple[str, ...]:
    """The classes that these labels name."""
    return tuple(sorted(set(map(_name, set(labels.flat)))))


def class_numbers(labels: np.ndarray, names: tuple[str, ...], place: Callable[[int], str]) -> np.ndarray:
    """Each label's place among `names`. Numbers are found by value, and stay as they are if no name is a number."""
    is_text = labels.dtype.kind in "OSU"
    if is_text:
        numbers: dict[Any, int] = {name: number for number, name in enumerate(names)}
    else:
        values = [numerals.parse(name, ".") if any(map(str.isdecimal, name)) else None for name in names]
        numbers = {_as_label(value, labels.dtype): number for number, value in enumerate(values) if value is not None}
        if not numbers or labels.size != len(labels):
            return labels
    found = {}
    for label in dict.fromkeys(labels.flat):
        if (number := numbers.get(_name(label) if is_text else label)) is None:
            name = _name(label)
            where = place(next(index[0] for index, other in np.ndenumerate(labels) if _name(other) == name))
            raise ValueError(
                f"{where}: {name!r} is not one of the classes {listed(names)}.{checks.suggestion(name, names)}"
            )
        found[label] = number
    return np.fromiter(map(found.get, labels.flat), np.int32, labels.size).reshape(labels.shape)


def place_in_y(index: int) -> str:
    """Where a label is, for a message."""
    return f"y[{index}]"


def rarest_class(numbers: np.ndarray, names: list[str], place: Callable[[int], str]) -> str:
    """A sentence that names the class with the fewest examples. If there are too many classes, it is likely a typo."""
    classes, first, counts = np.unique(numbers, return_index=True, return_counts=True)
    rarest = counts.argmin()
    where = place(int(np.unravel_index(first[rarest], numbers.shape)[0]))
    return f"The rarest is {names[classes[rarest]]!r}, with {counts[rarest]} of the labels: see {where}."


def find_typo(counts: Mapping[str, int], known: Collection[str]) -> tuple[str, str] | None:
    """The first label that is likelier a typo than a class, and why. `counts` has how often each text occurs."""
    # Beside "+", "-" is a class and no dash for a missing one.
    known = {*known, "-"} if "+" in counts else known
    total, worded = sum(counts.values()), sum(count for text, count in counts.items() if not numerals.is_number(text))
    spellings: dict[str, str] = {}
    for text, count in counts.items():
        # "a" and "A" are plausible classes; "cat" and "Cat" are more likely a typo.
        other = spellings.setdefault(key(text).rstrip(".\0") if len(text) > 2 else text, text)
        if text in known and other in known:
            continue
        if numerals.is_missing(text):
            return text, f"the label is missing ({text!r}). Fill it in, or name it in classes"
        if other != text:
            return text, f"{text!r} is nearly {other!r}. Spell them alike, or name both in classes"
        if numerals.is_word(text) and 2 * worded < total and (count == 1 or worded < _RARE * total):
            return text, f"{text!r} stands among labels that are numbers. Correct it, or name it in classes"
    return None


def _name(label: Any) -> str:
    if isinstance(label, float | np.floating | bool | np.bool_) and float(label).is_integer():
        label = int(label)
    # macOS spells accents in file names as separate characters.
    return unicodedata.normalize("NFC", label.decode() if isinstance(label, bytes) else str(label))


def _as_label(value: float, dtype: np.dtype) -> Any:
    """The value as a label of this type would hold it: 0.1 is another number in 32 bits."""
    return dtype.type(value) if dtype.kind == "f" else value
