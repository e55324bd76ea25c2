"""The table of primitives."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import TracedValue
from mstrain.graph.registry import Registry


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


LOWERINGS = Registry[Callable[..., TracedValue | Sequence[TracedValue]]]()
"""By primitive, a function of the builder, the `Equation` and the operands."""
lowers = LOWERINGS.register
