"""Cutting a specialised graph in two."""

from collections.abc import Collection

from mstrain.graph import Graph, TensorSpec


def split(graph: Graph, late: Collection[str]) -> tuple[Graph, Graph]:
    """Separate the nodes that can run without the values `late` from those that need one.

    Returns:
        The early part, whose outputs are what the rest reads of it, and the rest, which takes those after the graph's own
        inputs.
    """
    waiting = graph.descendants(late)
    early = tuple(node for node in graph.nodes if waiting.isdisjoint(node.outputs))
    rest = tuple(node for node in graph.nodes if not waiting.isdisjoint(node.outputs))
    wanted = graph.results.union(*(node.reads for node in rest))
    frontier = [name for node in early for name in node.outputs if name in wanted]
    handed_over = tuple(TensorSpec(name, *graph.types[name]) for name in frontier)
    first = graph.replace(nodes=early).cut(frontier)
    return first, graph.replace(nodes=rest, inputs=graph.inputs + handed_over).pruned()
