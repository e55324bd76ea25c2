"""Lists of nodes that read outer values by name, as the parts of a branch or loop do while they are being built."""

from collections.abc import Sequence

from mstrain.graph import Builder, Graph, Node


def free_values(nodes: Sequence[Node], results: Sequence[str]) -> list[str]:
    """What `nodes` and `results` need from outside."""
    made = {name for node in nodes for name in node.outputs}
    return [name for name in dict.fromkeys((*(n for node in nodes for n in node.reads), *results)) if name not in made]


def detach(builder: Builder, mark: int, outputs: Sequence[str]) -> Graph:
    """Take the nodes from position `mark` on out of the builder, and give those that `outputs` need."""
    graph = Graph(tuple(builder.nodes[mark:]), (), tuple(outputs)).pruned()
    del builder.nodes[mark:]
    return graph
