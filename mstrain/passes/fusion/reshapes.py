"""Nodes that leave their operand's memory as it is become Reshapes, which cost nothing and hide nothing from fusion."""

from mstrain.graph import Graph, Node
from mstrain.passes.rewriter import with_producers

_UNCHANGED_IF_SAME_TYPE = ("Identity", "Dropout", "StopGradient", "Mark", "Cast", "CastLike")


def mark_reshapes(graph: Graph) -> Graph:
    """Transpose([n, 1, c], perm=(1, 0, 2))  ->  Reshape([n, 1, c], shape=(1, n, c))"""
    reshapes = (
        Node("Reshape", node.inputs[:1], node.outputs, {"shape": graph.types[node.outputs[0]].shape}, node.name)
        for node in graph.nodes
        if _moves_nothing(graph, node)
    )
    return with_producers(graph, reshapes)


def _moves_nothing(graph: Graph, node: Node) -> bool:
    if node.op not in (*_UNCHANGED_IF_SAME_TYPE, "Expand", "Tile", "Transpose"):
        return False
    source, result = graph.types[node.inputs[0]], graph.types[node.outputs[0]]
    if source.dtype != result.dtype or source.size != result.size or not source.size:
        return False
    if node.op != "Transpose":
        return True
    order = node.attrs.get("perm") or range(source.ndim)[::-1]
    long_axes = [axis % source.ndim for axis in order if source.shape[axis] > 1]
    return long_axes == sorted(long_axes)
