"""Normalisations."""

import math

import numpy as np

from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.formats.ms.writer.lowerings.traced import traced
from mstrain.graph import Node
from mstrain.graph.enums import Reduction
from mstrain.ops import attributes

_SHORTEST_ROW = 192
"""For shorter rows of a LayerNorm, Lite 2.0 may start fewer threads than it has shared the rows among."""


@lowers("BatchNorm")
def _batch_norm(w: Writing, node: Node) -> Values:
    x, scale, offset, mean, var = node.inputs
    shape = w.sizes(x, [-1])
    if w.rank(x) not in (2, 4) or not all(
        w.is_fixed(name) and w.shape(name) == shape for name in node.inputs[1:] if name
    ):
        y = w("Mul", w("Sub", x, mean), w("Rsqrt", w("Add", var, node.attrs["epsilon"])))
        return _scaled(w, y, scale, offset)
    inputs = x, scale or w.literal(np.ones(shape)), offset or w.literal(np.zeros(shape)), mean, var
    return put(w, node.replace(inputs=inputs))


def _scaled(w: Writing, x: str, scale: str, offset: str) -> str:
    x = w("Mul", x, scale) if scale else x
    return w("Add", x, offset) if offset else x


def _standardized(w: Writing, x: str, axes: tuple[int, ...], epsilon: float) -> tuple[str, str, str]:
    mean = w("Reduce", x, kind=Reduction.MEAN, axes=axes, keepdims=True)
    centred = w("Sub", x, mean)
    var = w("Reduce", w("Square", centred), kind=Reduction.MEAN, axes=axes, keepdims=True)
    return w("Mul", centred, w("Rsqrt", w("Add", var, epsilon))), mean, var


@lowers("LayerNorm")
def _layer_norm(w: Writing, node: Node) -> Values:
    x, scale, offset = (node.input(position) for position in range(3))
    axis = attributes(node)["axis"] % w.rank(x)
    shape = w.shape(scale or offset) if scale or offset else w.shape(x)[axis:]
    fits = (
        shape and None not in shape and shape == w.shape(x)[-len(shape) :] and (not offset or w.shape(offset) == shape)
    )
    is_short = math.prod(size or 1 for size in w.shape(x)[axis:]) < _SHORTEST_ROW
    # Only Lite's training runtime fills the mean and variance.
    if not fits or (not w.training and (is_short or any(node.outputs[1:]))):
        y, *moments = _standardized(w, x, tuple(range(axis, w.rank(x))), node.attrs["epsilon"])
        return _scaled(w, y, scale, offset), *moments
    sizes = w.sizes(x, slice(-len(shape), None))
    inputs = x, scale or w.literal(np.ones(sizes)), offset or w.literal(np.zeros(sizes))
    outputs = (node.output(0), node.output(1), node.output(2)) if w.training else node.outputs[:1]
    node = node.replace(inputs=inputs, outputs=outputs, attrs={**node.attrs, "axis": axis})
    return put(w, node, begin_params_axis=w.rank(x) - len(shape), elementwise_affine=True)


@lowers("GroupNorm")
def _group_norm(w: Writing, node: Node) -> Values:
    x, (channels,) = node.inputs[0], w.sizes(node.inputs[0], [-1])
    groups = attributes(node)["groups"] or channels
    grouped = w("Reshape", x, shape=(0, -1, groups, channels // groups), copy_zeros=True)
    y = w.reshape_like(_standardized(w, grouped, (1, 3), node.attrs["epsilon"])[0], x)
    return _scaled(w, y, node.input(1), node.input(2))


@lowers("LRN")
def _local_response_norm(w: Writing, node: Node) -> Values:
    x, attrs = node.inputs[0], node.attrs
    if w.rank(x) == 4 and attrs["size"] % 2:
        fields = {"depth_radius": attrs["size"] // 2, "alpha": attrs["alpha"] / attrs["size"]}
        return w.emit("LRN", [x], node.outputs, **fields, bias=attrs["bias"], beta=attrs["beta"])
    return traced(w, node)
