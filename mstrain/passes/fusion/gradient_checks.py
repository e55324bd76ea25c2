"""One pass over the gradients both checks that they are finite and takes their norm.

ok = AllFinite(loss, g, h); n = GlobalNorm(g, h)  ->  _, n = Check(g, h); ok, _ = Check(loss, n)
"""

from collections.abc import Sequence

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.kernels.parts.tensor_lists import batches_of
from mstrain.ops import OPS
from mstrain.passes.fusion.builder import FusionBuilder, all_floats

_CHECKED_AT_ONCE = 1 << 17  # floats of a gradient that is checked as soon as it is made, while it is cached


def origin(graph: Graph, name: str) -> str:
    """The value that `name` is a reshape of, or itself."""
    while (node := graph.producers.get(name)) and OPS[node.op].reshapes:
        name = node.inputs[0]
    return name


def is_norm(graph: Graph, node: Node | None) -> bool:
    """Whether a node is a norm that the check's kernel computes."""
    return node is not None and node.op == "GlobalNorm" and all_floats(graph, *node.inputs)


class GradientCheck:
    """Appends the calls for an AllFinite node, and for the norms of the graph.

    Attributes:
        accepted: The node's result as a float, once it is appended.
    """

    def __init__(self, builder: FusionBuilder, node: Node) -> None:
        self._builder, self._node, graph = builder, node, builder.source
        self.accepted = builder.value(())
        # For each checked value, a smaller one that has the same norm, or else itself.
        checked = (origin(graph, name) for name in node.inputs if graph.types[name].size)
        self._stand_ins = {name: name for name in checked}
        self._covered_by: dict[str, str] = {}

    def note(self, name: str) -> None:
        """Take a value that has just been computed."""
        if name in self._stand_ins and self._builder.types[name].size >= _CHECKED_AT_ONCE:
            self.substitute(name, self._norm([name]))

    def substitute(self, name: str, stand_in: str) -> None:
        """Read `stand_in`, which has the same norm, in place of a checked value."""
        self._stand_ins[name] = stand_in

    def append_norm(self, node: Node) -> None:
        names = [self._builder.origin(name) for name in node.inputs]
        norm = self._norm([self._stand_ins.get(name, name) for name in names])
        if self._stand_ins.keys() >= set(names):
            self._covered_by |= dict.fromkeys(names, norm)
        # The square overflows where the sum of the squares did.
        self._builder.add("Sqrt", self._builder.add("Square", norm), output=node.outputs[0])

    def append_verdict(self) -> None:
        builder = self._builder
        zero = builder.constant(np.float32(0))
        self._norm(list(dict.fromkeys((self._stand_ins | self._covered_by).values())) or [zero], self.accepted)
        builder.keep(Node("Greater", (self.accepted, zero), self._node.outputs))

    def _norm(self, names: Sequence[str], verdict: str = "") -> str:
        builder = self._builder
        if len(batches := batches_of(names)) > 1:
            return self._norm([self._norm(batch) for batch in batches], verdict)
        builder.call("KernelCheckFinite", names, [builder.value((), verdict), norm := builder.value(())])
        return norm
