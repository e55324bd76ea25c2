"""Optimizers as chains of parts, each of which adds nodes to a step and keeps named state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mstrain.graph import TensorType
from mstrain.graph.windows import Ints
from mstrain.session.step_builder import StepBuilder
from mstrain.session.store import Store

PREFIX = "optimizer/"


class Slot(NamedTuple):
    """A variable of an optimizer: its initial value, and the weight that it matches element by element, if any."""

    name: str
    value: np.ndarray
    owner: str = ""


def slot_name(role: str, weight: str) -> str:
    return f"{PREFIX}{role}/{weight}"


@dataclass
class PendingUpdate:
    """One step of an optimizer, as its parts hand it on. Weights and gradients are in the store's layouts.

    Attributes:
        gradients: By weight. A part may replace them for the parts after it.
        perms: See `Store.perms`.
        scalars: What parts have computed for the update rule, such as "rate", by the name of the rule's input.
        next_values: By variable, for the weights and the state that the parts have updated so far.
    """

    builder: StepBuilder
    gradients: dict[str, str]
    perms: Mapping[str, Ints]
    scalars: dict[str, str] = field(default_factory=dict)
    next_values: dict[str, str] = field(default_factory=dict)

    def variable(self, name: str, shape: Ints = (), dtype: DTypeLike = np.float32) -> str:
        """Declare a variable, given its shape in the source's layout."""
        kept = tuple(shape[axis] for axis in self.perms.get(name, range(len(shape))))
        return self.builder.declare(name, TensorType(kept, np.dtype(dtype)))

    def variable_like(self, weight: str, name: str) -> str:
        """Declare a variable of a weight's type."""
        return self.builder.declare(name, self.builder.types[weight])


class OptimizerPart(ABC):
    """A stage of an optimizer. Its elementwise nodes are fused with those of the other parts into one update kernel.

    Make it a frozen dataclass: its fields are part of the key of a compiled step.
    """

    def slots(self, store: Store, weights: Sequence[str]) -> Iterable[Slot]:
        """The state before the first step. Checkpoints store it under these names."""
        return ()

    def rate_variables(self) -> list[str]:
        """Those of its variables that hold the learning rate."""
        return []

    def stored_as(self) -> dict[str, str]:
        """The variables of a training step that have another name in the store."""
        return {}

    @abstractmethod
    def apply(self, update: PendingUpdate) -> None:
        """Add this part's nodes to `update`."""


class BaseOptimizer(OptimizerPart):
    """A part that makes a whole update."""

    @property
    @abstractmethod
    def label(self) -> str:
        """Its name in messages and checkpoints."""

    def update(self, builder: StepBuilder, gradients: Mapping[str, str], perms: Mapping[str, Ints]) -> dict[str, str]:
        """Add the nodes of one step, and return each variable's next value."""
        update = PendingUpdate(builder, dict(gradients), perms)
        self.apply(update)
        return update.next_values


@dataclass(frozen=True)
class OptimizerChain(BaseOptimizer):
    """Parts that apply in order, as in `optax.chain`."""

    name: str
    parts: tuple[OptimizerPart, ...]

    @property
    def label(self) -> str:
        return self.name

    def slots(self, store: Store, weights: Sequence[str]) -> Iterable[Slot]:
        return (slot for part in self.parts for slot in part.slots(store, weights))

    def stored_as(self) -> dict[str, str]:
        return {name: stored for part in self.parts for name, stored in part.stored_as().items()}

    def rate_variables(self) -> list[str]:
        return [name for part in self.parts for name in part.rate_variables()]

    def apply(self, update: PendingUpdate) -> None:
        for part in self.parts:
            part.apply(update)
