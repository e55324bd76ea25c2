"""Checking a user's batch, and converting it to the arrays that a step reads."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain import checks
from mstrain.data.batches import as_tuple
from mstrain.graph import TensorType
from mstrain.passes.branches import Choices
from mstrain.session.network.core import Network
from mstrain.session.objectives import label_forms
from mstrain.session.objectives.losses import Arrays, Objective


class BatchTypes(NamedTuple):
    """The types of a batch's arrays, and the branches that it takes. `weights` is empty or holds one type."""

    inputs: tuple[TensorType, ...]
    labels: tuple[TensorType, ...]
    weights: tuple[TensorType, ...] = ()
    choices: Choices = ()

    @property
    def size(self) -> int:
        return self.labels[0].shape[0]

    @property
    def flat(self) -> tuple[TensorType, ...]:
        return (*self.inputs, *self.labels, *self.weights)

    def resized(self, size: int) -> "BatchTypes":
        inputs, labels, weights = (
            tuple(kind._replace(shape=(size, *kind.shape[1:])) for kind in side) for side in self[:3]
        )
        return BatchTypes(inputs, labels, weights, self.choices)


class Batch(NamedTuple):
    """Arrays in the forms that steps read.

    Attributes:
        y: The labels as the user gave them, for metrics on the host.
    """

    inputs: Arrays
    labels: Arrays
    weights: Arrays
    y: Any
    choices: Choices = ()

    @property
    def arrays(self) -> Arrays:
        return (*self.inputs, *self.labels, *self.weights)

    @property
    def types(self) -> BatchTypes:
        inputs, labels, weights = (tuple(map(TensorType.of, side)) for side in self[:3])
        return BatchTypes(inputs, labels, weights, self.choices)


def label_arrays(y: Any, outputs: Sequence[str]) -> np.ndarray | Arrays:
    """Labels as an array, or as a tuple of them if they came as a tuple, a dict by output name or a list by output."""
    if y is None:
        raise ValueError("y: expected labels, got None")
    if isinstance(y, Mapping):
        if set(y) != set(outputs):
            raise ValueError(f"y: expected labels for each of the outputs {list(outputs)}, got {list(y)}")
        y = tuple(y[name] for name in outputs) if len(outputs) > 1 else y[outputs[0]]
    # PyTorch's DataLoader turns tuples into lists.
    elif isinstance(y, list) and 1 < len(outputs) == len(y) and all(getattr(part, "ndim", 0) for part in y):
        y = tuple(y)
    arrays = tuple([checks.numeric("y", part) for part in as_tuple(y)])
    if not arrays or not all(array.ndim for array in arrays):
        raise ValueError("y: expected an array with one row for each example, got a scalar")
    return arrays if isinstance(y, tuple) else arrays[0]


def check_batch(
    network: Network, objective: Objective, x: Any, y: Any, sample_weight: Any = None, class_weight: Any = None
) -> Batch:
    """A user's batch, converted; or an error that says what is wrong with it."""
    inputs, y = network.inputs.convert(network.inputs.arrange(x)), label_arrays(y, network.graph.outputs)
    given = as_tuple(y)
    count = len(given[0])
    # A recurrent state may come first, with its examples on axis 1.
    is_state = inputs[0].shape[1:2] == (count,) and any(array.shape[:1] == (count,) for array in inputs[1:])
    for array in given if is_state else (inputs[0], *given):
        if not count or array.shape[:1] != (count,):
            shapes = ", ".join(str(part.shape) for part in given)
            raise ValueError(
                f"y: expected labels for each of one or more examples, got {shapes} for x of shape {inputs[0].shape}"
            )
    choices = network.choices(inputs)
    outputs = network.at(tuple([array.shape for array in inputs]), choices)[1]
    labels = objective.labels(given, outputs)
    weights = None if sample_weight is None else label_forms.sample_weights(sample_weight, count)
    if class_weight is not None:
        weights = label_forms.combined(weights, objective.class_weights(labels, outputs, class_weight))
    return Batch(inputs, labels, () if weights is None else (weights,), y, choices)
