"""Whether a graph computes with the size of its batch."""

from collections.abc import Set

from mstrain.graph import Graph
from mstrain.graph.symbolic import SymbolicSize
from mstrain.ops import OPS
from mstrain.ops.registry import inputs_read
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.sizes.contents import Ratio


def reads_batch_size(graph: Graph) -> bool:
    """Whether the data meets a number that follows from a dynamic batch size, as in `x * x.shape[0]`.

    A size that only shapes a result, as a Reshape's target does, is no such number.
    """
    if not any(OPS[node.op].shape_only for node in graph.nodes):
        return False
    context = GraphContext(graph)
    leading = (dim for name in graph.input_names for dim in context.shape(name)[:1])
    batch = frozenset().union(*(dim.factors for dim in leading if isinstance(dim, SymbolicSize)))
    if not batch:
        return False
    counts: set[str] = set()
    for node in graph.nodes:
        reads_count = not counts.isdisjoint(inputs_read(node))
        if reads_count and node.output(0) in context.data:
            return True
        if not reads_count and not OPS[node.op].shape_only:
            continue
        for name in filter(None, node.outputs):
            contents = context.sizes[name].contents
            if contents is None or any(_may_follow(number, batch) for number in contents.flat):
                counts.add(name)
    return False


def _may_follow(number: object, batch: Set[str]) -> bool:
    number = number.numerator if isinstance(number, Ratio) else number
    return number is None or (isinstance(number, SymbolicSize) and not batch.isdisjoint(number.factors))
