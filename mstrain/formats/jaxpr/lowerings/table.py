"""The table of primitives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import TracedValue


class Equation(NamedTuple):
    """A primitive's name and parameters, and the shapes and dtypes of its results."""

    primitive: str
    params: dict[str, Any]
    results: list[TracedValue]

    @property
    def shape(self) -> dims.Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.results[0].dtype


Lowering = Callable[..., TracedValue | Sequence[TracedValue]]
F = TypeVar("F", bound=Lowering)
LOWERINGS: dict[str, Lowering] = {}
"""By primitive, a function of the emitter, the `Equation` and the operands."""


def lowers(*primitives: str) -> Callable[[F], F]:
    """Enter a function in `LOWERINGS`."""

    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(primitives, function))
        return function

    return register
