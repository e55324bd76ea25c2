"""What is known of a value for every size of a graph's dynamic dimensions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mstrain.graph.symbolic.expressions import Dim, Dims, UndecidedError, is_static
from mstrain.graph.tensors import narrow_dtype


@dataclass(frozen=True, eq=False)
class SymbolicType:
    """A value's type, and its contents if they follow from constants and shapes.

    `shape`, `ndim`, `size` and `dtype` raise an `UndecidedError` where they are not known.

    Attributes:
        dims: The shape, or None if even the rank is not known.
        contents: An array of the value's own dtype for a constant. For a small value that depends on dynamic
            dimensions it has the dtype `object`, and None for each element that is not known.
    """

    dims: Dims | None = None
    known_dtype: np.dtype | None = None
    contents: np.ndarray | None = None

    @classmethod
    def of(cls, array: Any) -> "SymbolicType":
        """The type of anything that has a shape and a dtype, without its contents."""
        return cls(tuple(array.shape), narrow_dtype(array.dtype))

    @property
    def shape(self) -> Dims:
        if self.dims is None:
            raise UndecidedError("the rank of a value depends on a dynamic size or on the data")
        return self.dims

    @property
    def dtype(self) -> np.dtype:
        if self.known_dtype is None:
            raise UndecidedError("the type of a value depends on a dynamic size or on the data")
        return self.known_dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"

    @property
    def is_static(self) -> bool:
        return self.dims is not None and self.known_dtype is not None and is_static(*self.dims)

    @property
    def constant(self) -> np.ndarray | None:
        """The contents, if they are the same for all inputs."""
        return None if self.contents is None or self.contents.dtype == object else self.contents

    def with_shape(self, shape: Iterable[Dim], dtype: Any = None) -> "SymbolicType":
        """The type of another value, by default of the same dtype."""
        return SymbolicType(tuple(shape), self.known_dtype if dtype is None else narrow_dtype(dtype))

    def transpose(self, perm: Sequence[int]) -> "SymbolicType":
        return self.with_shape(self.shape[axis] for axis in perm)


def promoted_dtype(*types: SymbolicType | None) -> np.dtype:
    """The dtype of a sum or product of values of these types."""
    return narrow_dtype(np.result_type(*(kind.dtype for kind in types if kind)))
