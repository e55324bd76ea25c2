"""Nodes that leave their operand's memory as it is become Reshapes, which cost nothing and hide nothing from fusion."""

from mstrain.graph import Graph, Node
from mstrain.ops import OPS
from mstrain.ops.axes import AxisKind
from mstrain.ops.registry import inputs_read, mapped_axes
from mstrain.passes.rewriter import with_producers


def mark_reshapes(graph: Graph) -> Graph:
    """Transpose([n, 1, c], perm=(1, 0, 2))  ->  Reshape([n, 1, c], shape=(1, n, c))"""
    reshapes = (
        Node("Reshape", node.inputs[:1], node.outputs, {"shape": graph.types[node.outputs[0]].shape}, node.name)
        for node in graph.nodes
        if _moves_nothing(graph, node)
    )
    return with_producers(graph, reshapes)


def _moves_nothing(graph: Graph, node: Node) -> bool:
    if not OPS[node.op].selects or OPS[node.op].reshapes or len(node.outputs) > 1 or len(inputs_read(node)) > 1:
        return False
    source, result = graph.types[node.inputs[0]], graph.types[node.outputs[0]]
    if source.dtype != result.dtype or source.size != result.size or not source.size:
        return False
    axes = mapped_axes(node, lambda name: graph.types[name].shape)
    kept = {axis.inputs[0]: axis.outputs[0] for axis in axes if axis.kind == AxisKind.INDEPENDENT}
    places = [kept.get(axis) for axis, size in enumerate(source.shape) if size > 1]
    return places == [axis for axis, size in enumerate(result.shape) if size > 1]
