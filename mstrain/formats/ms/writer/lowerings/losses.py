"""The named losses, each together with its gradient."""

import math

from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.registry import lowers
from mstrain.graph import Node
from mstrain.graph.enums import Activation, Reduction
from mstrain.graph.windows import inverse
from mstrain.ops import attributes
from mstrain.ops.training.losses import IGNORED_LABEL


@lowers("Loss")
def _loss(w: Writing, node: Node) -> Values:
    return loss_and_gradient(w, node)[:2]


def loss_and_gradient(w: Writing, node: Node) -> tuple[str, str, str]:
    """The loss, its weight and its gradient for the predictions. The gradient's node reuses what the loss has written."""
    key = node.inputs, tuple(node.attrs.items())
    if key not in w.losses:
        w.losses[key] = (_cross_entropy if node.attrs["kind"] == "cross_entropy" else _elementwise_loss)(w, node)
    return w.losses[key]


def _visible_logits(w: Writing, logits: str) -> str:
    """Lite predicts whatever its loss reads, so the logits under a final Softmax or Sigmoid are taken from its result."""
    for prediction in w.source.outputs[1:]:
        prediction = w.same.get(prediction, prediction)
        if (ending := w.producers.get(prediction)) and ending.inputs == (logits,):
            if ending.op == "LogSoftmax":
                return prediction
            if ending.op == "Softmax":
                return w("Log", w("Maximum", prediction, 1e-37))
            if ending.op == "Activation" and ending.attrs["kind"] == Activation.SIGMOID:
                return w("Sub", *(w("Log", w("Maximum", p, 1e-37)) for p in (prediction, w("Sub", 1, prediction))))
    return logits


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
    logits, labels = _visible_logits(w, node.inputs[0]), node.inputs[1]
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
        logits = _visible_logits(w, predictions)
        losses, gradient = (
            w("SigmoidCrossEntropy", logits, labels),
            w("SigmoidCrossEntropyGrad", logits, labels, spread),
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
