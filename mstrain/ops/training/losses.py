"""The losses that `compile` offers, and what a step reports."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mstrain.graph import Graph
from mstrain.ops.evaluate import evaluate
from mstrain.ops.registry import Array, op
from mstrain.ops.training.lite_losses import sigmoid_cross_entropy, smooth_l1

IGNORED_LABEL = -100


_ELEMENTWISE: dict[str, Callable[[Array, Array], Array]] = {
    "binary_cross_entropy": sigmoid_cross_entropy,
    "mse": lambda y_pred, y: jnp.square(y_pred - y),
    # The sign gives an exact hit no gradient, where `abs` would give it 1.
    "l1": lambda y_pred, y: (y_pred - y) * jnp.sign(y_pred - y),
    "smooth_l1": functools.partial(smooth_l1, beta=1.0),
}
LOSSES = ("cross_entropy", *_ELEMENTWISE)


def _weighted_mean(losses: Array, weights: Array | None, counted: Array | bool = True) -> tuple[Array, Array]:
    """`weights` has the leading axes of `losses`."""
    if weights is None:
        weights = jnp.ones((), losses.dtype)
    weights = jnp.broadcast_to(weights.reshape(weights.shape + (1,) * (losses.ndim - weights.ndim)), losses.shape)
    weights = jnp.where(counted, weights, 0)
    total = weights.sum()
    return jnp.where(weights > 0, weights * losses, 0).sum() / jnp.where(total > 0, total, 1), total


@op("Loss")
def loss(
    y_pred: Array, y: Array, weights: Array | None = None, *, kind: str, class_axis: int = -1
) -> tuple[Array, Array]:
    """A batch's weighted mean loss, and its weight among batches. Both cross-entropies take logits.

    Labels have the shape of `y_pred`; for "cross_entropy" they may be integers without the class axis.
    """
    if kind != "cross_entropy":
        mean, total = _weighted_mean(_ELEMENTWISE[kind](y_pred, y), weights)
        return mean, total / (y_pred.size // len(y_pred))
    log_probabilities = jax.nn.log_softmax(y_pred, class_axis)
    if jnp.issubdtype(y.dtype, jnp.floating):
        return _weighted_mean(-jnp.where(y > 0, y * log_probabilities, 0).sum(class_axis), weights)
    chosen = jax.nn.one_hot(y, y_pred.shape[class_axis], dtype=bool, axis=class_axis)
    return _weighted_mean(-jnp.where(chosen, log_probabilities, 0).sum(class_axis), weights, y != IGNORED_LABEL)


@op("MeanLoss")
def mean_loss(losses: Array, weights: Array | None = None) -> tuple[Array, Array]:
    """The same from the losses of each example."""
    return _weighted_mean(losses.reshape(len(losses), -1).mean(1), weights)


@op("ExampleLosses")
def example_losses(*operands: Array, loss: Graph, batched: int) -> Array:
    """Each example's loss under a graph that has its batch size built in: that of a batch of copies of the example.

    The first `batched` operands hold examples; the rest are passed as they are.
    """

    def of_copies(*example: Array) -> Array:
        copies = [jnp.broadcast_to(part, (spec.shape[0], *part.shape)) for part, spec in zip(example, loss.inputs)]
        return evaluate(loss, (*copies, *operands[batched:]))[0].mean()

    return jax.vmap(of_copies)(*operands[:batched])


@op("Apply")
def apply_function(*operands: Array, function: Callable[..., Any]) -> Any:
    """A JAX function from outside the graph: a user's loss or optimizer, or a metric's tally."""
    return function(*operands)


@op("Report")
def report(*values: Array) -> Array:
    """Everything that the loop reads after a step, as one vector, so that it costs one transfer."""
    return jnp.concatenate([value.astype(jnp.float32).reshape(-1) for value in values])


@op("LogOdds")
def log_odds(logits: Array, *, axis: int) -> Array:
    """The logits whose sigmoids are the softmax of `logits`."""
    log_probabilities = jnp.minimum(jax.nn.log_softmax(logits, axis), -jnp.finfo(logits.dtype).tiny)
    return log_probabilities - jnp.log(-jnp.expm1(log_probabilities))
