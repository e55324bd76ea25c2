"""GroupNorm and its gradient as sums for each example and channel, and arithmetic, which then become formulas."""

import math

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Layout, Reduction
from mstrain.ops import attributes
from mstrain.ops.training.gradient_nodes import forward_node, incoming_gradients
from mstrain.passes.fusion.builder import all_floats
from mstrain.passes.rewriter import Rewriter


class _GroupStatistics:
    """One layer's statistics. Images are seen as [N, cells, C], and what belongs to a group as [N, 1, C]."""

    def __init__(self, builder: Rewriter, x: str, groups: int, epsilon: float) -> None:
        batch, *space, channels = builder.types[x].shape
        self.builder, self.groups, self.shape = builder, groups or channels, (batch, math.prod(space), channels)
        self.x = builder.reshape(x, self.shape)
        self.mean = self.group_mean(self.cell_sums(self.x))
        variance = self.group_mean(self.cell_sums(builder.add("Square", self.centred())))
        self.inverse = builder.add("Rsqrt", builder.add("Add", variance, builder.constant(np.float32(epsilon))))

    def centred(self) -> str:
        """A node of its own for each reader, so that it is never stored."""
        return self.builder.add("Sub", self.x, self.mean)

    def cell_sums(self, value: str) -> str:
        return self.builder.add("Reduce", value, kind=Reduction.SUM, axes=(1,), keepdims=True)

    def group_mean(self, sums: str) -> str:
        builder, (batch, cells, channels) = self.builder, self.shape
        if self.groups < channels:
            grouped = (batch, self.groups, channels // self.groups)
            means = builder.add("Reduce", builder.reshape(sums, grouped), kind=Reduction.MEAN, axes=(2,), keepdims=True)
            sums = builder.reshape(builder.add("Expand", means, shape=grouped), (batch, 1, channels))
        return builder.add("Div", sums, builder.constant(np.float32(cells)))

    def scaled(self, value: str, scale: str) -> str:
        return self.builder.add("Mul", value, scale) if scale else value

    def forward(self, scale: str, offset: str) -> str:
        y = self.builder.add("Mul", self.centred(), self.scaled(self.inverse, scale))
        return self.builder.add("Add", y, offset) if offset else y

    def gradients(self, dy: str, scale: str) -> list[str]:
        """Those of the input, the scale and the offset."""
        builder, dy = self.builder, self.builder.reshape(dy, self.shape)
        plain = self.cell_sums(dy)
        weighted = builder.add("Mul", self.cell_sums(builder.add("Mul", dy, self.centred())), self.inverse)
        shift, slope = (self.group_mean(self.scaled(sums, scale)) for sums in (plain, weighted))
        rest = builder.add("Add", builder.add("Mul", self.centred(), builder.add("Mul", slope, self.inverse)), shift)
        dx = builder.add("Mul", builder.add("Sub", self.scaled(dy, scale), rest), self.inverse)
        return [dx, *(builder.add("Reduce", sums, kind=Reduction.SUM, axes=(0,)) for sums in (weighted, plain))]


def spell_group_norms(graph: Graph) -> Graph:
    """Spell out each channels-last GroupNorm whose scale and offset have one float a channel, and its gradient."""
    builder, norms = Rewriter(graph), dict[tuple, _GroupStatistics]()
    for node in graph.nodes:
        if not _is_plain_group_norm(graph, forward := forward_node(node)):
            builder.keep(node)
            continue
        (x, scale, offset), attrs = map(forward.input, range(3)), attributes(forward)
        if (key := (x, attrs["groups"], attrs["epsilon"])) not in norms:
            norms[key] = _GroupStatistics(builder, *key)
        if node.op == "Gradient":
            gradients = norms[key].gradients(incoming_gradients(node)[0], scale)
            results = [gradients[position] for position in node.attrs["wrt"]]
        else:
            results = [norms[key].forward(scale, offset)]
        for output, result in zip(node.outputs, results):
            builder.add("Reshape", result, output=output, shape=graph.types[output].shape)
    return builder.finish()


def _is_plain_group_norm(graph: Graph, node: Node) -> bool:
    if node.op != "GroupNorm" or attributes(node)["layout"] != Layout.CHANNELS_LAST:
        return False
    shape = graph.types[node.inputs[0]].shape
    has_vectors = all(graph.types[name].shape == shape[-1:] for name in node.inputs[1:] if name)
    return has_vectors and len(shape) > 1 and all_floats(graph, *node.inputs)
