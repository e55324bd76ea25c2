"""Lining labels up with predictions, in NumPy or in JAX."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.ops.training.losses import IGNORED_LABEL


def namespace(y_pred: Any, y: Any) -> Any:
    """The array library of the predictions."""
    if isinstance(y_pred, tuple | list | dict) or isinstance(y, tuple | list | dict):
        raise ValueError(
            "metrics: built-in metrics take one output and one array of labels. Subclass Metric for several."
        )
    return y_pred.__array_namespace__()


@dataclass(frozen=True)
class Rows:
    """A batch with one row for each example, token or pixel.

    Attributes:
        xp: NumPy or `jax.numpy`.
        scores: (rows, outputs) predictions.
        labels: (rows,) classes, 0 where the row does not count.
        counted: (rows,) whether the label is a class, rather than ignored or invalid.
        dense: (rows, outputs) labels, if they came with one value for each of several outputs.
        threshold: The score above which a lone output says yes.
        invalid: How many labels name no class.
    """

    xp: Any
    scores: Any
    labels: Any
    counted: Any
    dense: Any
    threshold: float
    invalid: Any

    @property
    def classes(self) -> int:
        return max(2, self.scores.shape[1])

    @property
    def predicted(self) -> Any:
        if self.scores.shape[1] == 1:
            return (self.scores[:, 0] > self.threshold).astype(np.int32)
        return self.xp.argmax(self.scores, axis=1).astype(np.int32)

    @property
    def multi_label(self) -> Any:
        """How many rows of labels are no distribution over the classes, so that each output is a question of its own."""
        return 0 if self.dense is None else (self.counted & (abs(self.dense.sum(axis=1) - 1) > 0.01)).sum()

    def answers(self) -> tuple[Any, Any]:
        """For dense labels, where each output says yes and where it should. Ignored labels are no on both sides."""
        return (self.scores > self.threshold) & (self.dense != IGNORED_LABEL), self.dense > 0.5

    def histogram(self, bins: Any, length: int, where: Any = True) -> Any:
        """How many counted rows fall in each bin."""
        size = {"minlength" if self.xp is np else "length": length}
        return self.xp.bincount(bins, weights=(self.counted & where).astype(np.float32), **size)


def as_rows(y_pred: Any, y: Any, *, probabilities: bool, class_axis: int) -> Rows:
    """Flatten a batch whose labels are class numbers, with or without an axis of length 1, or one value per class."""
    xp, given = namespace(y_pred, y), y_pred.shape
    if y_pred.ndim == 1:
        y_pred, class_axis = y_pred[:, None], -1
    scores = xp.moveaxis(y_pred, class_axis, -1).astype(np.float32)
    positions, outputs = scores.shape[:-1], scores.shape[-1]
    dense = None
    if checks.same_but_for_ones(y.shape, positions):
        labels = y.reshape(-1).astype(np.float32)
        ignored = labels == IGNORED_LABEL
        valid = (labels >= 0) & (labels <= max(1, outputs - 1))
        if outputs == 1:
            labels = labels > 0.5
        else:
            valid &= labels == xp.floor(labels)
    elif checks.same_but_for_ones(y.shape, y_pred.shape):
        dense = xp.moveaxis(y.reshape(y_pred.shape), class_axis, -1).reshape(-1, outputs).astype(np.float32)
        labels = xp.argmax(dense, axis=1)
        ignored = (dense == IGNORED_LABEL).all(axis=1)
        valid = ((dense == IGNORED_LABEL) | ((dense >= 0) & (dense <= 1))).all(axis=1) & ~ignored
    else:
        raise ValueError(
            f"metrics: expected labels of shape {positions} or {given} for predictions {given}, got {y.shape}"
        )
    labels = xp.where(valid, labels, xp.zeros_like(labels)).astype(np.int32)
    threshold = 0.5 if probabilities else 0.0
    return Rows(xp, scores.reshape(-1, outputs), labels, valid, dense, threshold, (~valid & ~ignored).sum())


def refuse_invalid(name: str, count: float) -> None:
    """Raise if any labels named no class."""
    if count:
        raise ValueError(
            f"metric {name!r}: {count:.0f} labels are neither one of the model's classes nor {IGNORED_LABEL}"
        )


def log_softmax(xp: Any, logits: Any) -> Any:
    """The logarithms of the probabilities that rows of logits stand for."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))
