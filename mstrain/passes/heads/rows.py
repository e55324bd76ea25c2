"""A last layer's weights, class by class."""

from typing import NamedTuple

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Node
from mstrain.ops import attributes
from mstrain.ops.evaluate import apply, evaluate
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.weight_axes import output_axis
from mstrain.passes.heads.finding import Head, LastLayer


class LayerWeights(NamedTuple):
    """A layer's weight and bias, with its output channels on the first axis of both."""

    weight: np.ndarray
    bias: np.ndarray

    def scaled(self, factors: np.ndarray) -> "LayerWeights":
        return LayerWeights((self.weight.T * factors).T, self.bias * factors)

    def shifted(self, offsets: np.ndarray) -> "LayerWeights":
        return LayerWeights(self.weight, self.bias + offsets)


def seeded_rows(shape: tuple[int, ...], rng: np.random.Generator) -> LayerWeights:
    """A new layer, drawn from PyTorch's range, with a bias of 0."""
    bound = np.prod(shape[1:]) ** -0.5
    return LayerWeights(rng.uniform(-bound, bound, shape), np.zeros(shape[0]))


def weight_position(context: GraphContext, layer: Node) -> int:
    return 0 if layer.input(0) not in context.data else 1


def channel_axis_of_weight(context: GraphContext, layer: LastLayer) -> int | None:
    position = weight_position(context, layer.node)
    return output_axis(layer.node, position, len(context.shape(layer.node.inputs[position])))


def row_shape(context: GraphContext, layer: LastLayer) -> tuple[int, ...]:
    """The shape of one output channel's weights."""
    shape = context.shape(layer.node.inputs[weight_position(context, layer.node)])
    axis = channel_axis_of_weight(context, layer)
    return tuple(int(size) for other, size in enumerate(shape) if other != axis)  # type: ignore[arg-type]


def stored_rows(context: GraphContext, layer: LastLayer) -> LayerWeights:
    weight = _contents(context, layer.node.inputs[weight_position(context, layer.node)])
    axis = channel_axis_of_weight(context, layer)
    weight = weight[None] if axis is None else np.moveaxis(weight, axis, 0)
    rows = LayerWeights(weight, np.zeros(len(weight)))
    return rows.shifted(_vector(context, layer.node, layer.node.input(2), rows)) if layer.node.input(2) else rows


def folded(head: Head, rows: LayerWeights, node: Node) -> LayerWeights:
    """The rows of a layer that has taken in `node`, a step with values or places of its own for each class."""
    context, (source,) = head.context, head.operands(node)
    vectors = (_vector(context, node, name, rows) for name in node.inputs if name != source)
    if node.op in ("Add", "BiasAdd"):
        return rows.shifted(next(vectors))
    if node.op == "Mul":
        return rows.scaled(next(vectors))
    if node.op in ("Sub", "Div") and node.input(0) == source:
        return rows.shifted(-next(vectors)) if node.op == "Sub" else rows.scaled(1 / next(vectors))
    if node.op == "BatchNorm":
        scale, offset, mean, variance = vectors
        return rows.shifted(-mean).scaled(scale / np.sqrt(variance + attributes(node)["epsilon"])).shifted(offset)
    span = head.class_span(source)
    if node.op not in ("Slice", "Gather", "Pad") or not span or span.high is not None:
        raise ModelError(f"{node} cannot be folded into the last layer")
    # Number the classes from 1, so that padding picks a row of zeros.
    shape = [1] * len(context.shape(source))
    shape[span.axis] = -1
    numbers = np.arange(1, len(rows.bias) + 1, dtype=np.int32).reshape(shape)
    others = [context.constant(name) for name in node.inputs[1:]]
    picked = np.asarray(apply(context.sizes.resolved(node), [numbers, *others])[0]).ravel()
    return LayerWeights(*(np.concatenate([np.zeros_like(part[:1]), part])[picked] for part in rows))


def with_more_classes(rows: LayerWeights, layer: LastLayer, added: int) -> LayerWeights:
    """New classes start at the mean of the old, so that they outscore none until they have trained."""

    def extended(part: np.ndarray) -> np.ndarray:
        grouped = part.reshape(layer.outer, -1, layer.inner, *part.shape[1:])
        new = grouped.mean(1, keepdims=True).repeat(added, 1)
        return np.concatenate([grouped, new], 1).reshape(-1, *part.shape[1:])

    return LayerWeights(*map(extended, rows))


def _contents(context: GraphContext, name: str) -> np.ndarray:
    """The value of a stored tensor, or of one that stored tensors alone give."""
    graph = context.graph.cut([name])
    if graph.inputs:
        raise ModelError(f"the last layer's {name!r} depends on the model's inputs")
    return np.asarray(evaluate(graph, ())[0])


def _vector(context: GraphContext, node: Node, name: str, rows: LayerWeights) -> np.ndarray:
    values = _contents(context, name).ravel()
    if values.size not in (1, len(rows.bias)):
        raise ModelError(f"{node} cannot be folded into the last layer, as {name!r} differs from place to place")
    return values
