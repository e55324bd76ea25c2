"""Labels that would be too large to hold, and are made when they are read."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np


class LazyRows(ABC):
    """It is indexed along its first axis as an array is, and `np.asarray` gives all of it."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self, indices: np.ndarray) -> np.ndarray: ...

    def __getitem__(self, indices: Any) -> np.ndarray:
        if isinstance(indices, slice):
            return self.rows(np.arange(*indices.indices(len(self))))
        return self.rows(np.asarray(indices)) if np.ndim(indices) else self.rows(np.array([indices]))[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    @cached_property
    def _first(self) -> np.ndarray:
        return self[:1]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._first.shape[1:]

    @property
    def ndim(self) -> int:
        return self._first.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._first.dtype
