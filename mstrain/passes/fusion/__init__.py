"""The last pass: nodes, and groups of nodes, become ops that call the CPU kernels. See docs/kernels.md."""

from collections.abc import Callable

from mstrain.graph import Graph
from mstrain.passes.fusion.cross_entropy import fuse_cross_entropy
from mstrain.passes.fusion.dropout import fuse_dropout
from mstrain.passes.fusion.embeddings import fuse_embeddings
from mstrain.passes.fusion.formulas import fuse_remainder, fuse_softmax
from mstrain.passes.fusion.group_norm import spell_group_norms
from mstrain.passes.fusion.layers import fuse_layers
from mstrain.passes.fusion.resampling import fuse_resampling
from mstrain.passes.fusion.stacks import fuse_stacked_products
from mstrain.passes.fusion.updates import fuse_updates

REWRITES: tuple[Callable[[Graph], Graph], ...] = (
    fuse_dropout,
    fuse_cross_entropy,
    fuse_embeddings,
    fuse_resampling,
    # These match patterns of matrix products and elementwise nodes, which `fuse_layers` would take one by one.
    fuse_stacked_products,
    fuse_softmax,
    fuse_layers,
    spell_group_norms,
    fuse_updates,
    fuse_remainder,
)


def fuse(graph: Graph) -> Graph:
    """Serve what the kernels can of a graph with static types. Other nodes stay as they are, for XLA."""
    for rewrite in REWRITES:
        graph = rewrite(graph)
    return graph
