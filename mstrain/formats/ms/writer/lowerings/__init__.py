"""Nodes that take more than a row of the table to write, by family. Importing a family registers its ops."""

from mstrain.formats.ms.table import BY_OP
from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings import (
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
from mstrain.formats.ms.writer.lowerings.traced import traced
from mstrain.graph import Node

__all__ = [
    "arithmetic",
    "control",
    "gradients",
    "indexing",
    "layers",
    "losses",
    "lower",
    "norms",
    "optimizers",
    "pools",
    "resizing",
    "shapes",
]


def lower(w: Writing, node: Node) -> Values:
    """Write `node` as Lite's nodes, or give values that equal its outputs."""
    if values := layers.in_lite_layout(w, node):
        return values
    return LOWERINGS.get(node.op, put if node.op in BY_OP else traced)(w, node)
