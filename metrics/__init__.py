"""Metrics: the base class, and the built-in ones."""

import re
from collections.abc import Callable

from mstrain import checks
from mstrain.metrics.base import BuiltinMetric, Metric
from mstrain.metrics.classification import (
    F1,
    Accuracy,
    ConfusionMatrix,
    IoU,
    Perplexity,
    Precision,
    Recall,
    TopKAccuracy,
)
from mstrain.metrics.ranking import AUC
from mstrain.metrics.regression import MAE, MSE

__all__ = [
    "AUC",
    "F1",
    "MAE",
    "MSE",
    "Accuracy",
    "BuiltinMetric",
    "ConfusionMatrix",
    "IoU",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
    "TopKAccuracy",
    "get",
]

_BY_NAME: dict[str, Callable[..., Metric]] = {
    "accuracy": Accuracy,
    "top_k_accuracy": TopKAccuracy,
    "precision": Precision,
    "recall": Recall,
    "f1": F1,
    "iou": IoU,
    "confusion_matrix": ConfusionMatrix,
    "auc": AUC,
    "mae": MAE,
    "mse": MSE,
    "perplexity": Perplexity,
}


def get(metric: str | Metric) -> Metric:
    """Return a metric as it is, or a new built-in one for a name such as "accuracy" or "top_3_accuracy"."""
    checks.instance("metrics", metric, (str, Metric), "a name or an instance of Metric")
    if isinstance(metric, Metric):
        return metric
    if top := re.fullmatch(r"top_(\d+)_accuracy", metric, re.IGNORECASE):
        return TopKAccuracy(int(top[1]))
    name = checks.choice("metrics", metric, _BY_NAME)
    return _BY_NAME[name](name=name)
