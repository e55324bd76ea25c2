"""Which axis of a weight runs along a layer's outputs."""

from mstrain.graph import Node
from mstrain.graph.enums import FilterLayout
from mstrain.graph.windows import filter_perm
from mstrain.ops import OPS, attributes
from mstrain.ops.linear import einsum_labels
from mstrain.ops.shapes import transpose_perm

_RECURRENT = ("RNN", "GRU", "LSTM")


def output_axis(layer: Node, position: int, rank: int) -> int | None:
    """The axis of the input at `position`, which has `rank` axes, with one slice for each output channel or table row.

    None unless that input is a filter, a table, or a matrix that the layer multiplies by.
    """
    attrs = attributes(layer)
    if rank < 2:
        return None
    if position in OPS[layer.op].filters:
        return filter_perm(rank, attrs["filter_layout"], FilterLayout.SIO)[-2 if layer.op == "ConvTranspose" else -1]
    if layer.op == "MatMul" and position < 2:
        in_rows = attrs["transpose_b"] if position else not attrs["transpose_a"]
        return rank - 2 if in_rows else rank - 1
    if layer.op == "Gather":
        return attrs["axis"] % rank
    if layer.op == "Einsum":
        terms, result = einsum_labels(attrs["equation"], [rank] * len(layer.inputs), 0)
        return max((axis for axis, label in enumerate(terms[position]) if label in result), default=None)
    return rank - 2 if layer.op in _RECURRENT and position in (1, 2) else None


def swaps_matrix(node: Node) -> bool:
    """Whether a node that reads a matrix gives its transpose."""
    is_known = node.op == "Transpose" and isinstance(node.attrs.get("perm", ()), tuple)
    return is_known and transpose_perm(node.attrs, 2) == (1, 0)
