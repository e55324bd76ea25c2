"""The CTC loss and its gradient become one kernel."""

import numpy as np

from mstrain.graph import Node
from mstrain.ops.training.gradient_nodes import forward_node, incoming_gradients
from mstrain.ops.training.losses import LARGEST_CTC_LOSS
from mstrain.passes.fusion.builder import FusionBuilder, all_floats, fusion_pass


@fusion_pass()
def fuse_ctc(builder: FusionBuilder, node: Node) -> bool:
    """Serve the loss. Its call also gives the gradient of each example's, which a Gradient node then only scales."""
    graph, loss = builder.source, forward_node(node)
    if loss.op != "CTCLosses" or not all_floats(graph, loss.input(0), loss.input(2)):
        return False
    if graph.types[loss.input(1)].dtype != np.int32 or node.attrs.get("wrt", (0,)) != (0,):
        return False
    logits, shape = loss.input(0), builder.shape(loss.input(0))
    slopes = f"<CTC slopes of {', '.join(loss.inputs)}>"
    if node is loss or slopes not in builder.types:
        outputs = [builder.value(shape[:1], loss.output(0))]
        if any(
            reader.op == "Gradient" and forward_node(reader).inputs == loss.inputs for reader in graph.readers(logits)
        ):
            builder.types[slopes] = builder.types[logits]
            outputs.append(slopes)
        operands = [builder.add("LogSoftmax", logits), *filter(None, loss.inputs[1:])]
        builder.call("KernelCTC", operands, outputs, most=LARGEST_CTC_LOSS, with_gradient=len(outputs) > 1)
    if node is not loss:
        builder.add(
            "Mul", slopes, builder.reshape(incoming_gradients(node)[0], (shape[0], 1, 1)), output=node.output(0)
        )
    return True
