"""Convolutions, matrix products, pools and BatchNorm become kernels, and the elementwise work around them rides along."""

from mstrain.graph import Node
from mstrain.passes.fusion.builder import FusionBuilder, fusion_pass
from mstrain.passes.fusion.dequantization import absorb_dequantization
from mstrain.passes.fusion.layers.epilogues import attach_epilogues
from mstrain.passes.fusion.layers.gradient_pairs import join_gradients
from mstrain.passes.fusion.layers.lowering import lower
from mstrain.passes.fusion.layers.prologues import inline_prologues


@fusion_pass(attach_epilogues, inline_prologues, join_gradients, absorb_dequantization)
def fuse_layers(builder: FusionBuilder, node: Node) -> bool:
    """Lower nodes one by one, then join the calls so that each tensor is passed over as few times as possible."""
    return lower(builder, node)
