"""GroupNorm and its gradient as sums for each example and channel, and arithmetic, which then become formulas."""

import math

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Layout, Reduction
from mstrain.ops import attributes
from mstrain.ops.training.gradient_nodes import forward_node, incoming_gradients
from mstrain.passes.fusion.plan import all_floats
from mstrain.passes.rewriter import Rewriter


class _GroupStatistics:
    """One layer's statistics. Images are seen as [N, cells, C], and what belongs to a group as [N, 1, C]."""

    def __init__(self, b: Rewriter, x: str, groups: int, epsilon: float) -> None:
        batch, *space, channels = b.types[x].shape
        self.b, self.groups, self.shape = b, groups or channels, (batch, math.prod(space), channels)
        self.x = b.reshape(x, self.shape)
        self.mean = self.group_mean(self.cell_sums(self.x))
        variance = self.group_mean(self.cell_sums(b.add("Square", self.centred())))
        self.inverse = b.add("Rsqrt", b.add("Add", variance, b.constant(np.float32(epsilon))))

    def centred(self) -> str:
        """A node of its own for each reader, so that it is never stored."""
        return self.b.add("Sub", self.x, self.mean)

    def cell_sums(self, value: str) -> str:
        return self.b.add("Reduce", value, kind=Reduction.SUM, axes=(1,), keepdims=True)

    def group_mean(self, sums: str) -> str:
        b, (batch, cells, channels) = self.b, self.shape
        if self.groups < channels:
            grouped = (batch, self.groups, channels // self.groups)
            means = b.add("Reduce", b.reshape(sums, grouped), kind=Reduction.MEAN, axes=(2,), keepdims=True)
            sums = b.reshape(b.add("Expand", means, shape=grouped), (batch, 1, channels))
        return b.add("Div", sums, b.constant(np.float32(cells)))

    def scaled(self, value: str, scale: str) -> str:
        return self.b.add("Mul", value, scale) if scale else value

    def forward(self, scale: str, offset: str) -> str:
        y = self.b.add("Mul", self.centred(), self.scaled(self.inverse, scale))
        return self.b.add("Add", y, offset) if offset else y

    def gradients(self, dy: str, scale: str) -> list[str]:
        """Those of the input, the scale and the offset."""
        b, dy = self.b, self.b.reshape(dy, self.shape)
        plain = self.cell_sums(dy)
        weighted = b.add("Mul", self.cell_sums(b.add("Mul", dy, self.centred())), self.inverse)
        shift, slope = (self.group_mean(self.scaled(sums, scale)) for sums in (plain, weighted))
        rest = b.add("Add", b.add("Mul", self.centred(), b.add("Mul", slope, self.inverse)), shift)
        dx = b.add("Mul", b.add("Sub", self.scaled(dy, scale), rest), self.inverse)
        return [dx, *(b.add("Reduce", sums, kind=Reduction.SUM, axes=(0,)) for sums in (weighted, plain))]


def spell_group_norms(graph: Graph) -> Graph:
    """Spell out each channels-last GroupNorm whose scale and offset have one float a channel, and its gradient."""
    b, norms = Rewriter(graph), dict[tuple, _GroupStatistics]()
    for node in graph.nodes:
        if not _is_plain_group_norm(graph, forward := forward_node(node)):
            b.keep(node)
            continue
        (x, scale, offset), attrs = map(forward.input, range(3)), attributes(forward)
        if (key := (x, attrs["groups"], attrs["epsilon"])) not in norms:
            norms[key] = _GroupStatistics(b, *key)
        if node.op == "Gradient":
            gradients = norms[key].gradients(incoming_gradients(node)[0], scale)
            results = [gradients[position] for position in node.attrs["wrt"]]
        else:
            results = [norms[key].forward(scale, offset)]
        for output, result in zip(node.outputs, results):
            b.add("Reshape", result, output=output, shape=graph.types[output].shape)
    return b.finish()


def _is_plain_group_norm(graph: Graph, node: Node) -> bool:
    if node.op != "GroupNorm" or attributes(node)["layout"] != Layout.CHANNELS_LAST:
        return False
    shape = graph.types[node.inputs[0]].shape
    has_vectors = all(graph.types[name].shape == shape[-1:] for name in node.inputs[1:] if name)
    return has_vectors and len(shape) > 1 and all_floats(graph, *node.inputs)
