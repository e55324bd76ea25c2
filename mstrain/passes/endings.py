"""What a graph's values mean: where their channels lie, and whether they are probabilities."""

from typing import NamedTuple

from mstrain.graph import Builder, Graph, Node
from mstrain.graph.enums import Activation
from mstrain.ops import OPS, attributes
from mstrain.ops.registry import image_channel_axis
from mstrain.ops.shapes import transpose_perm

_KEEP_AXES = {"Softmax", "LogSoftmax", "Concat", "Split", "Slice", "Pad", "Resize", "LayerNorm"}
_TO_NCHW = (0, 3, 1, 2)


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


def channel_axis(graph: Graph, name: str) -> int | None:
    """The axis of `name` that holds the channels of the image op that it comes from, if there is one."""
    axes: dict[str, int] = {}
    for node in graph.nodes:
        definition, known = OPS[node.op], [axes[value] for value in node.inputs if value in axes]
        if definition.image_outputs:
            axes[node.output(0)] = image_channel_axis(node)
        elif known and node.op == "Transpose" and (moved := _moved_axis(node, known[0])) is not None:
            axes[node.output(0)] = moved
        elif known and (definition.elementwise or node.op in _KEEP_AXES or node.attrs.get("keepdims")):
            axes.update(dict.fromkeys(node.outputs, known[0]))
    return axes.get(name)


def _producer(graph: Graph, name: str) -> Node | None:
    """The last node before `name` that does more than pass a value on."""
    while (node := graph.producers.get(name)) and node.op in ("Identity", "Cast", "Dropout"):
        name = node.input(0)
    return node


def _moved_axis(transpose: Node, axis: int | None) -> int | None:
    """Where a Transpose that spells out its perm leaves `axis`. The last one is -1."""
    perm = transpose.attrs.get("perm")
    if axis is None or not isinstance(perm, tuple) or not perm:
        return None
    moved = transpose_perm(transpose.attrs, len(perm)).index(axis % len(perm))
    return -1 if moved == len(perm) - 1 else moved


def _softmax_axis(graph: Graph, name: str) -> int | None:
    node = _producer(graph, name)
    if node and node.op == "Transpose":
        return _moved_axis(node, _softmax_axis(graph, node.input(0)))
    return attributes(node)["axis"] if node and node.op in ("Softmax", "LogSoftmax") else None


def class_axis(graph: Graph, output: str) -> int:
    """Classes lie on the axis of a final Softmax; else on axis 1 of a channels-first image; else on the last."""
    if (axis := _softmax_axis(graph, output)) is not None:
        return axis
    node = _producer(graph, output)
    if node and node.op == "Transpose" and node.attrs.get("perm") == _TO_NCHW and channel_axis(graph, output) is None:
        return 1
    return 1 if channel_axis(graph, output) == 1 else -1


def input_channel_axis(graph: Graph, name: str) -> int | None:
    """The axis of the input `name` that the first layer to read it takes for channels, if anything tells."""
    perm: tuple[int, ...] = ()
    while readers := [node for node in graph.readers(name) if not OPS[node.op].shape_only]:
        node, definition = readers[0], OPS[readers[0].op]
        axes = node.attrs.get("axes")
        if definition.images:
            axis = image_channel_axis(node)
        elif node.op == "Reduce" and isinstance(axes, tuple) and set(axes) in ({1, 2}, {2, 3}, {-2, -1}):
            axis = -1 if 1 in axes else 1
        elif node.op == "Transpose" and not perm and isinstance(node.attrs.get("perm"), tuple):
            perm, name = node.attrs["perm"], node.output(0)
            continue
        elif definition.elementwise or node.op in _KEEP_AXES:
            name = node.output(0)
            continue
        else:
            # Lite's converter puts this transpose behind an input that it has made channels-last.
            return -1 if perm == _TO_NCHW else None
        return axis if not perm else -1 if perm[axis] == len(perm) - 1 else perm[axis]
    return None
