"""The cross-entropy and its gradient become one kernel."""

import math

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Reduction
from mstrain.graph.windows import Ints, inverse
from mstrain.ops import attributes
from mstrain.ops.training.gradient_nodes import forward_node, incoming_gradients
from mstrain.passes.fusion.plan import FusionBuilder, all_floats
from mstrain.passes.fusion.views import number


def fuse_cross_entropy(graph: Graph) -> Graph:
    """Serve the cross-entropy, together with its gradient if the graph has that."""
    plan, absorbed = FusionBuilder(graph), set[Node | None]()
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


def _spell_stored_loss(plan: FusionBuilder, node: Node) -> None:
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
    positions = tuple(logits.shape[axis] for axis in _classes_last(graph, node)[:-1])
    return labels in ((logits.shape, np.float32), (positions, np.int32)) and (
        not weights or weights == (positions[: weights.ndim], np.float32)
    )


def _classes_last(graph: Graph, loss: Node) -> Ints:
    """The perm that moves the classes of a loss's logits to the last axis."""
    rank = graph.types[loss.inputs[0]].ndim
    class_axis = attributes(loss)["class_axis"] % rank
    return (*(axis for axis in range(rank) if axis != class_axis), class_axis)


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
    if any(others):
        return None
    # A loss with a weight has the product of that and 1.
    product = graph.producers.get(slope)
    factors = [number(graph, name) for name in (product.inputs if product and product.op == "Mul" else (slope,))]
    return None if None in factors else math.prod(factor or 0.0 for factor in factors)


def _transposed(plan: FusionBuilder, name: str, perm: Ints) -> str:
    source = plan.graph.producers.get(name)
    if source and source.op == "Transpose" and source.attrs.get("perm") == inverse(perm):
        return source.inputs[0]
    return plan.add("Transpose", name, perm=perm)


def _serve_loss(plan: FusionBuilder, node: Node) -> Node | None:
    """Append the call, and return the gradient node that it stands for too, if any."""
    (logits, labels), attrs, perm = node.inputs[:2], attributes(node), _classes_last(plan.graph, node)
    slopes = ((reader, _slope_of(plan.graph, reader, node)) for reader in plan.graph.readers(logits))
    gradient, slope = next((pair for pair in slopes if pair[1] is not None), (None, None))
    is_moved = perm != tuple(sorted(perm))
    if is_moved:
        labels = _transposed(plan, labels, perm) if plan.types[labels].is_float else labels
        logits = _transposed(plan, logits, perm)
    shape = plan.shape(logits)
    operands: list = [(logits, (math.prod(shape[:-1]), shape[-1])), labels, *filter(None, node.inputs[2:])]
    outputs = [plan.value((), node.output(0)), plan.value((), node.output(1))]
    if gradient:
        outputs.append(plan.value(shape, "" if is_moved else gradient.outputs[0]))
    options = {key: attrs[key] for key in ("ignored", "smoothing", "normalised")}
    plan.call("KernelCrossEntropy", operands, outputs, slope=slope, **options)
    if gradient and is_moved:
        plan.add("Transpose", outputs[2], output=gradient.outputs[0], perm=inverse(perm))
    return gradient
