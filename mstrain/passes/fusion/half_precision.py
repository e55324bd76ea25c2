"""Keeping activations in 16 bits."""

from collections.abc import Collection

from mstrain.graph import Graph, Node
from mstrain.ops.training.gradient_nodes import forward_node
from mstrain.ops.training.gradients import SATURATING
from mstrain.passes.fusion.views import views_of
from mstrain.passes.rewriter import Rewriter

# The gradients of these change by about as small a share as an operand does. Those of exponentials, sines, losses or
# loops can change entirely when an operand near 1,000 is rounded.
_TOLERANT = frozenset(
    ("MatMul", "Einsum", "Conv", "ConvTranspose", "BatchNorm", "BatchNormTraining", "GroupNorm", "PRelu", "Erf")
    + ("Pow", "Square", "Sqrt", "Rsqrt", "Reciprocal", "Log", "Abs", "Neg", "Where")
    + ("Slice", "Split", "Expand", "Tile", "Gather", "Pad", "Resize")
)


def activations(graph: Graph, loss: str) -> set[str]:
    """The layers' results that may be rounded, in a graph that is not yet fused. Statistics are no part of that."""
    forward = graph.ancestors([loss])
    exact: set[str] = set()
    for node in reversed(graph.nodes):
        exact.update(_sensitive_operands(graph, node))
        # A value that the backward pass computes again is as exact as what it is computed from.
        if forward.isdisjoint(node.outputs) and not exact.isdisjoint(node.outputs):
            exact.update(node.reads)
    results = graph.descendants(graph.input_names).intersection(node.output(0) for node in graph.nodes) - exact
    return {
        name for name in results if graph.types[name].is_float and graph.types[name].ndim > 1 and graph.types[name].size
    }


def _sensitive_operands(graph: Graph, node: Node) -> tuple[str, ...]:
    """The forward values in which a gradient node magnifies rounding."""
    if node.op == "Gradient":
        operands = () if node.attrs["of"] in _TOLERANT else forward_node(node).reads
        # A formula reads an operand that is a view from the tensor behind it.
        return tuple(view.tensor for name in operands for view, _ in views_of(graph, name))
    if node.op == "KernelAttentionGrads":  # its scores must be those that the saved moments are of
        return node.inputs[3:5]
    # These subtract nearly equal numbers: a mean, which in a table's columns can dwarf the spread, or a saturated output.
    is_centred = node.op == "LayerNormGrad" or (node.op == "BatchNormGrad" and graph.types[node.input(1)].ndim == 2)
    saturates = node.op == "ActivationGrad" and node.attrs["kind"] in SATURATING
    return (node.input(1),) if is_centred or saturates else ()


def save_in_half_precision(graph: Graph, kept: Collection[str], loss: str, dtype: str) -> Graph:
    """Hold the values `kept` in 16 bits between the forward pass and the backward pass.

    y = Conv(x, w) ... Grad(dy, y)  ->  y = Conv(x, w); h = Pack(y) ... Grad(dy, Unpack(h))
    """
    forward = graph.ancestors([loss])
    backward = graph.ancestors(graph.updates.values()) | graph.ancestors(graph.outputs[1:])
    late = {node for node in graph.nodes if forward.isdisjoint(node.outputs) and not backward.isdisjoint(node.outputs)}
    saved = {name for node in late for name in node.reads if name in kept and name in forward}
    builder, packed, unpacked = Rewriter(graph), dict[str, tuple[str, ...]](), dict[str, str]()
    parts = 2 if dtype == "float16" else 1  # it has flags beside its values
    for node in graph.nodes:
        if node in late:
            for name in node.reads:
                if name in packed and name not in unpacked:
                    unpacked[name] = builder.add("KernelUnpack", *packed[name])
            node = node.renamed(unpacked)
        builder.keep(node)
        for name in node.outputs:
            if name in saved:
                packed[name] = builder.add_many("KernelPack", parts, name, dtype=dtype)
    return builder.finish()
