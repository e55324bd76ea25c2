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
    "mse": lambda y_pred, y: jnp.square(y_pred - y),
    # The sign gives an exact hit no gradient, where `abs` would give it 1.
    "l1": lambda y_pred, y: (y_pred - y) * jnp.sign(y_pred - y),
    "smooth_l1": functools.partial(smooth_l1, beta=1.0),
}
LARGEST_CTC_LOSS = 1e5
"""From here on, a loss stands for a probability of 0."""
_DICE_SMOOTHING = 1e-5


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
    y_pred: Array,
    y: Array,
    weights: Array | None = None,
    *,
    kind: str,
    class_axis: int = -1,
    ignored: int = IGNORED_LABEL,
    smoothing: float = 0.0,
    normalised: bool = False,
) -> tuple[Array, Array]:
    """A batch's weighted mean loss, and its weight among batches. The cross-entropies and "kl" take logits.

    Labels have the shape of `y_pred`; for "cross_entropy" they may be integers without the class axis.

    Args:
        ignored: The label that has no weight in a cross-entropy.
        smoothing: The share of each label that is spread evenly over the classes.
        normalised: `y_pred` holds log-probabilities, which get no softmax.
    """
    # An example counts as 1, unless each of its labels has a weight.
    unit = 1 if weights is not None and weights.ndim > 1 else y_pred.size // len(y_pred)
    if kind == "binary_cross_entropy":
        smoothed = y * (1 - smoothing) + smoothing / 2 if smoothing else y
        mean, total = _weighted_mean(sigmoid_cross_entropy(y_pred, smoothed), weights, y != ignored)
        return mean, total / unit
    if kind in _ELEMENTWISE:
        mean, total = _weighted_mean(_ELEMENTWISE[kind](y_pred, y), weights)
        return mean, total / unit
    logarithms = y_pred if normalised else jax.nn.log_softmax(y_pred, class_axis)
    if kind == "kl":
        terms = y * (jnp.log(jnp.where(y > 0, y, 1)) - logarithms)
        return _weighted_mean(jnp.where(y > 0, terms, 0).sum(class_axis), weights)
    counted: Array | bool = True
    if jnp.issubdtype(y.dtype, jnp.floating):
        losses = -jnp.where(y > 0, y * logarithms, 0).sum(class_axis)
    else:
        chosen = jax.nn.one_hot(y, y_pred.shape[class_axis], dtype=bool, axis=class_axis)
        losses, counted = -jnp.where(chosen, logarithms, 0).sum(class_axis), y != ignored
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * logarithms.mean(class_axis)
    return _weighted_mean(losses, weights, counted)


@op("OutputLoss")
def output_loss(
    x: Array,
    matrix: Array,
    bias: Array | None,
    y: Array,
    weights: Array | None = None,
    *,
    transpose_b: bool = False,
    ignored: int = IGNORED_LABEL,
    smoothing: float = 0.0,
) -> tuple[Array, Array, Array]:
    """The cross-entropy `Loss` of a dense layer's result, and the best class at each label that is not ignored."""
    logits = jnp.matmul(x, matrix.T if transpose_b else matrix, precision="highest") + (0 if bias is None else bias)
    mean, total = loss(logits, y, weights, kind="cross_entropy", ignored=ignored, smoothing=smoothing)
    return mean, total, jnp.where(y != ignored, logits.argmax(-1), 0).astype(jnp.int32)


@op("DiceLosses")
def dice_losses(
    p: Array, y: Array, weights: Array | None = None, *, class_axis: int | None, ignored: int = IGNORED_LABEL
) -> Array:
    """`1 - (2 sum(p y) + 1e-5) / (sum(p) + sum(y) + 1e-5)` for each example and class, with sums over positions.

    Labels have the shape of the probabilities `p`, or are integers without the class axis. `weights` have its
    rank, and scale the positions in each sum.
    """
    counted = y != ignored
    if class_axis is not None and y.ndim < p.ndim:
        counted = jnp.expand_dims(counted, class_axis)
        y = jax.nn.one_hot(y, p.shape[class_axis], dtype=p.dtype, axis=class_axis)
    p, y = jnp.where(counted, p, 0), jnp.where(counted, y, 0)
    positions = tuple(axis for axis in range(1, p.ndim) if axis != class_axis) or tuple(range(1, p.ndim))
    overlap, total = ((terms if weights is None else terms * weights).sum(positions) for terms in (p * y, p + y))
    return 1 - (2 * overlap + _DICE_SMOOTHING) / (total + _DICE_SMOOTHING)


@op("CTCLosses")
def ctc_losses(logits: Array, labels: Array, frames: Array | None = None) -> Array:
    """Each example's CTC loss, divided by its count of labels. It is infinite where they need more frames than it has.

    Args:
        logits: [examples, frames, classes], with the blank as class 0.
        labels: [examples, most labels], padded at the end with 0.
        frames: [examples, frames], 0 at padding.
    """
    import optax  # It takes longer to import than a small model takes to train.

    padded_frames = jnp.zeros(logits.shape[:2], logits.dtype) if frames is None else 1 - frames
    padded_labels = (labels == 0).astype(logits.dtype)
    losses = optax.ctc_loss(logits, padded_frames, labels, padded_labels, log_epsilon=-LARGEST_CTC_LOSS)
    return jnp.where(losses < LARGEST_CTC_LOSS, losses, jnp.inf) / jnp.maximum((1 - padded_labels).sum(1), 1)


@op("MeanLoss")
def mean_loss(losses: Array, weights: Array | None = None) -> tuple[Array, Array]:
    """A batch's weighted mean loss and its weight, from the losses of each example, or from those of `weights`' shape."""
    if weights is not None and weights.ndim > 1:
        return _weighted_mean(losses, weights)
    return _weighted_mean(losses.reshape(len(losses), -1).mean(1), weights)


@op("ExampleLosses")
def example_losses(*operands: Array, loss: Graph, batched: int) -> Array:
    """Each example's loss under a graph of a fixed batch size, which is run on a batch of copies of the example.

    The first `batched` operands hold examples; the rest are passed as they are.
    """

    def of_copies(*example: Array) -> Array:
        copies = [jnp.broadcast_to(part, (spec.shape[0], *part.shape)) for part, spec in zip(example, loss.inputs)]
        return evaluate(loss, (*copies, *operands[batched:]))[0].mean()

    return jax.vmap(of_copies)(*operands[:batched])


@op("Apply")
def apply_function(*operands: Array, function: Callable[..., Any]) -> Any:
    """A JAX function from outside the graph: a user's loss or optimizer, or a metric's sums."""
    return function(*operands)


@op("Prediction")
def prediction(x: Array) -> Array:
    """An identity that no pass looks through, so that an exported loss reads the model's output itself."""
    return x


@op("Report")
def report(*values: Array) -> Array:
    """Everything that the loop reads after a step, as one vector, so that it costs one transfer."""
    return jnp.concatenate([value.astype(jnp.float32).reshape(-1) for value in values])


@op("LogOdds")
def log_odds(logits: Array, *, axis: int) -> Array:
    """The logits whose sigmoids are the softmax of `logits`."""
    log_probabilities = jnp.minimum(jax.nn.log_softmax(logits, axis), -jnp.finfo(logits.dtype).tiny)
    return log_probabilities - jnp.log(-jnp.expm1(log_probabilities))
