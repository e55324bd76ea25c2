"""What a kernel function takes and returns while a step is scheduled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Tensor:
    """A dense, row-major array without contents.

    Attributes:
        slot: The number of its memory within a `Trace`. A reshaped tensor keeps it.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    slot: int

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        if tuple(shape) == self.shape:
            return self
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape a tensor of shape {self.shape} to {tuple(shape)}")
        return Tensor(tuple(shape), self.dtype, self.slot)
