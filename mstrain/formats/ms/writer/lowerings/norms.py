"""Normalisations."""

import math

import numpy as np

from mstrain.formats.decompositions.builder import Values
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.graph import Node
from mstrain.ops import attributes

_SHORTEST_ROW = 192
"""For shorter rows of a LayerNorm, Lite 2.0 may start fewer threads than it has shared the rows among."""


@lowers("BatchNorm")
def _batch_norm(builder: LiteBuilder, node: Node) -> Values:
    x, scale, offset, mean, var = node.inputs
    shape = builder.sizes(x, [-1])
    has_vectors = all(builder.is_fixed(name) and builder.shape(name) == shape for name in node.inputs[1:] if name)
    if builder.rank(x) not in (2, 4) or not has_vectors:
        return builder.decompose(node)
    inputs = x, scale or builder.literal(np.ones(shape)), offset or builder.literal(np.zeros(shape)), mean, var
    return put(builder, node.replace(inputs=inputs))


@lowers("LayerNorm")
def _layer_norm(builder: LiteBuilder, node: Node) -> Values:
    x, scale, offset = (node.input(position) for position in range(3))
    axis = attributes(node)["axis"] % builder.rank(x)
    shape = builder.shape(scale or offset) if scale or offset else builder.shape(x)[axis:]
    ends_shape = shape and None not in shape and shape == builder.shape(x)[-len(shape) :]
    fits = ends_shape and (not offset or builder.shape(offset) == shape)
    is_short = math.prod(size or 1 for size in builder.shape(x)[axis:]) < _SHORTEST_ROW
    # Only Lite's training runtime fills the mean and variance.
    if not fits or (not builder.training and (is_short or any(node.outputs[1:]))):
        return builder.decompose(node)
    sizes = builder.sizes(x, slice(-len(shape), None))
    inputs = x, scale or builder.literal(np.ones(sizes)), offset or builder.literal(np.zeros(sizes))
    outputs = (node.output(0), node.output(1), node.output(2)) if builder.training else node.outputs[:1]
    node = node.replace(inputs=inputs, outputs=outputs, attrs={**node.attrs, "axis": axis})
    return put(builder, node, begin_params_axis=builder.rank(x) - len(shape), elementwise_affine=True)


@lowers("LRN")
def _local_response_norm(builder: LiteBuilder, node: Node) -> Values:
    x, attrs = node.inputs[0], node.attrs
    if builder.rank(x) == 4 and attrs["size"] % 2:
        fields = {"depth_radius": attrs["size"] // 2, "alpha": attrs["alpha"] / attrs["size"]}
        return builder.emit("LRN", [x], node.outputs, **fields, bias=attrs["bias"], beta=attrs["beta"])
    return builder.decompose(node)
