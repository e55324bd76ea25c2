"""Metrics of the order of all predictions, which no sum over batches gives exactly."""

import math
from typing import Any

import numpy as np

from mstrain.metrics.base import BuiltinMetric, as_array, ratio
from mstrain.metrics.labels import as_rows, log_softmax, refuse_invalid
from mstrain.ops.training.losses import IGNORED_LABEL
from mstrain.passes.analysis.outputs import Scale


class AUC(BuiltinMetric):
    """The exact area under the ROC curve. It keeps the epoch's predictions.

    With more than two outputs, or multi-label targets, it is the mean of each class against the rest, over the classes
    that have both positive and negative examples. Without such a class it is not a number.
    """

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.clear()

    def clear(self) -> None:
        self._scores: list[np.ndarray] = []
        self._truths: list[np.ndarray] = []
        self._multi_label = False

    @property
    def reads_classes(self) -> bool:
        return type(self).update is AUC.update

    def update(self, y_pred: Any, y: Any) -> None:
        rows = as_rows(as_array(y_pred), as_array(y), self._form)
        refuse_invalid(self.name, rows.invalid)
        if rows.dense is None:
            truths = rows.labels[:, None] == np.arange(rows.classes)[-rows.scores.shape[1] :]
        else:
            truths = np.where(rows.dense == IGNORED_LABEL, IGNORED_LABEL, rows.dense > 0.5)
        self._multi_label |= bool(rows.multi_label)
        self._scores.append(rows.scores[rows.counted])
        self._truths.append(truths[rows.counted].astype(np.int8))

    def eval(self) -> float:
        if not self._scores:
            return math.nan
        self._scores, self._truths = [np.concatenate(self._scores)], [np.concatenate(self._truths)]
        scores, truths = self._scores[0].astype(np.float64), self._truths[0]
        if np.isnan(scores).any():
            return math.nan
        if scores.shape[1] > 1 and not self._multi_label:
            if self._form.meaning.require_scale("metrics") == Scale.LOGITS:
                scores = log_softmax(np, scores)
            if scores.shape[1] == 2:
                scores, truths = scores[:, 1:], truths[:, 1:]
        sides = [(column[truth == 1], column[truth == 0]) for column, truth in zip(scores.T, truths.T)]
        areas = [_area(positive, negative) for positive, negative in sides if len(positive) and len(negative)]
        return ratio(sum(areas), len(areas))


def _area(positive: np.ndarray, negative: np.ndarray) -> float:
    """The chance that a positive example outscores a negative one, a tie counting half."""
    negative = np.sort(negative)
    beaten = np.searchsorted(negative, positive, "left") + np.searchsorted(negative, positive, "right")
    return float(beaten.mean() / (2 * len(negative)))
