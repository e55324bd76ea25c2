"""Converting users' labels and weights to the shape that a model's output needs. Nothing is ever broadcast."""

import math
from collections.abc import Collection, Mapping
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


def probabilities(y: np.ndarray, shape: Ints, ignored: int | None = None) -> np.ndarray:
    """Labels from 0 to 1, or `ignored`, for each element of an output of `shape`."""
    y = targets(y, shape)
    if y.min() < 0 or y.max() > 1:
        wrong = y[((y < 0) | (y > 1)) & (y != ignored)]
        if wrong.size:
            raise ValueError(f"y: expected labels from 0 to 1, got {wrong[0]}")
    return y


def _classes(y: np.ndarray, count: int, ignored: int) -> np.ndarray:
    # On a small batch, `min` and `max` take several times as long.
    if y.dtype.kind == "f" or y.item(y.argmin()) < 0 or y.item(y.argmax()) >= count:
        wrong = y[((y < 0) | (y >= count) | (y != np.floor(y))) & (y != ignored)]
        if wrong.size:
            message = f"y: expected classes from 0 to {count - 1}, got {wrong[0]}"
            if wrong[0] in (-1, 255):
                message += ". To leave a label out, compile with mstrain.Loss(name, ignore_label=...)."
            raise ValueError(message)
    return y.astype(np.int32, copy=False)


def class_labels(y: np.ndarray, shape: Ints, axis: int, ignored: int = IGNORED_LABEL) -> np.ndarray:
    """Int32 classes without the class axis, or float32 rows of probabilities, whichever `y` holds."""
    positions = without_axis(shape, axis)
    if checks.same_but_for_ones(y.shape, positions):
        return _classes(y, shape[axis], ignored).reshape(positions)
    if not checks.same_but_for_ones(y.shape, shape):
        raise ValueError(f"y: expected classes of shape {positions} or one-hot labels of shape {shape}, got {y.shape}")
    if ignored != IGNORED_LABEL:
        raise ValueError(f"y: ignore_label needs classes of shape {positions}, got one-hot labels of shape {y.shape}")
    return distributions(y, shape, axis)


def distributions(y: np.ndarray, shape: Ints, axis: int) -> np.ndarray:
    """Float32 probabilities in the output's shape, which sum to 1 along `axis`."""
    y = probabilities(y, shape)
    sums = y.sum(axis)
    if np.abs(sums - 1).max() > 0.01:
        wrong = sums.flat[np.abs(sums - 1).argmax()]
        raise ValueError(
            f"y: expected one-hot labels that sum to 1, got a sum of {wrong:g}. "
            "Use 'binary_cross_entropy' for several labels at once."
        )
    return y


def transcripts(y: np.ndarray, classes: int, frames: np.ndarray | int | None, ignored: int) -> np.ndarray:
    """A row of int32 labels for each example, which CTC can align with `frames`, padded with the blank."""
    if y.ndim != 2 or not y.size:
        raise ValueError(f"y: expected a row of labels for each example, padded with {ignored}, got shape {y.shape}")
    labels = np.where(y == ignored, 0, _classes(y, classes, ignored))
    if (misplaced := ((labels[:, :-1] == 0) & (labels[:, 1:] != 0)).any(1)).any():
        raise ValueError(
            f"y: expected labels from 1, then padding, as class 0 is CTC's blank; got {y[misplaced][0].tolist()}"
        )
    # Equal neighbours need a blank between them.
    repeats = ((labels[:, 1:] == labels[:, :-1]) & (labels[:, 1:] != 0)).sum(1)
    needed = (labels != 0).sum(1) + repeats
    if frames is not None and (needed > frames).any():
        row = (needed - frames).argmax()
        given = np.broadcast_to(frames, needed.shape)[row]
        raise ValueError(f"y: a row of labels needs {needed[row]} frames, and the model's output has {given}")
    return labels


def one_hot(classes: np.ndarray, count: int, axis: int) -> np.ndarray:
    return np.moveaxis(classes[..., None] == np.arange(count), -1, axis).astype(np.float32)


def is_by_output(values: Any) -> bool:
    """Whether `values` is a dict by output name, rather than one of a number for each class."""
    if not isinstance(values, Mapping) or not values:
        return False
    return all(isinstance(key, str) and not np.isscalar(value) for key, value in values.items())


def require_outputs(argument: str, names: Collection[Any], known: Collection[str], whose: str = "the model's") -> None:
    """Refuse names that are none of the outputs `known`."""
    for name in names:
        if name not in known:
            hint = checks.suggestion(str(name), known)
            raise ValueError(f"{argument}: {name!r} is none of {whose} outputs {list(known)}.{hint}")


def name_output(error: Exception, output: str) -> None:
    """Turn a message that starts with an argument, such as "y: ", into one about its entry for `output`."""
    argument, _, reason = str(error).partition(": ")
    error.args = (f"{argument}[{output!r}]: {reason}" if argument.isidentifier() else f"output {output!r}: {error}",)


def sample_weights(values: Any, count: int, place: str = "sample_weight") -> np.ndarray:
    """Float32 weights for `count` examples: a vector, unless an example has several."""
    weights = checks.numeric(place, values)
    if weights.shape[:1] != (count,) or (count and not weights.size):
        raise ValueError(f"{place}: expected shape ({count},), or that of the labels, got {weights.shape}")
    if count and not 0 <= weights.min() <= weights.max() < math.inf:
        wrong = tuple(np.argwhere(~((weights >= 0) & (weights < math.inf)))[0])
        raise ValueError(f"{place}: expected finite weights of at least 0, got {weights[wrong]} in row {wrong[0]}")
    return (weights.reshape(count) if weights.size == count else weights).astype(np.float32, copy=False)


def label_weights(weights: np.ndarray, shape: Ints) -> np.ndarray:
    """Weights for each of the losses of `shape`. They may lack one axis, such as the channels, if it is clear which."""
    if checks.same_but_for_ones(weights.shape, shape):
        return weights.reshape(shape)
    spread = {(*shape[:axis], 1, *shape[axis + 1 :]) for axis in range(1, len(shape))}
    fitting = {weights.shape} & spread or {each for each in spread if checks.same_but_for_ones(weights.shape, each)}
    if len(fitting) > 1:
        raise ValueError(
            f"sample_weight: the shape {weights.shape} fits labels of shape {shape} in several ways. "
            f"Reshape it to {' or '.join(map(str, sorted(fitting)))}."
        )
    if not fitting:
        raise ValueError(f"sample_weight: expected shape ({shape[0]},), or {shape} for each label, got {weights.shape}")
    return np.broadcast_to(weights.reshape(fitting.pop()), shape).copy()


def position_weights(weights: np.ndarray, shape: Ints, axis: int) -> np.ndarray:
    """Weights for each pixel or token of an output of `shape`, whose classes lie on `axis`."""
    positions = without_axis(shape, axis)
    if not checks.same_but_for_ones(weights.shape, positions):
        each = f", or {positions} for each label" if math.prod(positions[1:]) > 1 else ""
        raise ValueError(f"sample_weight: expected shape ({shape[0]},){each}, got {weights.shape}")
    return weights.reshape(positions)


def total_weight(counted: np.ndarray, weights: tuple[np.ndarray, ...]) -> float:
    """The weight of the labels that are `counted`, under no weights or under one array of them."""
    return float((combined(weights[0], counted) if weights else counted).sum(dtype=np.float64))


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
    return np.moveaxis(labels, axis, -1) @ table if labels.dtype.kind == "f" else table.take(labels, mode="clip")


def combined(weights: np.ndarray | None, by_label: np.ndarray) -> np.ndarray:
    """The product of two arrays of weights, of which one may have only the leading axes of the other, in float32."""
    if weights is not None:
        by_label = (weights.T * by_label.T).T
    return by_label.astype(np.float32, order="C")
