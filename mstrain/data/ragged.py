"""Examples of different lengths, and the padded array that they make."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mstrain import checks


@dataclass(frozen=True, eq=False)
class Ragged:
    """Arrays of one rank, one for each example. It is indexed like the padded array, and `np.asarray` gives that.

    Attributes:
        examples: The arrays, in an array of objects.
        shapes: (examples, rank) sizes.
        padded_shape: What each example is padded to, at the end of each axis.
        fill: The value of the padding. None repeats the example's first position, which is valid wherever that is.
    """

    examples: np.ndarray
    shapes: np.ndarray
    padded_shape: tuple[int, ...]
    dtype: np.dtype
    fill: float | None = 0

    @classmethod
    def of(cls, name: str, values: Iterable[Any]) -> "Ragged":
        """`values`, padded to the longest. `name` is for messages."""
        arrays = [checks.numeric(f"{name}, example {index + 1}", value) for index, value in enumerate(values)]
        for index, array in enumerate(arrays):
            if array.ndim != arrays[0].ndim:
                raise ValueError(
                    f"{name}: expected examples with one number of axes, "
                    f"got shape {arrays[0].shape} in example 1 and {array.shape} in example {index + 1}"
                )
        # An empty list has no type of its own.
        dtypes = {array.dtype for array in arrays if array.size} or {np.dtype(np.int32)}
        if len({dtype.kind == "f" for dtype in dtypes}) > 1 and any(dtype.itemsize <= 2 for dtype in dtypes):
            raise ValueError(f"{name}: expected examples of one type, got {', '.join(sorted(map(str, dtypes)))}")
        shapes = np.array([array.shape for array in arrays], np.int64)
        examples = np.fromiter(arrays, object, len(arrays))
        return cls(examples, shapes, tuple(shapes.max(0).tolist()), np.result_type(*dtypes))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.padded_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, indices: Any) -> "Ragged":
        return Ragged(self.examples[indices], self.shapes[indices], self.padded_shape, self.dtype, self.fill)

    def padded_to(self, shape: np.ndarray) -> "Ragged":
        """These examples, padded to `shape`, or further where one is longer than that."""
        return replace(self, padded_shape=tuple(np.maximum(shape, self.shapes.max(0)).tolist()))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        padded = np.full(self.shape, self.fill or 0, dtype or self.dtype)
        for index, example in enumerate(self.examples):
            if self.fill is None and example.size:
                first = [slice(None if own == full else 1) for own, full in zip(example.shape, self.padded_shape)]
                padded[index] = example[tuple(first)]
            padded[index][tuple(map(slice, example.shape))] = example
        return padded


def outline(value: Any) -> tuple[int, ...]:
    """The shape of an array; for nested lists, the one that their first items suggest."""
    if isinstance(value, list | tuple):
        return (len(value), *outline(value[0])) if value else (0,)
    if is_list(value):
        return outline(list(value))
    return tuple(getattr(value, "shape", ()))


def is_list(value: Any) -> bool:
    """Whether `value` is a list, or a column of objects such as a frame has."""
    dtype = getattr(value, "dtype", None)
    return isinstance(value, list) or (isinstance(dtype, np.dtype) and dtype.hasobject and value.ndim == 1)


def differs_in_length(value: Any) -> bool:
    """Whether `value` holds arrays or lists of different shapes."""
    if isinstance(value, Ragged):
        return True
    if not is_list(value):
        return False
    outlines = map(outline, value)
    first = next(outlines, ())
    return bool(first) and any(other != first for other in outlines)


def parts(nested: Any) -> list[Any]:
    """The arrays or lists in tuples and dicts, in order."""
    if isinstance(nested, np.ndarray):
        return [nested]
    if isinstance(nested, tuple):
        return [part for item in nested for part in parts(item)]
    if isinstance(nested, Mapping):
        return parts(tuple(nested.values()))
    return [] if nested is None else [nested]


def map_parts(function: Callable[[Any], Any], nested: Any) -> Any:
    """`nested` with the function's result in place of each of its `parts`."""
    if isinstance(nested, tuple):
        return tuple([map_parts(function, item) for item in nested])
    if isinstance(nested, Mapping):
        return {key: map_parts(function, item) for key, item in nested.items()}
    return None if nested is None else function(nested)


def array_or_ragged(name: str, values: Any) -> Any:
    """`values` as an array of numbers, or as a `Ragged` if its examples differ in length."""
    if isinstance(values, Ragged) or (type(values) is np.ndarray and values.dtype.kind in "biuf"):
        return values
    return Ragged.of(name, values) if differs_in_length(values) else checks.numeric(name, values)


def within(sizes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(examples, *shape) flags: whether a position lies within its example's `sizes`, which are (examples, rank)."""
    flags = np.ones((len(sizes), *(1,) * len(shape)), bool)
    for own, positions in zip(sizes.T, np.indices(shape, sparse=True)):
        flags = flags & (positions[None] < own.reshape(-1, *(1,) * len(shape)))
    return flags
