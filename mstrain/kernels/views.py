"""Tensors that are read or written through strides, so that transposes, slices and broadcasts move nothing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mstrain.graph.windows import Ints
from mstrain.kernels.codegen.ir import Index


class View(NamedTuple):
    """Elements of a dense tensor, which is a name in a graph and a number among a kernel's operands."""

    tensor: Any
    offset: int
    shape: Ints
    strides: Ints

    @classmethod
    def whole(cls, tensor: Any, shape: Sequence[int]) -> "View":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(tensor, 0, tuple(shape), strides).broadcast(shape)

    def broadcast(self, shape: Sequence[int]) -> "View":
        """Return the view in a shape that its own broadcasts to."""
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides))
        return self._replace(shape=tuple(shape), strides=(0,) * (len(shape) - len(strides)) + strides)

    def permuted(self, axes: Sequence[int]) -> "View":
        """Return the view with only these axes, in this order."""
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    @property
    def mirrored(self) -> "View":
        """The view with its last two axes swapped."""
        return self.permuted([*range(len(self.shape) - 2), -1, -2])

    @property
    def has_runs(self) -> bool:
        """Whether the last axis is contiguous."""
        return self.strides[-1] == 1 or self.shape[-1] == 1

    @property
    def is_transposed(self) -> bool:
        """Whether another axis than the last is the contiguous one."""
        return 1 in self.strides and self.strides[-1] not in (0, 1)


def positions(number: Index, sizes: Sequence[int]) -> list[Index]:
    """Return the position on each axis of the element that has `number` in row-major order."""
    found: list[Index] = []
    for size in sizes[:0:-1]:
        found.append(number % size if size > 1 else 0)
        number = number // size
    return [number, *reversed(found)] if sizes else []


def distance(position: Sequence[Index], strides: Sequence[int]) -> Index:
    """Return the elements from a view's start to `position` on the axes that have `strides`."""
    total: Index = 0
    for index, stride in zip(position, strides):
        total = total + index * stride if stride else total
    return total


def collapsed(views: Sequence[View], apart: Sequence[int] = ()) -> list[View]:
    """Join the neighbouring axes that continue each other in all views, which have one shape, and drop those of size 1.

    An axis in `apart` is never joined to the one before it. At least one axis is left.
    """
    sizes: list[int] = []
    strides: list[list[int]] = []
    is_apart = False
    for axis, size in enumerate(views[0].shape):
        is_apart = is_apart or axis in apart
        steps = [view.strides[axis] for view in views]
        if size > 1:
            if sizes and not is_apart and strides[-1] == [size * step for step in steps]:
                size *= sizes.pop()
                strides.pop()
            sizes.append(size)
            strides.append(steps)
            is_apart = False
    if is_apart or not sizes:
        sizes.append(1)
        strides.append([1] * len(views))
    return [view._replace(shape=tuple(sizes), strides=steps) for view, steps in zip(views, zip(*strides))]
