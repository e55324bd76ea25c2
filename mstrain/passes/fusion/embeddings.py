"""Looking rows up by id, and summing their gradients, become kernels."""

import numpy as np

from mstrain.graph import Node
from mstrain.ops import attributes
from mstrain.passes.fusion.builder import FusionBuilder, all_floats, fusion_pass
from mstrain.passes.fusion.dequantization import absorb_dequantization


@fusion_pass(absorb_dequantization)
def fuse_embeddings(builder: FusionBuilder, node: Node) -> bool:
    """Fuse each Gather of rows that is no view, and each SegmentSum, if it has floats and int32 ids."""
    if node.op not in ("Gather", "SegmentSum"):
        return False
    rows, ids = node.inputs
    if not all_floats(builder.source, rows, *node.outputs) or builder.types[ids].dtype != np.int32:
        return False
    if node.op == "SegmentSum":
        builder.call("KernelSegmentSum", node.inputs, node.outputs, count=node.attrs["count"])
    elif builder.shape(ids) and attributes(node)["axis"] == 0:
        builder.call("KernelLookUp", node.inputs, node.outputs)
    else:
        return False
    return True
