"""Folding a frozen BatchNorm into the frozen layer before it."""

from collections.abc import Collection
from typing import Any

import numpy as np

from mstrain.graph import Graph, Node, Quantized
from mstrain.graph.enums import Layout
from mstrain.ops import OPS, attributes
from mstrain.ops.evaluate import apply
from mstrain.passes.analysis.weight_axes import output_axis
from mstrain.passes.rewriter import Rewriter


def fold_batch_norm(graph: Graph, frozen: Collection[str] = ()) -> Graph:
    """Fold each inference-form BatchNorm of a specialised graph into the Conv, ConvTranspose or MatMul before it.

        BatchNorm(Conv(x, w, b), scale, offset, mean, var)  ->  Conv(x, w * gain, (b - mean) * gain + offset)

    with `gain = scale / sqrt(var + epsilon)`. The tensors of both nodes must follow from constants and the variables in
    `frozen` alone. Constants are computed here; variables get the few nodes that compute the new tensors. It declines
    if anything else reads the layer's result, or if a tensor is quantised.
    """
    fixed = _fixed_values(graph, frozenset(frozen))
    folder = _NormFolder(graph)
    for node in graph.nodes:
        layer = graph.producers.get(node.inputs[0]) if node.op == "BatchNorm" else None
        if (
            layer is not None
            and OPS[layer.op].is_affine
            and graph.sole_reader(node.inputs[0]) is node
            and fixed.issuperset(filter(None, (*layer.inputs[1:], *node.inputs[1:])))
            and (gain_shape := _gain_shape(graph, layer, node)) is not None
        ):
            folder.fold(layer, node, gain_shape)
        else:
            folder.keep(node)
    return folder.finish()


def _fixed_values(graph: Graph, frozen: frozenset[str]) -> set[str]:
    fixed = {
        name
        for name, tensor in graph.tensors.items()
        if (name in frozen or name not in graph.variables)
        and name not in graph.updates
        and not isinstance(tensor, Quantized)
    }
    for node in graph.nodes:
        if fixed.issuperset(node.reads):
            fixed.update(node.outputs)
    return fixed


def _gain_shape(graph: Graph, layer: Node, norm: Node) -> tuple[int, ...] | None:
    """The shape in which one factor for each of the norm's channels meets the layer's weight, if there is one."""
    attrs, weight = attributes(layer), graph.types[layer.inputs[1]]
    layout = attributes(norm)["layout"]
    if layer.op == "MatMul":
        if weight.ndim != 2 or (graph.types[layer.outputs[0]].ndim > 2 and layout != Layout.CHANNELS_LAST):
            return None
    elif attrs["layout"] != layout or (layer.op == "ConvTranspose" and attrs["groups"] != 1):
        return None
    axis = output_axis(layer, 1, weight.ndim)
    return None if axis is None else (weight.shape[axis], *(1,) * (weight.ndim - axis - 1))


class _NormFolder(Rewriter):
    def fold(self, layer: Node, norm: Node, gain_shape: tuple[int, ...]) -> None:
        scale, offset, mean, var = norm.inputs[1:]
        channels = gain_shape[0]
        if any(self.types[name].shape != (channels,) for name in norm.inputs[1:] if name):
            self.keep(norm)
            return
        x, weight, bias = (layer.input(position) for position in range(3))
        epsilon = self.constant(np.float32(norm.attrs["epsilon"]), "epsilon")
        deviation = self._compute("Sqrt", self._compute("Add", var, epsilon))
        gain = self._compute("Div", scale, deviation) if scale else self._compute("Reciprocal", deviation)
        if bias and layer.op != "MatMul" and self.types[bias].ndim != 1:
            bias = self._compute("Reshape", bias, shape=(channels,))
        centred = self._compute("Sub", bias, mean) if bias else self._compute("Neg", mean)
        shift = self._compute("Mul", centred, gain)
        shift = self._compute("Add", shift, offset) if offset else shift
        spread = self._compute("Reshape", gain, shape=gain_shape) if len(gain_shape) > 1 else gain
        self.keep(layer.replace(inputs=(x, self._compute("Mul", weight, spread), shift), outputs=norm.outputs))

    def _compute(self, op: str, *inputs: str, **attrs: Any) -> str:
        values = [self.constant_value(name) for name in inputs]
        if any(value is None for value in values):
            return self.add(op, *inputs, output=self.fresh(f"{inputs[0]}/{op}"), **attrs)
        return self.constant(apply(Node(op, inputs, ("",), attrs), values)[0], f"{inputs[0]}/{op}")
