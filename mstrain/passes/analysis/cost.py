"""A rough count of a graph's arithmetic, for choosing between plans."""

from mstrain.graph import Graph, Node
from mstrain.ops import OPS, attributes
from mstrain.ops.registry import image_channel_axis

OPERATIONS_PER_BYTE = 40
"""About how many floating-point operations a CPU does in the time that it takes to move a byte through memory."""


def operations(graph: Graph) -> int:
    """The floating-point operations of a specialised forward graph."""
    return sum(_operations(graph, node) for node in graph.nodes)


def _operations(graph: Graph, node: Node) -> int:
    results = sum(graph.types[name].size for name in node.outputs if name)
    if node.op == "MatMul":
        left = graph.types[node.inputs[0]].shape
        return 2 * results * left[-2 if attributes(node)["transpose_a"] else -1]
    if OPS[node.op].product and OPS[node.op].filters:
        image = graph.types[node.outputs[0] if node.op == "Conv" else node.inputs[0]]
        channels = image.shape[image_channel_axis(node)]
        return 2 * image.size // max(channels, 1) * graph.types[node.inputs[1]].size
    return results
