"""Which axis of a weight runs along a layer's outputs."""

from collections.abc import Iterator

from mstrain.graph import Graph, Node
from mstrain.graph.windows import permuted
from mstrain.ops import OPS, attributes
from mstrain.ops.registry import value_inputs
from mstrain.ops.shapes import transpose_perm


def output_axis(layer: Node, position: int, rank: int) -> int | None:
    """The axis of the input at `position`, which has `rank` axes, with one slice for each output channel or table row.

    None unless that input is a filter, a table, or a matrix that the layer multiplies by.
    """
    return OPS[layer.op].axes.weight_axis(attributes(layer), position, rank) if rank > 1 else None


def layers_of(graph: Graph, weight: str, rank: int) -> Iterator[tuple[Node, int]]:
    """Each layer that reads `weight`, perhaps transposed, in parts or joined, with the weight's output axis there."""
    if rank < 2:
        return
    # Each value comes with the weight's axis that each of its own is. A new one is negative.
    pending, seen = [(weight, tuple(range(rank)))], set()
    for name, axes in pending:
        for node in (node for node in graph.readers(name) if name in node.inputs and node not in seen):
            seen.add(node)
            if _is_known_transpose(node):
                pending.append((node.output(0), permuted(axes, transpose_perm(node.attrs, len(axes)))))
            elif node.op == "Unsqueeze" and node.attrs["axes"] == (0,):
                pending.append((node.output(0), (-1, *axes)))
            elif (OPS[node.op].keeps_elements or node.op in ("Slice", "Split", "Concat")) and name in value_inputs(
                node
            ):
                pending += [(part, axes) for part in node.outputs if part]
            elif (axis := output_axis(node, node.inputs.index(name), len(axes))) is not None and axes[axis] >= 0:
                yield node, axes[axis]


def has_one_output(graph: Graph, layer: Node) -> bool:
    """Whether a node is a dense layer or a convolution whose stored weight gives it a single output channel."""
    if not OPS[layer.op].is_affine or layer.attrs.get("groups", 1) != 1:
        return False
    name, flipped = layer.inputs[1], False
    while (node := graph.producers.get(name)) and (OPS[node.op].keeps_elements or swaps_matrix(node)):
        name, flipped = node.inputs[0], flipped != (node.op == "Transpose")
    if name not in graph.tensors:
        return False
    shape = graph.tensors[name].shape[::-1] if flipped else graph.tensors[name].shape
    return (axis := output_axis(layer, 1, len(shape))) is not None and shape[axis] == 1


def _is_known_transpose(node: Node) -> bool:
    return node.op == "Transpose" and isinstance(node.attrs.get("perm", ()), tuple)


def swaps_matrix(node: Node) -> bool:
    """Whether a node gives the transpose of what it reads, if that is a matrix."""
    return _is_known_transpose(node) and transpose_perm(node.attrs, 2) == (1, 0)
