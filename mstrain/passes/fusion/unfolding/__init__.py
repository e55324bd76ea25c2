"""Layers without a kernel of their own are decomposed into ops that have one. This runs before differentiation."""

from mstrain.graph import Graph
from mstrain.graph.enums import Layout
from mstrain.kernels.parts.cells import CELLS
from mstrain.ops import attributes
from mstrain.ops.training.gradient_nodes import forward_node
from mstrain.passes.fusion.builder import all_floats
from mstrain.passes.fusion.unfolding.attention import join_attention
from mstrain.passes.fusion.unfolding.packed_lstm import unfold_packed_lstm
from mstrain.passes.fusion.unfolding.pools import unfold_pool
from mstrain.passes.fusion.unfolding.recurrent import unfold_recurrent
from mstrain.passes.fusion.unfolding.taps import trim_taps
from mstrain.passes.rewriter import Rewriter

_OF_IMAGES = {"MaxPool": unfold_pool, "AvgPool": unfold_pool, "Conv": trim_taps}


def unfold(graph: Graph, *, training: bool) -> Graph:
    """Unfold recurrent layers, and pools over volumes or large windows, in a channels-last graph. Trim idle filter taps.

    Attention gains a second result, from which its gradient's kernel finds the softmax again.
    """
    graph = join_attention(graph)
    builder = Rewriter(graph)
    for node in graph.nodes:
        is_plain = all_floats(graph, *node.inputs[:2], *node.outputs)
        is_image_op = is_plain and attributes(node).get("layout") == Layout.CHANNELS_LAST
        if is_image_op and node.op in _OF_IMAGES and _OF_IMAGES[node.op](builder, node):
            continue
        if forward_node(node).op == "PackedLSTM":
            unfold_packed_lstm(builder, node, unfold)
        elif is_plain and node.op == "Attention":
            builder.append(node.replace(op="KernelAttention", outputs=(node.outputs[0], builder.fresh("moments"))))
        elif not (is_plain and node.op in CELLS and unfold_recurrent(builder, node, saves=training)):
            builder.keep(node)
    return builder.finish()
