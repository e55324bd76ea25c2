"""The cross-entropy and its gradient become one kernel."""

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Reduction
from mstrain.ops import attributes
from mstrain.ops.training.gradient_nodes import forward_node, incoming_gradients
from mstrain.ops.training.losses import IGNORED_LABEL
from mstrain.passes.fusion.plan import Plan, all_floats
from mstrain.passes.fusion.views import number


def serve_cross_entropy(graph: Graph) -> Graph:
    """Serve the cross-entropy over the last axis, together with its gradient if the graph has that."""
    plan, absorbed = Plan(graph), set[Node | None]()
    for node in graph.nodes:
        if node.op == "Loss" and _is_cross_entropy(graph, node):
            absorbed.add(_serve_loss(plan, node))
        elif node.op == "SoftmaxCrossEntropy" and _has_float_targets(graph, node):
            _spell_stored_loss(plan, node)
        elif node not in absorbed:
            plan.keep(node)
    return plan.finish()


def _has_float_targets(graph: Graph, node: Node) -> bool:
    logits, targets = (graph.types[name] for name in node.inputs)
    return logits == targets and logits.ndim > 0 and all_floats(graph, *node.inputs)


def _spell_stored_loss(plan: Plan, node: Node) -> None:
    """A stored step's loss and gradient as nodes that become formulas."""
    (logits, targets), add, zero = node.inputs, plan.add, plan.writer.constant(np.float32(0))
    logarithms = add("LogSoftmax", logits)
    products = add("Mul", targets, add("Where", add("Equal", targets, zero), zero, logarithms))
    add("Reduce", add("Neg", products), output=node.output(0), kind=Reduction.SUM, axes=(-1,), keepdims=True)
    add("Sub", add("Softmax", logits), targets, output=node.output(1))


def _is_cross_entropy(graph: Graph, node: Node) -> bool:
    attrs, (logits, labels) = attributes(node), (graph.types[name] for name in node.inputs[:2])
    if attrs["kind"] != "cross_entropy" or not all_floats(graph, node.inputs[0]):
        return False
    weights = graph.types[node.inputs[2]] if node.input(2) else None
    return (
        attrs["class_axis"] in (-1, logits.ndim - 1)
        and labels in ((logits.shape, np.float32), (logits.shape[:-1], np.int32))
        and (not weights or weights == (logits.shape[:-1][: weights.ndim], np.float32))
    )


def _slope_of(graph: Graph, reader: Node, loss: Node) -> float | None:
    """The constant by which `reader` scales the gradient of the logits, if that is all it computes."""
    forward = forward_node(reader)
    is_of_loss = reader.op == "Gradient" and (forward.op, forward.inputs, forward.attrs) == (
        "Loss",
        loss.inputs,
        loss.attrs,
    )
    if not is_of_loss or reader.attrs["wrt"] != (0,) or graph.nodes.index(reader) < graph.nodes.index(loss):
        return None
    slope, *others = incoming_gradients(reader)
    return None if any(others) else number(graph, slope)


def _serve_loss(plan: Plan, node: Node) -> Node | None:
    """Append the call, and return the gradient node that it stands for too, if any."""
    logits, classes = node.inputs[0], plan.shape(node.inputs[0])[-1]
    slopes = ((reader, _slope_of(plan.graph, reader, node)) for reader in plan.graph.readers(logits))
    gradient, slope = next((pair for pair in slopes if pair[1] is not None), (None, None))
    operands: list = [(logits, (plan.types[logits].size // classes, classes)), *filter(None, node.inputs[1:])]
    outputs = [plan.value((), node.output(0)), plan.value((), node.output(1)), *(gradient.outputs if gradient else ())]
    plan.call("ServedCrossEntropy", operands, outputs, ignored=IGNORED_LABEL, slope=slope)
    return gradient
