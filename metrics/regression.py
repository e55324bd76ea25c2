"""Metrics of real-valued targets."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mstrain import checks
from mstrain.metrics.base import BatchSums, BuiltinMetric, ratio
from mstrain.metrics.labels import scored_pair
from mstrain.session.meters import OutputForm


@dataclass(frozen=True)
class _Errors:
    power: int
    form: OutputForm

    def __call__(self, y_pred: Any, *labels: Any, real: Any = None) -> Any:
        y_pred, y = scored_pair(y_pred, labels, self.form, classes=False)
        xp = y_pred.__array_namespace__()
        if not checks.same_but_for_ones(y.shape, y_pred.shape):
            raise ValueError(f"metrics: expected targets of the predictions' shape {y_pred.shape}, got {y.shape}")
        errors = abs(y_pred.astype(np.float32) - y.reshape(y_pred.shape).astype(np.float32)) ** self.power
        if not self.form.masks_elements and real is None:
            return xp.stack([errors.sum(), np.float32(errors.size)])
        counted = xp.broadcast_to(True if real is None else real, errors.shape)
        if self.form.masks_elements:
            counted = counted & (y.reshape(y_pred.shape).astype(np.float32) != self.form.ignored)
        return xp.stack([xp.where(counted, errors, 0).sum(), counted.sum().astype(np.float32)])


class _MeanError(BuiltinMetric):
    _power: ClassVar[int]

    def _batch_sums(self) -> BatchSums:
        return _Errors(self._power, self._form)

    def eval(self) -> float:
        return math.nan if self._totals is None else ratio(*self._totals)


class MAE(_MeanError):
    """The mean absolute error over all elements."""

    _power = 1


class MSE(_MeanError):
    """The mean squared error over all elements."""

    _power = 2
