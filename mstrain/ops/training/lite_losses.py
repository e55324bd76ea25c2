"""The loss ops of stored training graphs, and their stored gradients. A label that is out of range gives NaN."""

import jax
import jax.numpy as jnp

from mstrain.ops.registry import Array, op

LOSSES = (
    "SoftmaxCrossEntropy",
    "SparseCrossEntropy",
    "SigmoidCrossEntropy",
    "SmoothL1",
    "BinaryCrossEntropy",
    "NegativeLogLikelihood",
)
"""The ops whose input 0 is a prediction and whose input 1 is its target."""

_TINY = 1e-12


def _paired(prediction: Array, target: Array) -> Array:
    """Lite pairs the two element by element, so they never broadcast."""
    if prediction.size != target.size:
        raise ValueError(f"expected targets of shape {prediction.shape}, got {target.shape}")
    return target.reshape(prediction.shape).astype(prediction.dtype)


def _one_hot(labels: Array, scores: Array) -> Array:
    if scores.ndim != 2 or labels.size != scores.shape[0] or labels.dtype.kind not in "iu":
        raise ValueError(
            f"expected scores [N, C] and N integer labels, got {scores.shape} and {labels.dtype}{labels.shape}"
        )
    labels, classes = labels.reshape(-1, 1), scores.shape[1]
    return jnp.where((labels >= 0) & (labels < classes), labels == jnp.arange(classes), jnp.nan)


def _weighted_sum(weights: Array, log_probabilities: Array) -> Array:
    """Sum each row, in which a class without weight may be impossible."""
    is_left_out = (weights == 0) & ~jnp.isfinite(log_probabilities)
    return (weights * jnp.where(is_left_out, 0, log_probabilities)).sum(-1)


def _reduced(losses: Array, reduction: str, count: Array | int) -> Array:
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


@op("SoftmaxCrossEntropy")
def softmax_cross_entropy(logits: Array, targets: Array) -> tuple[Array, Array]:
    """Each row's loss as [N, 1], and its gradient for the logits."""
    targets, log_probabilities = _paired(logits, targets), jax.nn.log_softmax(logits)
    return -_weighted_sum(targets, log_probabilities)[..., None], jax.nn.softmax(logits) - targets


@op("SparseCrossEntropy")
def sparse_cross_entropy(logits: Array, labels: Array) -> Array:
    """The batch's mean, as [1]."""
    return softmax_cross_entropy(logits, _one_hot(labels, logits))[0].mean().reshape(1)


@op("SparseCrossEntropyGrad")
def sparse_cross_entropy_grad(logits: Array, labels: Array) -> Array:
    return softmax_cross_entropy(logits, _one_hot(labels, logits))[1] / logits.shape[0]


@op("SigmoidCrossEntropy")
def sigmoid_cross_entropy(logits: Array, targets: Array) -> Array:
    return jax.nn.softplus(logits) - logits * _paired(logits, targets)


@op("SigmoidCrossEntropyGrad")
def sigmoid_cross_entropy_grad(logits: Array, targets: Array, dy: Array) -> Array:
    return dy * (jax.nn.sigmoid(logits) - _paired(logits, targets))


@op("SmoothL1")
def smooth_l1(prediction: Array, targets: Array, *, beta: float) -> Array:
    distance = jnp.abs(prediction - _paired(prediction, targets))
    return jnp.where(distance < beta, distance**2 / (2 * beta), distance - beta / 2) if beta else distance


@op("SmoothL1Grad")
def smooth_l1_grad(prediction: Array, targets: Array, dy: Array, *, beta: float) -> Array:
    difference = prediction - _paired(prediction, targets)
    return dy * (jnp.clip(difference / beta, -1, 1) if beta else jnp.sign(difference))


@op("BinaryCrossEntropy")
def binary_cross_entropy(p: Array, targets: Array, weights: Array | None = None, *, reduction: str) -> Array:
    """`reduction` is "sum", "mean" or "none"."""
    targets = _paired(p, targets)
    # The barrier stops XLA from folding the two constants, which would give log(0) for p = 1.
    rest = jax.lax.optimization_barrier(1 - p)
    losses = -(targets * jnp.log(p + _TINY) + (1 - targets) * jnp.log(rest + _TINY))
    losses = losses if weights is None else losses * weights
    return _reduced(losses, reduction, p.size)


@op("BinaryCrossEntropyGrad")
def binary_cross_entropy_grad(
    p: Array, targets: Array, dy: Array, weights: Array | None = None, *, reduction: str
) -> Array:
    dp = dy * (p - _paired(p, targets)) / jnp.maximum(p * (1 - p), _TINY) / (p.size if reduction == "mean" else 1)
    return dp if weights is None else dp * weights


@op("NegativeLogLikelihood")
def negative_log_likelihood(logp: Array, labels: Array, class_weights: Array, *, reduction: str) -> tuple[Array, Array]:
    """The loss, and the sum of the examples' weights."""
    weights = _one_hot(labels, logp) * class_weights
    losses, total = -_weighted_sum(weights, logp), weights.sum()
    return _reduced(losses, reduction, total), total


@op("NegativeLogLikelihoodGrad")
def negative_log_likelihood_grad(
    logp: Array, dy: Array, labels: Array, class_weights: Array, total: Array, *, reduction: str
) -> Array:
    return -dy.reshape(-1, 1) * _one_hot(labels, logp) * class_weights / (total if reduction == "mean" else 1)
