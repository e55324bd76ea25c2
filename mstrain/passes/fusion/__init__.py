"""The last pass: nodes, and groups of nodes, become ops that call the CPU kernels. See docs/kernels.md."""

from collections.abc import Callable

from mstrain.graph import Graph
from mstrain.passes.fusion.cross_entropy import serve_cross_entropy
from mstrain.passes.fusion.dropout import serve_dropout
from mstrain.passes.fusion.embeddings import serve_embeddings
from mstrain.passes.fusion.formulas import serve_remainder, serve_softmax
from mstrain.passes.fusion.group_norm import spell_group_norms
from mstrain.passes.fusion.layers import serve_layers
from mstrain.passes.fusion.resampling import serve_resampling
from mstrain.passes.fusion.stacks import serve_stacked_products
from mstrain.passes.fusion.updates import serve_updates

REWRITES: tuple[Callable[[Graph], Graph], ...] = (
    serve_dropout,
    serve_cross_entropy,
    serve_embeddings,
    serve_resampling,
    # These match patterns of matrix products and elementwise nodes, which `serve_layers` would take one by one.
    serve_stacked_products,
    serve_softmax,
    serve_layers,
    spell_group_norms,
    serve_updates,
    serve_remainder,
)


def fuse(graph: Graph) -> Graph:
    """Serve what the kernels can of a graph with static types. Other nodes stay as they are, for XLA."""
    for rewrite in REWRITES:
        graph = rewrite(graph)
    return graph
