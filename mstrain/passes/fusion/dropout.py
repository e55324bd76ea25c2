"""Dropout becomes a kernel that draws the mask, and a product that becomes a formula."""

from mstrain.graph import Graph, Node
from mstrain.passes.fusion.plan import FusionBuilder, all_floats


def fuse_dropout(graph: Graph) -> Graph:
    """Draw each mask in a kernel."""
    builder = FusionBuilder(graph)
    for node in graph.nodes:
        if node.op != "DropoutTraining" or not all_floats(graph, node.inputs[0]):
            builder.keep(node)
            continue
        (x, key), rate, stream = node.inputs, node.attrs["rate"], node.attrs["stream"]
        mask = builder.value(builder.shape(x), node.output(1))
        builder.call(
            "KernelDropoutMask", [key], [mask], stream=stream, shape=builder.shape(x), threshold=round(rate * 2**24)
        )
        builder.keep(Node("DropoutGrad", (x, mask), node.outputs[:1], {"rate": rate}))
    return builder.finish()
