"""The rules of structure that every graph keeps."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mstrain.errors import ModelError, refuse
from mstrain.graph.core import Graph, Node


def validate(graph: Graph) -> Graph:
    """Return `graph` if each value has one source, which comes before its readers."""
    refuse("the graph is malformed", structural_faults(graph))
    return graph


def structural_faults(graph: Graph) -> Iterator[str]:
    """What `validate` would refuse."""
    defined: set[str] = set()
    for name in (*graph.input_names, *graph.tensors):
        if name in defined:
            yield f"inputs and stored tensors: the value {name!r} is defined twice"
        defined.add(name)
    for node in graph.nodes:
        for name in node.reads:
            if name not in defined:
                yield f"{node}: nothing before it defines {name!r}"
        for name in filter(None, node.outputs):
            if name in defined:
                yield f"{node}: the value {name!r} is defined twice"
            defined.add(name)
        for subgraph in node.subgraphs:
            yield from (f"{node}: {fault}" for fault in structural_faults(subgraph))
    yield from (f"nothing defines the output {name!r}" for name in sorted(graph.results - defined))
    for name in sorted(graph.variables.union(graph.updates).difference(graph.tensors)):
        yield f"the variable {name!r} is not a stored tensor"


def in_running_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Sort `nodes` so that each follows what it reads, keeping their order where it can stay."""
    made = {name for node in nodes for name in node.outputs if name}
    waiting = [made.intersection(node.reads) for node in nodes]
    readers = defaultdict(list)
    for position, names in enumerate(waiting):
        for name in names:
            readers[name].append(position)
    ready = [position for position, names in enumerate(waiting) if not names]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for name in ordered[-1].outputs:
            for position in readers.pop(name, ()):
                waiting[position].remove(name)
                if not waiting[position]:
                    heapq.heappush(ready, position)
    if len(ordered) < len(nodes):
        stuck = next(node for node, names in zip(nodes, waiting) if names)
        raise ModelError(f"the graph is cyclic: {stuck} can never run")
    return tuple(ordered)
