"""Metrics of class labels that are sums over batches."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from mstrain import checks
from mstrain.metrics.base import BatchSums, BuiltinMetric, ratio
from mstrain.metrics.labels import ScoredRows, as_rows, refuse_invalid
from mstrain.session.meters import OutputForm

_MOST_MATRIX_CLASSES = 10_000


@dataclass(frozen=True)
class _ClassSums(ABC):
    """Gives the counts of invalid, multi-label and counted rows, then a metric's own sums."""

    form: OutputForm
    needs_only_best: ClassVar[bool] = False
    """Whether, for integer labels, the `best` class of each row can stand for its scores."""

    def __call__(self, y_pred: Any, *y: Any, real: Any = None, best: Any = None) -> Any:
        rows = as_rows(y_pred, y, self.form, real)
        if best is not None:
            rows = replace(rows, best=best.reshape(-1))
        parts = [rows.invalid, rows.multi_label, rows.counted.sum(), *self.sums(rows)]
        return rows.xp.concatenate([rows.xp.asarray(part, dtype=np.float32).reshape(-1) for part in parts])

    @abstractmethod
    def sums(self, rows: ScoredRows) -> list[Any]: ...


class _Hits(_ClassSums):
    needs_only_best = True

    def sums(self, rows: ScoredRows) -> list[Any]:
        exact = 0
        if rows.dense is not None:
            said, true = rows.answers()
            exact = (rows.counted & (said == true).all(axis=1)).sum()
        return [(rows.counted & (rows.predicted == rows.labels)).sum(), exact]


@dataclass(frozen=True)
class _TopHits(_ClassSums):
    k: int

    def sums(self, rows: ScoredRows) -> list[Any]:
        if rows.scores.shape[1] == 1:
            return [(rows.counted & ((rows.predicted == rows.labels) | (self.k > 1))).sum()]
        labels = rows.labels[:, None]
        own = rows.xp.take_along_axis(rows.scores, labels, axis=1)
        later = rows.xp.arange(rows.classes, dtype=np.int32)[None, :] > labels
        ahead = ((rows.scores > own) | ((rows.scores == own) & later)).sum(axis=1)
        return [(rows.counted & (ahead < self.k) & ~rows.xp.isnan(own[:, 0])).sum()]


class _ClassCounts(_ClassSums):
    """Hits, predictions and labels by class: for one class per row, then for independent outputs."""

    needs_only_best = True

    def sums(self, rows: ScoredRows) -> list[Any]:
        predicted, labels, classes = rows.predicted, rows.labels, rows.classes
        hits = rows.histogram(labels, classes, predicted == labels)
        exclusive = [hits, rows.histogram(predicted, classes), rows.histogram(labels, classes)]
        if rows.dense is None:
            return exclusive * 2
        said, true = rows.answers()
        return [*exclusive, (said & true).sum(axis=0), said.sum(axis=0), true.sum(axis=0)]


class _Overlaps(_ClassCounts):
    """The counts without a lone output's class 0, which is the background."""

    def sums(self, rows: ScoredRows) -> list[Any]:
        return [counts[-rows.scores.shape[1] :] for counts in super().sums(rows)]


class _ConfusionCounts(_ClassSums):
    def sums(self, rows: ScoredRows) -> list[Any]:
        if rows.classes > _MOST_MATRIX_CLASSES:
            raise ValueError(f"ConfusionMatrix: expected at most {_MOST_MATRIX_CLASSES} classes, got {rows.classes}")
        return [rows.histogram(rows.labels * rows.classes + rows.predicted, rows.classes**2)]


class _CrossEntropies(_ClassSums):
    def sums(self, rows: ScoredRows) -> list[Any]:
        xp, logs = rows.xp, rows.log_probabilities()
        if rows.dense is None:
            own = xp.take_along_axis(logs, rows.labels[:, None], axis=1)[:, 0]
        else:
            own = (xp.where(rows.dense > 0, logs, 0) * rows.dense).sum(axis=1)
        return [-xp.where(rows.counted, own, 0).sum()]


class _ClassMetric(BuiltinMetric):
    _sums_class: ClassVar[type[_ClassSums]]
    _takes_multi_label: ClassVar[bool] = False

    def _batch_sums(self) -> BatchSums:
        return self._sums_class(self._form)

    @property
    def reads_classes(self) -> bool:
        return type(self).update is BuiltinMetric.update

    def add(self, totals: np.ndarray) -> None:
        refuse_invalid(self.name, totals[0])
        if totals[1] and not self._takes_multi_label:
            raise ValueError(
                f"metric {self.name!r}: expected one class per example, got rows of labels whose sum is not 1"
            )
        super().add(totals)

    def eval(self) -> Any:
        if self._totals is None:
            return math.nan
        return self._value(self._totals[3:], self._totals[2], bool(self._totals[1]))

    @abstractmethod
    def _value(self, sums: np.ndarray, count: float, multi_label: bool) -> Any: ...


class Accuracy(_ClassMetric):
    """The share of examples whose best class is their label; with multi-label targets, whose outputs are all right."""

    _sums_class = _Hits
    _takes_multi_label = True

    def _value(self, sums: np.ndarray, count: float, multi_label: bool) -> float:
        return ratio(sums[int(multi_label)], count)


class TopKAccuracy(_ClassMetric):
    """The share of examples whose label is among the `k` best classes. As in scikit-learn, the later class wins a tie."""

    def __init__(self, k: int = 5, *, name: str | None = None) -> None:
        self.k = checks.integer("k", k, minimum=1)
        super().__init__(name=f"top_{self.k}_accuracy" if name is None else name)

    def _batch_sums(self) -> BatchSums:
        return _TopHits(self._form, self.k)

    def _value(self, sums: np.ndarray, count: float, multi_label: bool) -> float:
        return ratio(sums[0], count)


class _ClassAverage(_ClassMetric):
    """Class 1's score for one or two outputs; else the mean over the classes that were predicted or labelled."""

    _sums_class = _ClassCounts
    _takes_multi_label = True

    def _value(self, sums: np.ndarray, count: float, multi_label: bool) -> float:
        hits, predicted, actual = sums.reshape(2, 3, -1)[int(multi_label)]
        divisor = self._divisor(predicted, actual)
        scores = np.divide(hits, divisor, out=np.zeros_like(hits), where=divisor > 0)
        if not multi_label:
            scores = scores[1:] if len(scores) == 2 else scores[predicted + actual > 0]
        return float(scores.mean()) if count else math.nan

    @abstractmethod
    def _divisor(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray: ...


class Precision(_ClassAverage):
    """The share of a class's predictions that are right: binary for one or two outputs, else the macro average."""

    def _divisor(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return predicted


class Recall(_ClassAverage):
    """The share of a class's examples that are found: binary for one or two outputs, else the macro average."""

    def _divisor(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return actual


class F1(_ClassAverage):
    """The harmonic mean of a class's precision and recall: binary for one or two outputs, else the macro average."""

    def _divisor(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return (predicted + actual) / 2


class IoU(_ClassMetric):
    """Intersection over union, from counts over all pixels.

    For one output it is that of class 1. Else it is the mean over the classes that were predicted or labelled.
    """

    _sums_class = _Overlaps
    _takes_multi_label = True

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name="iou" if name is None else name)

    def _value(self, sums: np.ndarray, count: float, multi_label: bool) -> float:
        hits, predicted, actual = sums.reshape(2, 3, -1)[int(multi_label)]
        union = predicted + actual - hits
        if not count:
            return math.nan
        return float((hits[union > 0] / union[union > 0]).mean()) if union.any() else 0.0


class ConfusionMatrix(_ClassMetric):
    """Counts of examples, with a row for each true class and a column for each predicted one."""

    _sums_class = _ConfusionCounts

    def _value(self, sums: np.ndarray, count: float, multi_label: bool) -> np.ndarray:
        return sums.reshape(math.isqrt(len(sums)), -1).astype(np.int64)


class Perplexity(_ClassMetric):
    """The exponential of the mean cross-entropy over all tokens that are not ignored."""

    _sums_class = _CrossEntropies

    def _value(self, sums: np.ndarray, count: float, multi_label: bool) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(ratio(sums[0], count)))
