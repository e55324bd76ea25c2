"""What readers give and writers take."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mstrain.graph import Graph, TensorSpec


@dataclass(frozen=True)
class StoredTraining:
    """A whole training step, as a `.ms` training graph holds it.

    Attributes:
        step: Its inputs are data and labels in the file's order, then `RANDOM_KEY` if it has dropout. Its outputs are
            the loss, then the predictions. Every optimizer is an SGD or Adam node whose slots have its weight's shape.
            Its variables are the weights, statistics, optimizer state and the optimizers' stored scalars.
        labels: The inputs that only the loss reads.
        loss: The loss alone, at the step's batch size, from the predictions and then the labels.
    """

    step: Graph
    labels: tuple[str, ...]
    loss: Graph


@dataclass(frozen=True)
class ModelFile:
    """A model, apart from how a format spells it.

    Attributes:
        graph: The inference graph, with the source's names, layouts and dynamic dimensions. BatchNorm and Dropout
            stand in their inference forms. Readers leave `variables` empty; writers get the weights and statistics there.
        outputs: The outputs as the source declares them, with its own dtypes.
        aliases: A layer's name for each weight whose own name does not tell it.
        parameters: Stored tensors that the source marks as weights, whatever their place in the graph.
        literals: Stored tensors that the source marks as never trained.
    """

    graph: Graph
    outputs: tuple[TensorSpec, ...]
    training: StoredTraining | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    parameters: frozenset[str] = frozenset()
    literals: frozenset[str] = frozenset()
