"""Random numbers come from a kernel. Dropout becomes one that draws the mask, and a product that becomes a formula."""

from mstrain.graph import Node
from mstrain.ops.random import Distribution
from mstrain.passes.fusion.builder import FusionBuilder, all_floats, fusion_pass


@fusion_pass()
def fuse_dropout(builder: FusionBuilder, node: Node) -> bool:
    """Draw each mask, and all other random numbers, in a kernel."""
    if node.op not in ("DropoutTraining", "RandomDraw") or not all_floats(builder.source, node.inputs[0]):
        return False
    (x, key), stream, shape = node.inputs, node.attrs["stream"], builder.shape(node.inputs[0])
    if node.op == "RandomDraw":
        options = {"stream": stream, "shape": shape, "normal": node.attrs["kind"] == Distribution.NORMAL}
        builder.call("KernelRandom", [key], [builder.value(shape, node.output(0))], **options)
        return True
    rate, mask = node.attrs["rate"], builder.value(shape, node.output(1))
    builder.call("KernelDropoutMask", [key], [mask], stream=stream, shape=shape, threshold=round(rate * 2**24))
    builder.keep(Node("DropoutGrad", (x, mask), node.outputs[:1], {"rate": rate}))
    return True
