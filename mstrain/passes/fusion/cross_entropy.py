"""The cross-entropy and its gradient become one kernel."""

import math

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Reduction
from mstrain.graph.windows import Ints, inverse
from mstrain.ops import attributes
from mstrain.ops.training.gradient_nodes import forward_node, incoming_gradients
from mstrain.passes.fusion.builder import FusionBuilder, all_floats, fusion_pass
from mstrain.passes.fusion.views import number


@fusion_pass()
def fuse_cross_entropy(builder: FusionBuilder, node: Node) -> bool:
    """Fuse the cross-entropy, together with its gradient if the graph has that."""
    if node.op == "Loss" and is_cross_entropy(builder.source, node):
        _fuse_loss(builder, node)
    elif node.op == "SoftmaxCrossEntropy" and _has_float_targets(builder.source, node):
        _spell_stored_loss(builder, node)
    else:
        return False
    return True


def _has_float_targets(graph: Graph, node: Node) -> bool:
    logits, targets = (graph.types[name] for name in node.inputs)
    return logits == targets and logits.ndim > 0 and all_floats(graph, *node.inputs)


def _spell_stored_loss(builder: FusionBuilder, node: Node) -> None:
    """A stored step's loss and gradient as nodes that become formulas."""
    (logits, targets), add, zero = node.inputs, builder.add, builder.constant(np.float32(0))
    logarithms = add("LogSoftmax", logits)
    products = add("Mul", targets, add("Where", add("Equal", targets, zero), zero, logarithms))
    add("Reduce", add("Neg", products), output=node.output(0), kind=Reduction.SUM, axes=(-1,), keepdims=True)
    add("Sub", add("Softmax", logits), targets, output=node.output(1))


def is_cross_entropy(graph: Graph, node: Node) -> bool:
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
    if reader.op != "Gradient" or (forward.op, forward.inputs, forward.attrs) != ("Loss", loss.inputs, loss.attrs):
        return None
    if reader.attrs["wrt"] != (0,) or graph.nodes.index(reader) < graph.nodes.index(loss):
        return None
    slope, *others = incoming_gradients(reader)
    if any(others):
        return None
    # A loss with a weight has the product of that and 1.
    product = graph.producers.get(slope)
    factors = [number(graph, name) for name in (product.inputs if product and product.op == "Mul" else (slope,))]
    return None if None in factors else math.prod(factor or 0.0 for factor in factors)


def _transposed(builder: FusionBuilder, name: str, perm: Ints) -> str:
    source = builder.source.producers.get(name)
    if source and source.op == "Transpose" and source.attrs.get("perm") == inverse(perm):
        return source.inputs[0]
    return builder.add("Transpose", name, perm=perm)


def _fuse_loss(builder: FusionBuilder, node: Node) -> None:
    """Append the call, which stands for the gradient node too if there is one."""
    (logits, labels), attrs, perm = node.inputs[:2], attributes(node), _classes_last(builder.source, node)
    slopes = ((reader, _slope_of(builder.source, reader, node)) for reader in builder.source.readers(logits))
    gradient, slope = next((pair for pair in slopes if pair[1] is not None), (None, None))
    is_moved = perm != tuple(sorted(perm))
    if is_moved:
        labels = _transposed(builder, labels, perm) if builder.types[labels].is_float else labels
        logits = _transposed(builder, logits, perm)
    shape = builder.shape(logits)
    operands: list = [(logits, (math.prod(shape[:-1]), shape[-1])), labels, *filter(None, node.inputs[2:])]
    outputs = [builder.value((), node.output(0)), builder.value((), node.output(1))]
    if gradient:
        builder.absorbed.add(gradient)
        outputs.append(builder.value(shape, "" if is_moved else gradient.outputs[0]))
    options = {key: attrs[key] for key in ("ignored", "smoothing", "normalised")}
    builder.call("KernelCrossEntropy", operands, outputs, slope=slope, **options)
    if gradient and is_moved:
        builder.add("Transpose", outputs[2], output=gradient.outputs[0], perm=inverse(perm))
