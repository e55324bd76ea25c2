"""The last pass: nodes, and groups of nodes, become ops that call the CPU kernels. See docs/kernels.md."""

from collections.abc import Callable

from mstrain.graph import Graph
from mstrain.passes.fusion.layers import serve_layers

REWRITES: tuple[Callable[[Graph], Graph], ...] = (
    # Rewrites that match a pattern of matrix products or elementwise nodes go first, since the last one takes those.
    serve_layers,
)


def fuse(graph: Graph) -> Graph:
    """Serve what the kernels can of a graph with static types. Other nodes stay as they are, for XLA."""
    for rewrite in REWRITES:
        graph = rewrite(graph)
    return graph
