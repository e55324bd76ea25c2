"""What a graph's outputs mean: whether they are probabilities, and where their classes lie."""

from typing import NamedTuple

from mstrain.graph import Builder, Graph, Node
from mstrain.graph.enums import Activation
from mstrain.ops import OPS, attributes
from mstrain.passes.analysis.channels import TO_NCHW, channel_axis, moved_axis


class Ending(NamedTuple):
    """A final Softmax or Sigmoid, and the nodes after it, which only rearrange its result or pick from it."""

    node: Node
    tail: tuple[Node, ...]

    def logits(self, builder: Builder, *, binary: bool) -> str:
        """Add the nodes that put the logits into the output's shape. If `binary`, their sigmoid is the output."""
        value = self.node.input(0)
        if binary and self.node.op == "Softmax":
            value = builder.add("LogOdds", value, name="loss", axis=attributes(self.node)["axis"])
        for node in self.tail:
            value = builder.add(node.op, value, *node.inputs[1:], name=node.name, **node.attrs)
        return value


def rearranges(node: Node) -> bool:
    """Whether a node's result holds just the elements of its input."""
    return OPS[node.op].reshapes or node.op in ("Identity", "Cast", "Transpose", "Dropout")


def find_ending(graph: Graph, output: str) -> Ending | None:
    tail: list[Node] = []
    while (node := graph.producers.get(output)) and (rearranges(node) or node.op in ("Gather", "Slice")):
        tail.insert(0, node)
        output = node.input(0)
    if node and (node.op == "Softmax" or (node.op == "Activation" and node.attrs["kind"] == Activation.SIGMOID)):
        return Ending(node, tuple(tail))
    return None


def _producer(graph: Graph, name: str) -> Node | None:
    """The last node before `name` that does more than pass a value on."""
    while (node := graph.producers.get(name)) and node.op in ("Identity", "Cast", "Dropout"):
        name = node.input(0)
    return node


def _softmax_axis(graph: Graph, name: str) -> int | None:
    node = _producer(graph, name)
    if node and node.op == "Transpose":
        return moved_axis(node, _softmax_axis(graph, node.input(0)))
    return attributes(node)["axis"] if node and node.op in ("Softmax", "LogSoftmax") else None


def class_axis(graph: Graph, output: str) -> int:
    """Classes lie on the axis of a final Softmax; else on axis 1 of a channels-first image; else on the last."""
    if (axis := _softmax_axis(graph, output)) is not None:
        return axis
    node = _producer(graph, output)
    if node and node.op == "Transpose" and node.attrs.get("perm") == TO_NCHW and channel_axis(graph, output) is None:
        return 1
    return 1 if channel_axis(graph, output) == 1 else -1
