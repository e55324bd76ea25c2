"""Dropout becomes a kernel that draws the mask, and a product that becomes a formula."""

from mstrain.graph import Node
from mstrain.passes.fusion.plan import FusionBuilder, all_floats, fusion_pass


@fusion_pass()
def fuse_dropout(builder: FusionBuilder, node: Node) -> bool:
    """Draw each mask in a kernel."""
    if node.op != "DropoutTraining" or not all_floats(builder.source, node.inputs[0]):
        return False
    (x, key), rate, stream = node.inputs, node.attrs["rate"], node.attrs["stream"]
    shape = builder.shape(x)
    mask = builder.value(shape, node.output(1))
    builder.call("KernelDropoutMask", [key], [mask], stream=stream, shape=shape, threshold=round(rate * 2**24))
    builder.keep(Node("DropoutGrad", (x, mask), node.outputs[:1], {"rate": rate}))
    return True
