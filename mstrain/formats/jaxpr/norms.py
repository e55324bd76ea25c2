"""Recognising normalisations: `(x - mean) / sqrt(var + epsilon)`, with or without a scale among the factors."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import Emitter, Value
from mstrain.graph.enums import Activation, Layout, Reduction
from mstrain.graph.windows import Ints, inverse
from mstrain.ops import OPS

_MOST_FACTORS = 3
_MOST_STEPS = 24
"""The longest chain of nodes from a value to its variance."""
_POLYNOMIAL = {"Add", "Sub", "Mul", "Square", "Transpose"}


class _Parts(NamedTuple):
    x: Value
    mean: Value
    var: Value
    epsilon: float


def normalization(at: Emitter, y: Value) -> Value | None:
    """A product as BatchNorm, LayerNorm or GroupNorm without scale and offset, times its other factor if it has one."""
    factors = _factors(at, y)
    if len(factors) > _MOST_FACTORS:
        return None
    centred = [x for x, divides in factors if not divides and x.shape == y.shape and at.made_by(x, "Sub")]
    spreads = {x: found for x, divides in factors if (found := _variance(at, x, divides))}
    if len(centred) != 1 or len(spreads) != 1:
        return None
    (spread, (var, epsilon)), (x, mean) = *spreads.items(), at.operands(centred[0], "Sub")
    others = list(factors)
    for used in (centred[0], spread):
        others.remove(next(factor for factor in others if factor[0] == used))
    if x.shape != y.shape or x.name not in at.on_data or x.ndim < 2:
        return None
    parts = _Parts(x, mean, var, epsilon)
    result = _batch_norm(at, parts) if at.on_data.isdisjoint((mean.name, var.name)) else _example_norm(at, parts)
    for other, divides in others if result else ():
        result = result and at.elementwise("Div" if divides else "Mul", result, other)
    return result


def _aligned(at: Emitter, y: Value, *ops: str) -> list[Value]:
    """The operands of the elementwise node behind `y`, reshaped as its result was."""
    inner = at.unshaped(y)
    operands = at.operands(inner, *ops)
    if dims.padded(inner.shape, y.ndim) == y.shape:
        return operands
    if all(x.shape in (inner.shape, ()) for x in operands):
        return [at.reshape(x, y.shape) if x.shape else x for x in operands]
    return []


def _factors(at: Emitter, y: Value, depth: int = _MOST_FACTORS - 1) -> list[tuple[Value, bool]]:
    """What is multiplied to give `y`, and whether each divides instead."""
    for op in ("Mul", "Div") if depth else ():
        if operands := _aligned(at, y, op):
            left, right = (_factors(at, x, depth - 1) for x in operands)
            return left + [(x, divides != (op == "Div")) for x, divides in right]
    return [(y, False)]


def _variance(at: Emitter, factor: Value, divides: bool) -> tuple[Value, float] | None:
    """`var` and `epsilon`, if the factor is `1 / sqrt(var + epsilon)`."""
    under = _aligned(at, factor, "Sqrt" if divides else "Rsqrt")
    if (power := _aligned(at, factor, "Pow")) and at.scalar(power[1]) == (0.5 if divides else -0.5):
        under = power
    terms = _aligned(at, under[0], "Add") if under else []
    for var, epsilon in (terms, terms[::-1]) if terms else ():
        if at.scalar(epsilon) is not None:
            return var, at.scalar(epsilon)
    return None


def channel_vector(at: Emitter, value: Value, image: Value, layout: str) -> Value | None:
    """`value` as a vector, if it broadcasts against `image` with one number for each channel."""
    axis = 1 if layout == Layout.CHANNELS_FIRST else image.ndim - 1
    expected = tuple(size if place == axis else 1 for place, size in enumerate(image.shape))
    fits = dims.padded(value.shape, image.ndim) == expected and dims.is_static(*expected)
    return at.reshape(value, (image.shape[axis],)) if fits else None


def _batch_norm(at: Emitter, parts: _Parts) -> Value | None:
    for layout in (Layout.CHANNELS_LAST, Layout.CHANNELS_FIRST):
        mean, var = (channel_vector(at, value, parts.x, layout) for value in (parts.mean, parts.var))
        if mean and var:
            # Statistics that the function closes over are constants, so they stay out of the slots that training moves.
            held = [
                at.emit("StopGradient", [x], x.shape) if at.unshaped(x).name in at.constants else x for x in (mean, var)
            ]
            return at.emit(
                "BatchNorm", [parts.x, None, None, *held], parts.x.shape, epsilon=parts.epsilon, layout=layout
            )
    long_axes = [axis for axis, size in enumerate(dims.padded(parts.mean.shape, parts.x.ndim)) if size != 1]
    if len(long_axes) != 1 or long_axes == [parts.x.ndim - 1]:
        return None
    order = (*(axis for axis in range(parts.x.ndim) if axis not in long_axes), *long_axes)
    x, mean, var = (at.transpose(at.reshape(x, dims.padded(x.shape, len(order))), order) for x in parts[:3])
    y = _batch_norm(at, _Parts(x, mean, var, parts.epsilon))
    return y and at.transpose(y, inverse(order))


class _NotPolynomialError(Exception):
    pass


class _Sample:
    """Values computed in float64 from random contents of one value.

    Only polynomials are followed, and two of those that agree at a random point are the same.
    """

    def __init__(self, at: Emitter, x: Value) -> None:
        self._at, self._source = at, at.unshaped(x)
        self._values = {self._source.name: np.random.default_rng(0).normal(1, 1, dims.at_batch(self._source.shape, 2))}
        self.x = self.of(x)
        self.moment_counts: set[int] = set()

    def of(self, value: Value, steps: int = _MOST_STEPS) -> Any:
        if (number := self._at.scalar(value)) is not None:
            return np.float64(number)
        if value.name not in self._values:
            self._values[value.name] = self._compute(value, steps)
        return self._values[value.name]

    def _compute(self, value: Value, steps: int) -> np.ndarray:
        node = self._at.producers.get(value.name)
        if node is None or not steps:
            raise _NotPolynomialError
        inputs, shape = [self._at.values.get(name, value) for name in node.inputs], dims.at_batch(value.shape, 2)
        numbers = [self._at.scalar(x) for x in inputs]
        sums = node.op == "Reduce" and node.attrs["kind"] in (Reduction.SUM, Reduction.MEAN)
        harmless = (node.op == "Div" and numbers[1]) or (node.op == "Pow" and numbers[1] == 2)
        # A variance that is computed from two means is clipped at 0 against rounding.
        harmless = harmless or (node.attrs.get("kind") == Activation.RELU and value.size != self._source.size)
        if not (node.op in (*_POLYNOMIAL, "Reshape", "Expand") or sums or harmless):
            raise _NotPolynomialError
        operands = [self.of(x, steps - 1) for x in inputs]
        if node.op in ("Reshape", "Expand"):
            return np.reshape(operands[0], shape) if node.op == "Reshape" else np.broadcast_to(operands[0], shape)
        if node.op == "Activation":
            return np.maximum(operands[0], 0)
        if sums:
            self.moment_counts.add(math.prod(shape))
        with np.errstate(all="ignore"):
            return OPS[node.op](*operands, **node.attrs)[0]


def _example_norm(at: Emitter, parts: _Parts) -> Value | None:
    x = parts.x
    try:
        sample = _Sample(at, x)
        moments = [np.broadcast_to(sample.of(value), sample.x.shape) for value in (parts.mean, parts.var)]
    except _NotPolynomialError:
        return None

    def is_over(shape: Ints, axes: Ints) -> bool:
        grouped = sample.x.reshape(shape)
        expected = grouped.mean(axes, keepdims=True), grouped.var(axes, keepdims=True)
        return all(np.allclose(a.reshape(shape), b, rtol=1e-6, atol=1e-9) for a, b in zip(moments, expected))

    axes = tuple(axis for axis, size in enumerate(dims.padded(parts.mean.shape, x.ndim)) if size == 1 and axis)
    trailing = tuple(range(x.ndim - len(axes), x.ndim))
    if axes and axes == trailing and is_over(sample.x.shape, axes):
        return _over_groups(at, x, axes[0], parts.epsilon) or _layer_norm(at, x, axes, parts.epsilon)
    for layout, groups, shape, over in _groupings(sample.x.shape, sample.moment_counts):
        if is_over(shape, over):
            return at.emit("GroupNorm", [x, None, None], x.shape, groups=groups, epsilon=parts.epsilon, layout=layout)
    return _layer_norm(at, x, axes, parts.epsilon) if axes and is_over(sample.x.shape, axes) else None


def _groupings(shape: Ints, moment_counts: set[int]) -> Iterator[tuple[Layout, int, Ints, Ints]]:
    """Each GroupNorm that takes that many moments: its layout and groups, and a shape with the axes that it reduces."""
    for groups in sorted(count // shape[0] for count in moment_counts if count >= shape[0]):
        if shape[-1] % groups == 0:
            yield Layout.CHANNELS_LAST, groups, (shape[0], -1, groups, shape[-1] // groups), (1, 3)
        if shape[1] % groups == 0:
            yield Layout.CHANNELS_FIRST, groups, (shape[0], groups, -1), (2,)


def _over_groups(at: Emitter, x: Value, axis: int, epsilon: float) -> Value | None:
    """GroupNorm for a norm over the last axes of [N, groups, channels / groups, *space]."""
    image = at.unshaped(x)
    if axis != 2 or x.ndim < 4 or image.shape != (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]):
        return None
    attrs = {"groups": x.shape[1], "epsilon": epsilon, "layout": Layout.CHANNELS_FIRST}
    return at.reshape(at.emit("GroupNorm", [image, None, None], image.shape, **attrs), x.shape)


def _layer_norm(at: Emitter, x: Value, axes: Ints, epsilon: float) -> Value:
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    x = at.transpose(x, order)
    return at.transpose(at.emit("LayerNorm", [x], x.shape, axis=-len(axes), epsilon=epsilon), inverse(order))
