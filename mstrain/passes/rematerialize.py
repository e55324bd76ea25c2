"""Trading time for memory: computing activations again in the backward pass, rather than keeping them."""

import itertools

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.ops import OPS
from mstrain.passes.rewriter import Rewriter

_GROWTH = 1.1


def rematerialize(graph: Graph, forward_count: int, share: float, *, barriers: bool) -> Graph:
    """Hold about `share` of the activations that the backward pass reads at any one time, or as few as can be.

    The first `forward_count` nodes are cut into segments. Only what crosses a cut is kept; each segment but the last
    runs again just before its gradients. The cuts make that last segment as long as they can.

    Args:
        barriers: Tie each second run to the gradient before it, or XLA would merge it with the first.
    """
    forward, backward = graph.nodes[:forward_count], graph.nodes[forward_count:]
    cuts = _choose_cuts(graph, forward, backward, share)
    segment_of = {
        name: number
        for number, (start, stop) in enumerate(itertools.pairwise(cuts))
        for node in forward[start:stop]
        for name in node.outputs
        if name
    }
    crossing = {
        name
        for number, (start, stop) in enumerate(itertools.pairwise([*cuts, forward_count]))
        for node in forward[start:stop]
        for name in node.reads
        if segment_of.get(name, number) < number
    }
    builder = Rewriter(graph)
    builder.keep(*forward)
    again: dict[str, str] = {}
    current = len(cuts) - 1

    def recomputed(name: str, gate: str) -> str:
        """`name`, from a second run of what it needs of its segment."""
        pending = [name]
        while pending:
            node = graph.producers[pending[-1]]
            own = [value for value in node.reads if segment_of.get(value) == segment_of[name]]
            if waiting := [value for value in own if value not in again]:
                pending += waiting
            elif pending.pop() not in again:
                outputs = {value: builder.fresh(f"{value}/again") for value in node.outputs if value}
                names = outputs | {value: again[value] for value in own}
                if barriers and gate:
                    kept = (value for value in node.reads if value not in names and value not in graph.tensors)
                    names |= {value: builder.add("After", value, gate) for value in kept}
                builder.types.update((new, graph.types[old]) for old, new in outputs.items())
                builder.keep(node.renamed(names))
                again.update(outputs)
        return again[name]

    gate = ""
    for node in backward:
        wanted = [name for name in node.reads if name in segment_of]
        # A value that crosses a cut is read as it was kept, until the backward pass reaches its own segment.
        current = min([current, *(segment_of[name] for name in wanted if name not in crossing)])
        names = {name: recomputed(name, gate) for name in wanted if segment_of[name] >= current}
        builder.keep(node.renamed(names))
        gate = node.output(0) if graph.readers(node.output(0)) else gate
    return builder.finish()


def _choose_cuts(graph: Graph, forward: tuple[Node, ...], backward: tuple[Node, ...], share: float) -> list[int]:
    """The positions at which segments start."""
    count, from_data = len(forward), graph.descendants(graph.input_names)
    read_later = {name for node in backward for name in node.reads}
    last_read = {name: position for position, node in enumerate(forward) for name in node.reads}
    saved, crossing = np.zeros(count + 1), np.zeros(count + 2)
    for position, node in enumerate(forward):
        for name in from_data.intersection(node.outputs):
            size = graph.types[name].nbytes
            is_view_of_saved = OPS[node.op].reshapes and node.input(0) in read_later
            if name in read_later and not is_view_of_saved:
                saved[position + 1] += size
            crossing[position + 1] += size
            crossing[last_read.get(name, position) + 1] -= size
    saved, crossing = saved.cumsum(), crossing.cumsum()
    limit = max(share * saved[-1], np.diff(saved).max(initial=1), 1)
    while not (cuts := _cuts_within(saved, crossing, limit)):
        limit *= _GROWTH
    return cuts


def _cuts_within(saved: np.ndarray, crossing: np.ndarray, limit: float) -> list[int]:
    """Cuts such that what crosses all earlier ones, plus what a segment saves, never exceeds `limit`."""
    kept, before = np.zeros(len(saved)), np.zeros(len(saved), int)
    for position in range(len(saved)):
        if position:
            options = np.where(kept[:position] + saved[position] - saved[:position] <= limit, kept[:position], np.inf)
            before[position] = options.argmin()
            kept[position] = options[before[position]] + crossing[position]
        if kept[position] + saved[-1] - saved[position] <= limit:
            cuts = [position]
            while cuts[0]:
                cuts.insert(0, int(before[cuts[0]]))
            return cuts
    return []
