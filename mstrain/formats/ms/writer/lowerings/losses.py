"""The named losses, each together with its gradient."""

import math

from mstrain.formats.decompositions.builder import Values
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.formats.ms.writer.lowerings.registry import lowers
from mstrain.graph import Node
from mstrain.graph.enums import Reduction
from mstrain.graph.windows import inverse
from mstrain.ops import attributes
from mstrain.ops.training.losses import IGNORED_LABEL


@lowers("Loss")
def _loss(builder: LiteBuilder, node: Node) -> Values:
    return loss_and_gradient(builder, node)[:2] if is_plain_loss(node) else builder.decompose(node)


def is_plain_loss(node: Node) -> bool:
    """Whether a node is a Loss that Lite's own loss ops compute. With options it is written as arithmetic."""
    return node.op == "Loss" and node.attrs["kind"] != "kl" and set(node.attrs) <= {"kind", "class_axis"}


def loss_and_gradient(builder: LiteBuilder, node: Node) -> tuple[str, str, str]:
    """The loss, its weight and its gradient for the predictions. The gradient's node reuses what the loss has written."""
    key = node.inputs, tuple(node.attrs.items())
    if key not in builder.losses:
        write = _cross_entropy if node.attrs["kind"] == "cross_entropy" else _elementwise_loss
        builder.losses[key] = write(builder, node)
    return builder.losses[key]


def _shares(builder: LiteBuilder, node: Node, shape: tuple[int, ...], counted: str = "") -> tuple[str, str]:
    """Each element's share in the weighted mean of losses of the given `shape`, and the sum of their weights."""
    if not node.input(2) and not counted:
        return builder.literal(1 / math.prod(shape)), builder.literal(math.prod(shape))
    weights = node.input(2) or builder.literal(1)
    ones = (1,) * (len(shape) - builder.rank(weights))
    weights = builder("Expand", builder.reshape(weights, builder.sizes(weights) + ones), shape=shape)
    weights = builder("Mul", weights, counted) if counted else weights
    total = builder("Reduce", weights, kind=Reduction.SUM)
    return builder("Div", weights, builder("Maximum", total, 1e-30)), total


def _cross_entropy(builder: LiteBuilder, node: Node) -> tuple[str, str, str]:
    logits, labels = node.inputs[:2]
    rank, sparse = builder.rank(logits), builder.dtype(labels).kind != "f"
    if rank == 2 and sparse and not node.input(2) and attributes(node)["class_axis"] % 2:
        loss, count = builder("SparseCrossEntropy", logits, labels), builder.literal(builder.sizes(logits)[0])
        return loss, count, builder("SparseCrossEntropyGrad", logits, labels)
    axis = attributes(node)["class_axis"] % rank
    perm = (*(other for other in range(rank) if other != axis), axis)
    *leading, classes = builder.sizes(logits, perm)
    if sparse:
        counted = builder.cast(builder("NotEqual", labels, IGNORED_LABEL))
        targets = builder.cast(builder("Equal", builder.reshape(labels, (-1, 1)), builder.ints(range(classes))))
    else:
        counted, targets = "", builder.reshape(builder("Transpose", labels, perm=perm), (math.prod(leading), classes))
    shares, total = _shares(builder, node, tuple(leading), counted)
    shares = builder.reshape(shares, (-1, 1)) if builder.rank(shares) else shares
    rows = builder.reshape(builder("Transpose", logits, perm=perm), (math.prod(leading), classes))
    losses, gradient = builder.many("SoftmaxCrossEntropy", 2, rows, targets)
    gradient = builder.reshape(builder("Mul", gradient, shares), (*leading, classes))
    gradient = builder.transpose(gradient, inverse(perm))
    return builder("Reduce", builder("Mul", losses, shares), kind=Reduction.SUM), total, gradient


def _elementwise_loss(builder: LiteBuilder, node: Node) -> tuple[str, str, str]:
    (predictions, labels), kind = node.inputs[:2], node.attrs["kind"]
    shape, labels = builder.sizes(predictions), builder.cast(labels)
    shares, total = _shares(builder, node, shape)
    spread = builder("Expand", shares, shape=shape)
    if kind == "binary_cross_entropy":
        losses = builder("SigmoidCrossEntropy", predictions, labels)
        gradient = builder("SigmoidCrossEntropyGrad", predictions, labels, spread)
    elif kind == "smooth_l1":
        losses = builder("SmoothL1", predictions, labels, beta=1.0)
        gradient = builder("SmoothL1Grad", predictions, labels, spread, beta=1.0)
    elif kind == "mse":
        errors = builder("Sub", predictions, labels)
        losses, gradient = builder("Square", errors), builder("Mul", errors, builder("Mul", shares, 2))
    else:
        errors = builder("Sub", predictions, labels)
        losses, gradient = builder("Abs", errors), builder("AbsGrad", spread, errors)
    loss = builder("Reduce", builder("Mul", losses, shares), kind=Reduction.SUM)
    return loss, builder("Div", total, math.prod(shape[1:])), gradient
