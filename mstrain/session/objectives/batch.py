"""Checking a user's batch, and converting it to the arrays that a step reads."""

from typing import Any, NamedTuple

from mstrain.data.batches import as_tuple
from mstrain.graph import TensorType
from mstrain.passes.branches import Choices
from mstrain.session.network.core import Network
from mstrain.session.objectives.base import Arrays, BaseObjective


class BatchTypes(NamedTuple):
    """The types of a batch's arrays, and the branches that it takes. `weights` is empty, or has a type for each loss."""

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


def check_batch(
    network: Network, objective: BaseObjective, x: Any, y: Any, sample_weight: Any = None, class_weight: Any = None
) -> Batch:
    """A user's batch, converted; or an error that says what is wrong with it."""
    inputs, y = network.inputs.convert(network.inputs.arrange(x)), objective.arrange(y, network.graph.outputs)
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
    if sample_weight is None and class_weight is None:
        return Batch(inputs, labels, (), y, choices)
    return Batch(inputs, labels, objective.weights(labels, outputs, sample_weight, class_weight), y, choices)
