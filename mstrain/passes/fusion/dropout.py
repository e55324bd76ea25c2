"""Dropout becomes a kernel that draws the mask, and a product that becomes a formula."""

from mstrain.graph import Graph, Node
from mstrain.passes.fusion.plan import FusionBuilder, all_floats


def fuse_dropout(graph: Graph) -> Graph:
    """Draw each mask in a kernel, from seeds that XLA makes before any kernel runs."""
    plan = FusionBuilder(graph)
    for node in graph.nodes:
        if node.op != "DropoutTraining" or not all_floats(graph, node.inputs[0]):
            plan.keep(node)
            continue
        x, rate = node.inputs[0], node.attrs["rate"]
        seeds = plan.add("DropoutSeeds", *node.inputs[1:], stream=node.attrs["stream"])
        mask = plan.value(plan.shape(x), node.output(1))
        plan.call("KernelDropoutMask", [seeds], [mask], shape=plan.shape(x), threshold=round(rate * 2**24))
        plan.keep(Node("DropoutGrad", (x, mask), node.outputs[:1], {"rate": rate}))
    return plan.finish()
