"""The named losses, each together with its gradient."""

import math

from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.registry import lowers
from mstrain.formats.ms.writer.lowerings.traced import traced
from mstrain.graph import Node
from mstrain.graph.enums import Reduction
from mstrain.graph.windows import inverse
from mstrain.ops import attributes
from mstrain.ops.training.losses import IGNORED_LABEL


@lowers("Loss")
def _loss(w: Writing, node: Node) -> Values:
    return loss_and_gradient(w, node)[:2] if is_plain_loss(node) else traced(w, node)


def is_plain_loss(node: Node) -> bool:
    """Whether a node is a Loss that Lite's own loss ops compute. With options it is written as arithmetic."""
    return node.op == "Loss" and node.attrs["kind"] != "kl" and set(node.attrs) <= {"kind", "class_axis"}


def loss_and_gradient(w: Writing, node: Node) -> tuple[str, str, str]:
    """The loss, its weight and its gradient for the predictions. The gradient's node reuses what the loss has written."""
    key = node.inputs, tuple(node.attrs.items())
    if key not in w.losses:
        w.losses[key] = (_cross_entropy if node.attrs["kind"] == "cross_entropy" else _elementwise_loss)(w, node)
    return w.losses[key]


def _shares(w: Writing, node: Node, shape: tuple[int, ...], counted: str = "") -> tuple[str, str]:
    """Each element's share in the weighted mean of losses of the given `shape`, and the sum of their weights."""
    if not node.input(2) and not counted:
        return w.literal(1 / math.prod(shape)), w.literal(math.prod(shape))
    weights = node.input(2) or w.literal(1)
    weights = w("Expand", w.reshape(weights, w.sizes(weights) + (1,) * (len(shape) - w.rank(weights))), shape=shape)
    weights = w("Mul", weights, counted) if counted else weights
    total = w("Reduce", weights, kind=Reduction.SUM)
    return w("Div", weights, w("Maximum", total, 1e-30)), total


def _cross_entropy(w: Writing, node: Node) -> tuple[str, str, str]:
    logits, labels = node.inputs[:2]
    rank, sparse = w.rank(logits), w.dtype(labels).kind != "f"
    if rank == 2 and sparse and not node.input(2) and attributes(node)["class_axis"] % 2:
        return (
            w("SparseCrossEntropy", logits, labels),
            w.literal(w.sizes(logits)[0]),
            w("SparseCrossEntropyGrad", logits, labels),
        )
    axis = attributes(node)["class_axis"] % rank
    perm = (*(other for other in range(rank) if other != axis), axis)
    *leading, classes = w.sizes(logits, perm)
    if sparse:
        counted = w.cast(w("NotEqual", labels, IGNORED_LABEL))
        targets = w.cast(w("Equal", w.reshape(labels, (-1, 1)), w.ints(range(classes))))
    else:
        counted, targets = "", w.reshape(w("Transpose", labels, perm=perm), (math.prod(leading), classes))
    shares, total = _shares(w, node, tuple(leading), counted)
    shares = w.reshape(shares, (-1, 1)) if w.rank(shares) else shares
    rows = w.reshape(w("Transpose", logits, perm=perm), (math.prod(leading), classes))
    losses, gradient = w.many("SoftmaxCrossEntropy", 2, rows, targets)
    gradient = w("Transpose", w.reshape(w("Mul", gradient, shares), (*leading, classes)), perm=inverse(perm))
    return w("Reduce", w("Mul", losses, shares), kind=Reduction.SUM), total, gradient


def _elementwise_loss(w: Writing, node: Node) -> tuple[str, str, str]:
    (predictions, labels), kind = node.inputs[:2], node.attrs["kind"]
    shape, labels = w.sizes(predictions), w.cast(labels)
    shares, total = _shares(w, node, shape)
    spread = w("Expand", shares, shape=shape)
    if kind == "binary_cross_entropy":
        losses, gradient = (
            w("SigmoidCrossEntropy", predictions, labels),
            w("SigmoidCrossEntropyGrad", predictions, labels, spread),
        )
    elif kind == "smooth_l1":
        losses, gradient = (
            w("SmoothL1", predictions, labels, beta=1.0),
            w("SmoothL1Grad", predictions, labels, spread, beta=1.0),
        )
    else:
        errors = w("Sub", predictions, labels)
        losses = w("Square" if kind == "mse" else "Abs", errors)
        gradient = w("Mul", errors, w("Mul", shares, 2)) if kind == "mse" else w("AbsGrad", spread, errors)
    return w("Reduce", w("Mul", losses, shares), kind=Reduction.SUM), w("Div", total, math.prod(shape[1:])), gradient
