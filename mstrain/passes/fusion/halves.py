"""Keeping activations in 16 bits."""

from collections.abc import Collection

from mstrain.graph import Graph
from mstrain.passes.rewriter import Rewriter


def activations(graph: Graph) -> set[str]:
    """The layers' results in a graph that is not yet fused. Their statistics are no part of that, and stay float32."""
    results = graph.descendants(graph.input_names).intersection(node.output(0) for node in graph.nodes)
    return {
        name for name in results if graph.types[name].is_float and graph.types[name].ndim > 1 and graph.types[name].size
    }


def save_in_halves(graph: Graph, kept: Collection[str], loss: str, dtype: str) -> Graph:
    """Hold the values `kept` in 16 bits between the forward pass and the backward pass.

    y = Conv(x, w) ... Grad(dy, y)  ->  y = Conv(x, w); h = Pack(y) ... Grad(dy, Unpack(h))
    """
    forward = graph.ancestors([loss])
    backward = graph.ancestors(graph.updates.values()) | graph.ancestors(graph.outputs[1:])
    late = {node for node in graph.nodes if forward.isdisjoint(node.outputs) and not backward.isdisjoint(node.outputs)}
    # A tally or a report reads the forward pass too, and gets it as it was.
    late = {node for node in late if node.op not in ("Apply", "Report")}
    saved = {name for node in late for name in node.reads if name in kept and name in forward}
    builder, packed, unpacked = Rewriter(graph), dict[str, str](), dict[str, str]()
    for node in graph.nodes:
        if node in late:
            for name in node.reads:
                if name in packed and name not in unpacked:
                    unpacked[name] = builder.add(
                        "ServedUnpack", packed[name], shape=graph.types[name].shape, dtype=dtype
                    )
            node = node.renamed(unpacked)
        builder.keep(node)
        packed |= {name: builder.add("ServedPack", name, dtype=dtype) for name in node.outputs if name in saved}
    return builder.finish()
