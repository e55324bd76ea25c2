"""From the grey levels, colours and palette indices of masks to class numbers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain import checks

Value = int | tuple[int, ...]
"""A grey level or a palette index, or else a colour."""

VOID = 255
"""What data sets such as PASCAL VOC and Cityscapes give to pixels without a class."""
_COLOR = 1 << 24
_WHITES = (255, 65535)


def color_codes(colors: np.ndarray) -> np.ndarray:
    """One number for each RGB colour: its level if it is grey, so that masks of several modes agree."""
    red, green, blue = np.moveaxis(colors.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, _COLOR | red << 16 | green << 8 | blue)


def code_of(value: Value) -> int:
    return value if isinstance(value, int) else int(color_codes(np.array(value)))


def value_of(code: int) -> Value:
    return code if code < _COLOR else tuple((code - _COLOR).to_bytes(3))


def checked_value(name: str, value: Any) -> Value:
    if not np.ndim(value):
        return checks.integer(name, value, minimum=0)
    color = tuple(checks.integer(name, part, minimum=0) for part in value)
    if len(color) != 3 or max(color) > 255:
        raise ValueError(f"{name}: expected a number or a colour (red, green, blue) from 0 to 255, got {value!r}")
    return color


def checked_values(name: str, values: Any) -> tuple[Value, ...]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name}: expected a list of numbers or colours, got {values!r}")
    checked = tuple(checked_value(name, value) for value in values)
    if not checked or len(set(map(code_of, checked))) != len(checked):
        raise ValueError(f"{name}: expected a distinct value for each class, got {list(checked)}")
    return checked


class Legend(NamedTuple):
    """What the pixels of masks stand for.

    Attributes:
        values: The value of each class, or None if the values are class numbers.
        ignore: The value of pixels that have no class.
    """

    values: tuple[Value, ...] | None
    ignore: Value | None

    @classmethod
    def recorded(cls, metadata: Mapping[str, Any]) -> "Legend | None":
        if "mask" not in metadata:
            return None
        mask = checks.instance("model.metadata['mask']", metadata["mask"], dict, "a dict")
        return cls.checked(mask.get("values"), mask.get("ignore"))

    @classmethod
    def checked(cls, values: Any, ignore: Any) -> "Legend":
        return cls(
            None if values is None else checked_values("values", values),
            None if ignore is None else checked_value("ignore", ignore),
        )

    @classmethod
    def guessed(
        cls, source: str, masks: Sequence[frozenset[int]], ignore: Value | None, ignored: int | None
    ) -> "Legend":
        """The legend that the codes in the `masks` suggest. `ignored` is the code of `ignore`."""
        codes = sorted(frozenset().union(*masks) - {ignored})
        if codes and codes[-1] >= _COLOR:
            colors = (value_of(code) if code >= _COLOR else (code,) * 3 for code in codes)
            return cls(tuple(sorted(colors)), ignore)
        for white in _WHITES:
            if codes in ([0, white], [white]):
                return cls((0, white), ignore)
        if ignore is None and codes == [0, 1, VOID] and not any({1, VOID} <= mask for mask in masks):
            raise ValueError(
                f"{source}: some masks hold 0 and 1, and others 0 and 255. Save them alike, "
                "or give ignore=255 if that marks pixels without a class."
            )
        return cls(None, VOID if ignore is None and VOID in codes and VOID - 1 not in codes else ignore)

    @property
    def has_colors(self) -> bool:
        return any(isinstance(value, tuple) for value in self.values or ())

    def metadata(self) -> dict[str, Any]:
        values = None if self.values is None else [np.array(value).tolist() for value in self.values]
        return {"mask": {"values": values, "ignore": np.array(self.ignore).tolist()}}
