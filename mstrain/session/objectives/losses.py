"""Losses: what labels each takes, and the nodes that it adds to a graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.formats.model_file import StoredTraining
from mstrain.graph import Builder, Graph, TensorSpec, TensorType, narrow, narrow_dtype
from mstrain.graph.tensors import convert
from mstrain.ops.training.losses import IGNORED_LABEL
from mstrain.passes.analysis.outputs import OutputMeaning
from mstrain.session.meters import OutputForm
from mstrain.session.network.inputs import one_or_tuple
from mstrain.session.objectives import label_forms

Arrays = tuple[np.ndarray, ...]
Types = Sequence[TensorType]

_UNUSUAL_COUNT = 7919  # a batch size that no other axis is likely to have
_CATEGORICAL_OPS = ("SoftmaxCrossEntropy", "SparseCrossEntropy", "NegativeLogLikelihood", "LogSoftmax", "OneHot")


class LossOperands(NamedTuple):
    """The names of a step's labels and of its weights, if it has any, and the types that its loss will read.

    Attributes:
        exported: The step is to be stored in a file, whose predictions must be what its loss reads.
    """

    labels: Sequence[str]
    weights: str
    output_types: Types
    label_types: Types
    exported: bool = False


@dataclass(frozen=True)
class Objective(ABC):
    """A loss on a model.

    Attributes:
        meaning: What the output that the labels describe holds, such as logits.
        position: That output's place among the model's, or None if there are several that labels may describe.
    """

    meaning: OutputMeaning
    position: int | None

    @property
    def form(self) -> OutputForm:
        """How metrics are to read the output and the labels."""
        return OutputForm(self.meaning, self.position)

    @property
    def class_axis(self) -> int:
        """The likeliest axis of classes, before any labels are seen."""
        return (self.meaning.class_axes or (-1,))[-1]

    @property
    @abstractmethod
    def label(self) -> str:
        """The loss's name in messages."""

    @abstractmethod
    def labels(self, y: Arrays, outputs: Types) -> Arrays:
        """`y` in the form that the loss's nodes read."""

    @abstractmethod
    def attach(self, builder: Builder, graph: Graph, operands: LossOperands) -> tuple[str, ...]:
        """Add the loss of the outputs of `graph`, and return it with the batch's weight."""

    def class_weights(self, labels: Arrays, outputs: Types, class_weight: Any) -> np.ndarray:
        """The weight that each example gets from its class."""
        if len(labels) != 1 or len(outputs) != 1 or outputs[0].ndim > 2:
            raise ValueError(f"class_weight: {self.label} needs one class for each example here. Use sample_weight.")
        shape = (outputs[0].shape[0], max(2, outputs[0].size // outputs[0].shape[0]))
        return label_forms.class_weights(
            label_forms.class_labels(labels[0], shape, -1), label_forms.class_weight_table(class_weight, shape[1]), -1
        )


@dataclass(frozen=True)
class CustomLoss(Objective):
    function: Callable[[Any, Any], Any]

    @property
    def label(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def labels(self, y: Arrays, outputs: Types) -> Arrays:
        return tuple([narrow(part, "y") for part in y])

    def _call(self, outputs: Sequence[Any], labels: Sequence[Any]) -> Any:
        return jnp.asarray(self.function(one_or_tuple(outputs), one_or_tuple(labels)))

    def check(self, outputs: Types, labels: Types) -> None:
        """Refuse a function that does not give one loss for each example, or that pairs examples with others' labels."""
        count = labels[0].shape[0]

        def trace(count: int) -> Any:
            def resized(kinds: Types) -> list[jax.ShapeDtypeStruct]:
                return [jax.ShapeDtypeStruct((count, *kind.shape[1:]), kind.dtype) for kind in kinds]

            try:
                return jax.make_jaxpr(self._call)(resized(outputs), resized(labels))
            except TypeError as error:
                shapes = [", ".join(str(kind.shape) for kind in side) for side in (outputs, labels)]
                raise TypeError(
                    f"loss: expected a function (y_pred, y) written with jax.numpy, but {self.label} "
                    f"failed on predictions {shapes[0]} and labels {shapes[1]}: {error}"
                ) from error

        if (shape := trace(count).out_avals[0].shape)[:1] != (count,):
            raise ValueError(
                f"loss: expected {self.label} to give one loss for each example, shape ({count},), got {shape}"
            )
        column_meets_row = any(
            output.shape[1:] == (1,) * (output.ndim - 1) and label.ndim != output.ndim and label.size == count
            for output, label in zip(outputs, labels)
        )
        if not column_meets_row:
            return
        values = (value for equation in trace(_UNUSUAL_COUNT).eqns for value in equation.outvars)
        if any(getattr(value.aval, "shape", ()).count(_UNUSUAL_COUNT) > 1 for value in values):
            raise ValueError(
                f"loss: {self.label} broadcasts predictions of shape {outputs[0].shape} against labels of shape "
                f"{labels[0].shape}, pairing every example with every label. Give both one shape."
            )

    def attach(self, builder: Builder, graph: Graph, operands: LossOperands) -> tuple[str, ...]:
        count, labels, weights = len(graph.outputs), operands.labels, operands.weights

        def losses(*values: Any) -> Any:
            return self._call(values[:count], values[count:]).astype(jnp.float32)

        each = builder.add("Apply", *graph.outputs, *labels, name="loss", function=losses)
        return builder.add_many("MeanLoss", 2, each, weights, name="loss")


@dataclass(frozen=True)
class FileLoss(Objective):
    """The loss of a stored training graph."""

    training: StoredTraining

    @property
    def label(self) -> str:
        return "the file's loss"

    @cached_property
    def _specs(self) -> tuple[TensorSpec, ...]:
        return self.training.loss.inputs[len(self.training.loss.inputs) - len(self.training.labels) :]

    @cached_property
    def _categorical(self) -> bool:
        return any(node.op.removesuffix("Grad") in _CATEGORICAL_OPS for node in self.training.loss.nodes)

    @cached_property
    def _ignored(self) -> int | None:
        """The label that the loss masks itself, as our own training exports do."""
        loss = self.training.loss
        labels = loss.descendants(spec.name for spec in self._specs if spec.dtype.kind != "f")
        tests = (node for node in loss.nodes if node.op == "NotEqual" and node.inputs[0] in labels)
        compared = (loss.constant(node.inputs[1]) for node in tests)
        return next((int(value.item()) for value in compared if value is not None and value.size == 1), None)

    @property
    def form(self) -> OutputForm:
        ignored = IGNORED_LABEL if self._ignored is None else self._ignored
        return OutputForm(self.meaning, self.position, self._categorical, ignored)

    def labels(self, y: Arrays, outputs: Types) -> Arrays:
        if len(y) != len(self._specs):
            raise ValueError(
                f"y: expected an array for each of the label inputs {list(self.training.labels)}, got {len(y)}"
            )
        return tuple([self._label(part, spec, outputs[0]) for part, spec in zip(y, self._specs)])

    def _label(self, y: np.ndarray, spec: TensorSpec, output: TensorType) -> np.ndarray:
        shape: Any = (len(y), *spec.shape[1:])
        dtype, dense = narrow_dtype(spec.dtype), shape == output.shape
        axis = None
        # A stored loss may have been written for rows that are no distribution.
        if self._categorical and not (dense and y.shape == shape):
            axis = self.meaning.class_axis(output.shape, y.shape if dense else shape)
        if axis is not None and (dense or np.prod(shape) * output.shape[axis] == output.size):
            y = label_forms.class_labels(y, output.shape, axis, self.form.ignored)
            if y.shape != output.shape and y.min() == IGNORED_LABEL and self._ignored is None:
                raise ValueError(
                    f"y: the file's loss cannot ignore the label {IGNORED_LABEL}. Compile with loss='cross_entropy'."
                )
            if dense and y.shape != shape:
                y = label_forms.one_hot(y, output.shape[axis], axis)
            elif not dense and y.shape == output.shape:
                if y.max(axis).min() < 1:
                    raise ValueError(
                        "y: the file's loss takes classes, not probabilities. Compile with loss='cross_entropy'."
                    )
                y = y.argmax(axis)
        elif dtype.kind != "f" and y.dtype.kind == "f":
            raise ValueError(f"y: expected {dtype} labels for the input {spec.name!r}, got {y.dtype}")
        return convert(y if y.shape == shape else label_forms.targets(y, shape), dtype, "y")

    def attach(self, builder: Builder, graph: Graph, operands: LossOperands) -> tuple[str, ...]:
        loss, labels, weights = self.training.loss, operands.labels, operands.weights
        penalised = sorted(loss.variables)
        builder.tensors.update((name, loss.tensors[name]) for name in penalised)
        closed = loss.replace(
            inputs=(*loss.inputs, *(TensorSpec(name, *TensorType.of(loss.tensors[name])) for name in penalised)),
            tensors={name: tensor for name, tensor in loss.tensors.items() if name not in penalised},
            variables=frozenset(),
        )
        batched = (*graph.outputs, *labels)
        each = builder.add("ExampleLosses", *batched, *penalised, name="loss", loss=closed, batched=len(batched))
        if counts := self.label_counts(builder, labels):
            weights = builder.add("Mul", counts, weights, name="loss") if weights else counts
        return builder.add_many("MeanLoss", 2, each, weights, name="loss")

    def label_counts(self, builder: Builder, labels: Sequence[str]) -> str | None:
        """If the loss ignores labels, add nodes that give each example's weight: the number of labels that count."""
        if self._ignored is None:
            return None
        counted = builder.add("NotEqual", builder.add("Flatten", labels[0]), builder.constant(np.int32(self._ignored)))
        return builder.add("Reduce", builder.add("Cast", counted, dtype=np.dtype(np.float32)), kind="sum", axes=(1,))
