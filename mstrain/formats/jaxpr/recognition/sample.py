"""Telling what a mean or a variance is taken over, by computing it on random numbers."""

import math
from typing import Any

import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import JaxprBuilder, TracedValue
from mstrain.graph import Node, Ref
from mstrain.graph.enums import Activation, Reduction
from mstrain.graph.windows import Ints
from mstrain.ops import OPS
from mstrain.ops.evaluate import apply

_BATCH = 2
_MOST_STEPS = 24
"""The longest chain of nodes from a value to its variance."""
_POLYNOMIAL = {"Add", "Sub", "Mul", "Square", "Transpose"}
_ON_SIZES = {"Gather", "Cast", "Add", "Sub", "Mul", "Greater", "Reshape"}


class NotPolynomialError(Exception):
    """The value is not a polynomial in the sampled one."""


class Sample:
    """Values computed in float64 from random contents of one value.

    Only polynomials are followed, and two of those that agree at a random point are the same.

    Attributes:
        moment_counts: The sizes of the sums and means that have been computed.
    """

    def __init__(self, at: JaxprBuilder, x: TracedValue) -> None:
        self._at, self._source = at, at.unshaped(x)
        self._values = {
            self._source.name: np.random.default_rng(0).normal(1, 1, dims.at_batch(self._source.shape, _BATCH))
        }
        self.x = self.of(x)
        self.moment_counts: set[int] = set()

    def of(self, value: TracedValue, steps: int = _MOST_STEPS) -> Any:
        if (number := self._at.scalar(value)) is not None:
            return np.float64(number)
        if value.name not in self._values:
            self._values[value.name] = self._compute(value, steps)
        return self._values[value.name]

    def _compute(self, value: TracedValue, steps: int) -> np.ndarray:
        node = self._at.producers.get(value.name)
        if node is None or not steps:
            raise NotPolynomialError
        inputs, shape = [self._at.values.get(name, value) for name in node.inputs], dims.at_batch(value.shape, _BATCH)
        if node.op == "Shape":
            return np.array(dims.at_batch(inputs[0].shape, _BATCH))
        if value.name not in self._at.on_data:
            return self._of_sizes(node, inputs, steps)
        if node.op == "Where" and inputs[0].size == 1 and inputs[0].name not in self._at.on_data:
            return self.of(inputs[1 if self.of(inputs[0], steps - 1) else 2], steps - 1)
        sums = node.op == "Reduce" and node.attrs["kind"] in (Reduction.SUM, Reduction.MEAN)
        harmless = node.op == "Div" and inputs[1].name not in self._at.on_data
        harmless = harmless or (node.op == "Pow" and self._at.scalar(inputs[1]) == 2)
        # A variance that is computed from two means is clipped at 0 against rounding.
        harmless = harmless or (node.attrs.get("kind") == Activation.RELU and value.size != self._source.size)
        if not (node.op in (*_POLYNOMIAL, "Reshape", "Expand") or sums or harmless):
            raise NotPolynomialError
        operands = [self.of(x, steps - 1) for x in inputs]
        if node.op in ("Reshape", "Expand"):
            return np.reshape(operands[0], shape) if node.op == "Reshape" else np.broadcast_to(operands[0], shape)
        if node.op == "Activation":
            return np.maximum(operands[0], 0)
        if sums:
            self.moment_counts.add(math.prod(shape))
        with np.errstate(all="ignore"):
            return OPS[node.op](*operands, **node.attrs)[0]

    def _of_sizes(self, node: Node, inputs: list[TracedValue], steps: int) -> np.ndarray:
        """A count of elements, which follows from the batch size."""
        if node.op not in _ON_SIZES or any(isinstance(value, Ref) for value in node.attrs.values()):
            raise NotPolynomialError
        operands = [np.asarray(self.of(x, steps - 1), x.dtype) for x in inputs]
        return np.asarray(apply(node, operands)[0], np.float64)

    def are_moments(self, mean: TracedValue, var: TracedValue, shape: Ints, axes: Ints) -> bool:
        """Whether they are the mean and variance over `axes` of the sample, once that has been given `shape`."""
        grouped = self.x.reshape(shape)
        found = [np.broadcast_to(self.of(value), self.x.shape).reshape(shape) for value in (mean, var)]
        expected = grouped.mean(axes, keepdims=True), grouped.var(axes, keepdims=True)
        return all(np.allclose(a, b, rtol=1e-6, atol=1e-9) for a, b in zip(found, expected))
