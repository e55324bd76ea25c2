"""Whether a graph computes with the size of its batch."""

from mstrain.graph import Graph
from mstrain.graph.symbolic import SymbolicSize
from mstrain.ops import OPS
from mstrain.ops.registry import inputs_read
from mstrain.passes.analysis.context import GraphContext


def reads_batch_size(graph: Graph) -> bool:
    """Whether the data meets a number that follows from a dynamic batch size, as in `x * x.shape[0]`.

    A size that only shapes a result, as a Reshape's target does, is no such number.
    """
    if not any(OPS[node.op].shape_only for node in graph.nodes):
        return False
    context = GraphContext(graph)
    leading = (dim for name in graph.input_names for dim in context.shape(name)[:1])
    batch = frozenset().union(*(dim.factors for dim in leading if isinstance(dim, SymbolicSize)))
    counts: set[str] = set()
    for node in graph.nodes if batch else ():
        reads_count = not counts.isdisjoint(inputs_read(node))
        if reads_count and node.output(0) in context.data:
            return True
        for name in filter(None, node.outputs) if reads_count or OPS[node.op].shape_only else ():
            contents = context.sizes[name].contents
            dims = [None] if contents is None else contents.ravel().tolist()
            if any(
                dim is None or (isinstance(dim, SymbolicSize) and not batch.isdisjoint(dim.factors)) for dim in dims
            ):
                counts.add(name)
    return False
