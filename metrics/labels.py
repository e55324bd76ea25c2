"""Lining labels up with predictions, in NumPy or in JAX."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.ops.training.losses import IGNORED_LABEL
from mstrain.passes.analysis.outputs import OutputMeaning, Scale
from mstrain.session.meters import OutputForm

_THRESHOLDS = {Scale.LOGITS: 0.0, Scale.LOG_PROBABILITIES: math.log(0.5), Scale.PROBABILITIES: 0.5}


def scored_pair(y_pred: Any, y: Any, form: OutputForm, *, classes: bool) -> tuple[Any, Any]:
    """The array of predictions that a metric judges, and its labels.

    Of several arrays of labels, as for a loss with a teacher's scores, a metric of `classes` takes the only one that
    holds integers, and any other the only one of the predictions' shape.
    """
    if isinstance(y_pred, tuple) and form.position is not None:
        y_pred = y_pred[form.position]
    if isinstance(y_pred, tuple | list | dict) or isinstance(y, dict):
        raise ValueError(
            "metrics: built-in metrics take one output and one array of labels. "
            "Name the output, as in metrics={output: [...]}, or subclass Metric."
        )
    if not isinstance(y, tuple):
        return y_pred, y
    if len(y) == 1:
        return y_pred, y[0]
    if classes:
        fitting = [part for part in y if part.dtype.kind in "biu"]
    else:
        fitting = [part for part in y if checks.same_but_for_ones(part.shape, y_pred.shape)]
    if len(fitting) != 1:
        wanted = "hold integers" if classes else f"have the predictions' shape {y_pred.shape}"
        raise ValueError(
            f"metrics: expected one of the {len(y)} arrays of labels to {wanted}, got {len(fitting)}. "
            "Subclass Metric to choose among them."
        )
    return y_pred, fitting[0]


@dataclass(frozen=True)
class ScoredRows:
    """A batch with one row for each example, token or pixel.

    Attributes:
        xp: NumPy or `jax.numpy`.
        scores: (rows, outputs) predictions.
        labels: (rows,) classes, 0 where the row does not count.
        counted: (rows,) whether the label is a class, rather than ignored or invalid.
        dense: (rows, outputs) labels, if they came with one value for each of several outputs.
        meaning: What the scores are.
        invalid: How many labels name no class.
        best: (rows,) the class with the highest score, where a step found it without storing the `scores`.
    """

    xp: Any
    scores: Any
    labels: Any
    counted: Any
    dense: Any
    meaning: OutputMeaning
    invalid: Any
    best: Any = None

    @property
    def threshold(self) -> float:
        """The score above which a lone output says yes."""
        return _THRESHOLDS[self.meaning.require_scale("metrics")]

    @property
    def classes(self) -> int:
        return max(2, self.scores.shape[1])

    @property
    def predicted(self) -> Any:
        if self.best is not None:
            return self.best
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

    def log_probabilities(self) -> Any:
        """(rows, classes), with both classes of a lone output."""
        xp, scores, scale = self.xp, self.scores, self.meaning.require_scale("metrics")
        is_lone = scores.shape[1] == 1
        if scale == Scale.LOGITS:
            return log_softmax(xp, xp.concatenate([xp.zeros_like(scores), scores], axis=1) if is_lone else scores)
        if scale == Scale.LOG_PROBABILITIES:
            if not is_lone:
                return scores
            scores = xp.exp(scores)
        scores = xp.concatenate([1 - scores, scores], axis=1) if is_lone else scores
        return xp.log(xp.maximum(scores, np.finfo(np.float32).tiny))

    def histogram(self, bins: Any, length: int, where: Any = True) -> Any:
        """How many counted rows fall in each bin."""
        size = {"minlength" if self.xp is np else "length": length}
        return self.xp.bincount(bins, weights=(self.counted & where).astype(np.float32), **size)


def as_rows(y_pred: Any, y: Any, form: OutputForm, real: Any = None) -> ScoredRows:
    """Flatten a batch whose labels are class numbers, with or without an axis of length 1, or one value per class.

    `real` broadcasts to the predictions, and is False at padding.
    """
    y_pred, y = scored_pair(y_pred, y, form, classes=True)
    xp, given = y_pred.__array_namespace__(), y_pred.shape
    class_axis = form.meaning.class_axis(given, y.shape, exclusive=form.exclusive)
    if class_axis is None:
        y_pred, class_axis = y_pred[..., None], -1
    if form.ignored != IGNORED_LABEL:
        y = xp.where(y.astype(np.float32) == form.ignored, np.float32(IGNORED_LABEL), y.astype(np.float32))
    scores = xp.moveaxis(y_pred, class_axis, -1).astype(np.float32, copy=False)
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
    if real is not None:
        real = xp.moveaxis(xp.broadcast_to(real, given).reshape(y_pred.shape), class_axis, -1).reshape(-1, outputs)
        valid, ignored = valid & real[:, 0], ignored | ~real[:, 0]
        dense = None if dense is None else xp.where(real, dense, np.float32(IGNORED_LABEL))
    labels = xp.where(valid, labels, xp.zeros_like(labels)).astype(np.int32)
    return ScoredRows(xp, scores.reshape(-1, outputs), labels, valid, dense, form.meaning, (~valid & ~ignored).sum())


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
