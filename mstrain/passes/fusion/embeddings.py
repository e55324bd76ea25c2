"""Looking rows up by id, and summing their gradients, become kernels."""

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.ops import attributes
from mstrain.passes.fusion.dequantization import absorb_dequantization
from mstrain.passes.fusion.plan import FusionBuilder, all_floats


def _has_rows_by_id(graph: Graph, node: Node) -> bool:
    """Whether a Gather or a SegmentSum has floats and int32 ids, and is not empty."""
    rows, ids = node.inputs
    return all_floats(graph, rows, *node.outputs) and graph.types[ids].dtype == np.int32


def fuse_embeddings(graph: Graph) -> Graph:
    """Serve each Gather of rows that is no view, and each SegmentSum."""
    builder = FusionBuilder(graph)
    for node in graph.nodes:
        if node.op == "SegmentSum" and _has_rows_by_id(graph, node):
            builder.call("KernelSegmentSum", node.inputs, node.outputs, count=node.attrs["count"])
        elif (
            node.op == "Gather"
            and _has_rows_by_id(graph, node)
            and builder.shape(node.inputs[1])
            and not attributes(node)["axis"]
        ):
            builder.call("KernelLookUp", node.inputs, node.outputs)
        else:
            builder.keep(node)
    absorb_dequantization(builder)
    return builder.finish()
