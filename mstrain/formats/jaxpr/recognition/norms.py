"""Normalisations: `(x - mean) / sqrt(var + epsilon)`, with or without a scale among the factors."""

from collections.abc import Iterator
from typing import NamedTuple

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.emitter import JaxprBuilder, TracedValue
from mstrain.formats.jaxpr.recognition.sample import NotPolynomialError, Sample
from mstrain.graph.enums import Layout
from mstrain.graph.windows import Ints, inverse

_MOST_FACTORS = 3


class Norm(NamedTuple):
    """`(x - mean) / sqrt(var + epsilon)`, and the other factors of a product, with whether each divides."""

    x: TracedValue
    mean: TracedValue
    var: TracedValue
    epsilon: float
    others: list[tuple[TracedValue, bool]]


def normalization(at: JaxprBuilder, y: TracedValue) -> TracedValue | None:
    """A product as BatchNorm, LayerNorm or GroupNorm without scale and offset, times its other factor if it has one."""
    if not (norm := norm_in(at, y)):
        return None
    if at.on_data.isdisjoint((norm.mean.name, norm.var.name)):
        return batch_norm(at, norm)
    return _with_other_factors(at, _example_norm(at, norm), norm)


def norm_in(at: JaxprBuilder, y: TracedValue) -> Norm | None:
    """The parts of `y`, if it is a product that normalises a value."""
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
    return Norm(x, mean, var, epsilon, others) if x.shape == y.shape and x.name in at.on_data and x.ndim > 1 else None


def _with_other_factors(at: JaxprBuilder, y: TracedValue | None, norm: Norm) -> TracedValue | None:
    for other, divides in norm.others:
        y = y and at.elementwise("Div" if divides else "Mul", y, other)
    return y


def _aligned(at: JaxprBuilder, y: TracedValue, *ops: str) -> list[TracedValue]:
    """The operands of the elementwise node behind `y`, reshaped as its result was."""
    inner = at.unshaped(y)
    operands = at.operands(inner, *ops)
    if dims.padded(inner.shape, y.ndim) == y.shape:
        return operands
    if all(x.shape in (inner.shape, ()) for x in operands):
        return [at.reshape(x, y.shape) if x.shape else x for x in operands]
    return []


def _factors(at: JaxprBuilder, y: TracedValue, depth: int = _MOST_FACTORS - 1) -> list[tuple[TracedValue, bool]]:
    """What is multiplied to give `y`, and whether each divides instead."""
    for op in ("Mul", "Div") if depth else ():
        if operands := _aligned(at, y, op):
            left, right = (_factors(at, x, depth - 1) for x in operands)
            return left + [(x, divides != (op == "Div")) for x, divides in right]
    return [(y, False)]


def _variance(at: JaxprBuilder, factor: TracedValue, divides: bool) -> tuple[TracedValue, float] | None:
    """`var` and `epsilon`, if the factor is `1 / sqrt(var + epsilon)`."""
    under = _aligned(at, factor, "Sqrt" if divides else "Rsqrt")
    if (power := _aligned(at, factor, "Pow")) and at.scalar(power[1]) == (0.5 if divides else -0.5):
        under = power
    terms = _aligned(at, under[0], "Add") if under else []
    for var, epsilon in (terms, terms[::-1]) if terms else ():
        if at.scalar(epsilon) is not None:
            return var, at.scalar(epsilon)
    return None


def channel_vector(at: JaxprBuilder, value: TracedValue, image: TracedValue, layout: str) -> TracedValue | None:
    """`value` as a vector, if it broadcasts against `image` with one number for each channel."""
    axis = 1 if layout == Layout.CHANNELS_FIRST else image.ndim - 1
    expected = tuple(size if place == axis else 1 for place, size in enumerate(image.shape))
    fits = dims.padded(value.shape, image.ndim) == expected and dims.is_static(*expected)
    return at.reshape(value, (image.shape[axis],)) if fits else None


def batch_norm(at: JaxprBuilder, norm: Norm, **attrs: float) -> TracedValue | None:
    """`norm` through a BatchNorm, if its mean and variance are stored and vary along one axis."""
    return _with_other_factors(at, _per_channel(at, norm.x, norm.mean, norm.var, epsilon=norm.epsilon, **attrs), norm)


def _per_channel(
    at: JaxprBuilder, x: TracedValue, mean: TracedValue, var: TracedValue, **attrs: float
) -> TracedValue | None:
    for layout in (Layout.CHANNELS_LAST, Layout.CHANNELS_FIRST):
        vectors = [vector for value in (mean, var) if (vector := channel_vector(at, value, x, layout))]
        if len(vectors) == 2:
            # Statistics that the function closes over are constants, so they stay out of the slots that training moves.
            held = [
                at.emit("StopGradient", [v], v.shape) if at.unshaped(v).name in at.constants else v for v in vectors
            ]
            return at.emit("BatchNorm", [x, None, None, *held], x.shape, layout=layout, **attrs)
    long_axes = [axis for axis, size in enumerate(dims.padded(mean.shape, x.ndim)) if size != 1]
    if len(long_axes) != 1 or long_axes == [x.ndim - 1]:
        return None
    order = (*(axis for axis in range(x.ndim) if axis not in long_axes), *long_axes)
    x, mean, var = (at.transpose(at.reshape(v, dims.padded(v.shape, len(order))), order) for v in (x, mean, var))
    y = _per_channel(at, x, mean, var, **attrs)
    return y and at.transpose(y, inverse(order))


def _example_norm(at: JaxprBuilder, norm: Norm) -> TracedValue | None:
    x, epsilon = norm.x, norm.epsilon
    axes = tuple(axis for axis, size in enumerate(dims.padded(norm.mean.shape, x.ndim)) if size == 1 and axis)
    try:
        sample = Sample(at, x)
        is_layer_norm = sample.are_moments(norm.mean, norm.var, sample.x.shape, axes) and bool(axes)
    except NotPolynomialError:
        return None
    if is_layer_norm and axes == tuple(range(x.ndim - len(axes), x.ndim)):
        return _over_groups(at, x, axes[0], epsilon) or _layer_norm(at, x, axes, epsilon)
    for layout, groups, shape, over in _groupings(sample.x.shape, sample.moment_counts):
        if sample.are_moments(norm.mean, norm.var, shape, over):
            return at.emit("GroupNorm", [x, None, None], x.shape, groups=groups, epsilon=epsilon, layout=layout)
    return _layer_norm(at, x, axes, epsilon) if is_layer_norm else None


def _groupings(shape: Ints, moment_counts: set[int]) -> Iterator[tuple[Layout, int, Ints, Ints]]:
    """Each GroupNorm that takes that many moments: its layout and groups, and a shape with the axes that it reduces."""
    for groups in sorted(count // shape[0] for count in moment_counts if count >= shape[0]):
        if shape[-1] % groups == 0:
            yield Layout.CHANNELS_LAST, groups, (shape[0], -1, groups, shape[-1] // groups), (1, 3)
        if shape[1] % groups == 0:
            yield Layout.CHANNELS_FIRST, groups, (shape[0], groups, -1), (2,)


def _over_groups(at: JaxprBuilder, x: TracedValue, axis: int, epsilon: float) -> TracedValue | None:
    """GroupNorm for a norm over the last axes of [N, groups, channels / groups, *space]."""
    image = at.unshaped(x)
    if axis != 2 or x.ndim < 4 or image.shape != (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]):
        return None
    attrs = {"groups": x.shape[1], "epsilon": epsilon, "layout": Layout.CHANNELS_FIRST}
    return at.reshape(at.emit("GroupNorm", [image, None, None], image.shape, **attrs), x.shape)


def _layer_norm(at: JaxprBuilder, x: TracedValue, axes: Ints, epsilon: float) -> TracedValue:
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    x = at.transpose(x, order)
    return at.transpose(at.emit("LayerNorm", [x], x.shape, axis=-len(axes), epsilon=epsilon), inverse(order))
