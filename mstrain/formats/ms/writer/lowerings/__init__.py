"""Nodes that take more than a row of the table to write, by family."""

from mstrain.formats.decompositions.builder import Values
from mstrain.formats.ms.table import BY_OP
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.formats.ms.writer.lowerings import (  # noqa: F401  (they fill the table of lowerings)
    arithmetic,
    control,
    gradients,
    indexing,
    layers,
    losses,
    norms,
    optimizers,
    pools,
    resizing,
    shapes,
)
from mstrain.formats.ms.writer.lowerings.registry import LOWERINGS, put
from mstrain.graph import Node
from mstrain.ops import OPS
from mstrain.passes.analysis.sizes import Sizes

_ONLY_READ = ("Cos", "Round", "GatherElements", "GatherND", "ScatterElements", "RsqrtGrad")
"""Ops that have a row, but that Lite gets wrong. The 2.0 runtime's Cos is off by 0.002 near pi, and its Round takes
halves to the even neighbour only within whole vectors."""


def supports(node: Node, sizes: Sizes) -> bool:
    if node.op in LOWERINGS:
        return LOWERINGS.supports(node, sizes)
    if OPS[node.op].is_optimizer:
        return True  # Lite trains only through its own optimizer ops, so `put` refuses any other.
    return node.op in BY_OP and node.op not in _ONLY_READ


def lower(builder: LiteBuilder, node: Node) -> Values:
    """Write `node` as Lite's nodes, or give values that equal its outputs."""
    return layers.in_lite_layout(builder, node) or LOWERINGS.get(node.op, put)(builder, node)
