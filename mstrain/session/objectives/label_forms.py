"""Lining users' labels and weights up with a model's output. Nothing is ever broadcast."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.graph.tensors import convert
from mstrain.graph.windows import Ints
from mstrain.ops.training.losses import IGNORED_LABEL

_FLOAT = np.dtype(np.float32)


def without_axis(shape: Ints, axis: int) -> Ints:
    return shape[:axis] + shape[axis % len(shape) + 1 :]


def targets(y: np.ndarray, shape: Ints) -> np.ndarray:
    """Labels with one value for each element of an output of `shape`."""
    if not checks.same_but_for_ones(y.shape, shape):
        raise ValueError(f"y: expected shape {shape}, that of the model's output, got {y.shape}")
    return convert(y.reshape(shape), _FLOAT, "y")


def probabilities(y: np.ndarray, shape: Ints) -> np.ndarray:
    y = targets(y, shape)
    if y.min() < 0 or y.max() > 1:
        raise ValueError(f"y: expected labels from 0 to 1, got {y[(y < 0) | (y > 1)].flat[0]}")
    return y


def class_labels(y: np.ndarray, shape: Ints, axis: int) -> np.ndarray:
    """Int32 classes without the class axis, or float32 rows of probabilities, whichever `y` holds."""
    positions, classes = without_axis(shape, axis), shape[axis]
    if len(shape) < 2 or classes < 2:
        raise ValueError(
            f"loss: cross-entropy needs two or more classes, but the output has shape {shape}. Use 'binary_cross_entropy'."
        )
    if checks.same_but_for_ones(y.shape, positions):
        if y.dtype.kind == "f" or y.min() < 0 or y.max() >= classes:
            wrong = ((y < 0) | (y >= classes) | (y != np.floor(y))) & (y != IGNORED_LABEL)
            if wrong.any():
                raise ValueError(f"y: expected classes from 0 to {classes - 1}, got {y[wrong].flat[0]}")
        return y.reshape(positions).astype(np.int32, copy=False)
    if not checks.same_but_for_ones(y.shape, shape):
        raise ValueError(f"y: expected classes of shape {positions} or one-hot labels of shape {shape}, got {y.shape}")
    y = probabilities(y, shape)
    sums = y.sum(axis)
    if np.abs(sums - 1).max() > 0.01:
        wrong = sums.flat[np.abs(sums - 1).argmax()]
        raise ValueError(
            f"y: expected one-hot labels that sum to 1, got a sum of {wrong:g}. "
            "Use 'binary_cross_entropy' for several labels at once."
        )
    return y


def one_hot(classes: np.ndarray, count: int, axis: int) -> np.ndarray:
    return np.moveaxis(classes[..., None] == np.arange(count), -1, axis).astype(np.float32)


def sample_weights(values: Any, count: int) -> np.ndarray:
    """One weight for each of `count` examples."""
    weights = checks.numeric("sample_weight", values)
    if weights.shape[:1] != (count,) or weights.size != count:
        raise ValueError(f"sample_weight: expected shape ({count},), got {weights.shape}")
    if count and not 0 <= weights.min() <= weights.max() < math.inf:
        raise ValueError(
            f"sample_weight: expected finite weights of at least 0, "
            f"got {weights[~((weights >= 0) & (weights < math.inf))][0]}"
        )
    return weights.reshape(count).astype(np.float32, copy=False)


def class_weight_table(class_weight: Any, classes: int) -> np.ndarray:
    """One weight for each class, from a sequence or from a dict in which a missing class has weight 1."""
    if not isinstance(class_weight, Mapping):
        listed = checks.numeric("class_weight", class_weight)
        if listed.shape != (classes,):
            raise ValueError(f"class_weight: expected a dict or {classes} weights, got shape {listed.shape}")
        class_weight = dict(enumerate(listed))
    table, known = np.ones(classes, np.float32), set(range(classes))
    for label, weight in class_weight.items():
        # Keys often come from `np.unique` of the labels, which may be floats or booleans.
        if label not in known:
            raise ValueError(f"class_weight: expected classes from 0 to {classes - 1}, got {label!r}")
        table[int(label)] = checks.number(f"class_weight[{label}]", weight, minimum=0)
    return table


def class_weights(labels: np.ndarray, table: np.ndarray, axis: int) -> np.ndarray:
    """The weight of each label that `class_labels` returned."""
    return np.moveaxis(labels, axis, -1) @ table if labels.dtype.kind == "f" else table[np.maximum(labels, 0)]


def combined(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    """The product of weights for each example and weights for each of their labels."""
    return second if first is None else first.reshape(-1, *(1,) * (second.ndim - 1)) * second
