"""Ordinary nodes that take more than a row of the table to write, by family."""

from mstrain.formats.ms.lowerings import arithmetic, control, layers, shapes, step
from mstrain.formats.ms.lowerings.traced import traced
from mstrain.formats.ms.table import BY_OP, put
from mstrain.formats.ms.writing import LOWERINGS, Values, Writing
from mstrain.graph import Node

__all__ = ["arithmetic", "control", "layers", "lower", "shapes", "step"]


def lower(w: Writing, node: Node) -> Values:
    """Write `node` as Lite's nodes, or give values that equal its outputs."""
    if values := layers.in_lite_layout(w, node):
        return values
    return LOWERINGS.get(node.op, put if node.op in BY_OP else traced)(w, node)
