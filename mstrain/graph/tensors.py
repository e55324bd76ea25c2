"""Stored tensors, and the 32-bit types that graphs compute in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_NARROW = {"float16": "float32", "bfloat16": "float32", "float64": "float32", "int64": "int32", "uint64": "uint32"}


@dataclass(frozen=True, eq=False)
class Quantized:
    """A float32 tensor kept as integers: `(values - zero_point) * scale + offset`.

    The three parameters have one shape, with the rank of `values`, and vary along at most one axis.
    """

    values: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    offset: np.ndarray

    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def parts(self) -> tuple[np.ndarray, ...]:
        return self.values, self.scale, self.zero_point, self.offset

    def transpose(self, perm: tuple[int, ...]) -> "Quantized":
        return Quantized(*(part.transpose(perm) for part in self.parts))

    def expand(self) -> Any:
        """The float32 values, as the kind of array that the parts are."""
        return (self.values.astype(np.float32) - self.zero_point.astype(np.float32)) * self.scale + self.offset

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.expand(), dtype or self.dtype)


Stored = np.ndarray | Quantized


def narrow_dtype(dtype: DTypeLike) -> np.dtype:
    """The type that a graph computes in, for values of `dtype`."""
    resolved = np.dtype(dtype)
    return np.dtype(_NARROW.get(resolved.name, resolved))


def narrow(values: Any, name: str = "tensor") -> np.ndarray:
    """Convert `values` to the type that a graph computes in, refusing integers that would not fit."""
    array = np.asarray(values)
    return convert(array, narrow_dtype(array.dtype), name)


def convert(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Convert `array` to `dtype`, refusing integers that would not fit."""
    if array.dtype == dtype:
        return array
    if dtype.kind in "iu" and array.size:
        bounds = np.iinfo(dtype)
        for extreme in (array.min().item(), array.max().item()):
            if not bounds.min <= extreme <= bounds.max:
                raise ValueError(f"{name}: the value {extreme} does not fit in {dtype}")
    with np.errstate(over="ignore"):
        return array.astype(dtype)
