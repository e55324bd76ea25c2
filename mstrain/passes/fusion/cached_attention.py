"""Attention over a cache becomes a kernel."""

from mstrain.graph import Node
from mstrain.passes.fusion.builder import FusionBuilder, fusion_pass


@fusion_pass()
def fuse_cached_attention(builder: FusionBuilder, node: Node) -> bool:
    """CachedAttention(...)  ->  KernelCachedAttention(...), which writes the cache in place."""
    if node.op != "CachedAttention":
        return False
    builder.keep(node.replace(op="KernelCachedAttention"))
    return True
