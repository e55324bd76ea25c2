"""The parts of the named optimizers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mstrain.graph.windows import Ints
from mstrain.ops import OPS
from mstrain.session.optimizers.base import PREFIX, OptimizerPart, PendingUpdate, Slot, slot_name
from mstrain.session.store import Store, blank

_RATE = f"{PREFIX}learning_rate"
_SHARE = f"{PREFIX}average_share"
NORM_EPSILON = 1e-6  # as in `clip_grad_norm_`


@dataclass(frozen=True)
class LearningRate(OptimizerPart):
    """Gives the rule its `rate`, from a variable that the user or a schedule may set."""

    initial: float = 0.001

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        yield Slot(_RATE, np.array(self.initial, np.float32))

    def rate_variables(self) -> list[str]:
        return [_RATE]

    def apply(self, update: PendingUpdate) -> None:
        update.scalars["rate"] = update.variable(_RATE)


@dataclass(frozen=True)
class ScaleRate(OptimizerPart):
    """Multiplies the rule's `rate`."""

    factor: float

    def apply(self, update: PendingUpdate) -> None:
        factor = update.builder.constant(self.factor, "rate_scale")
        update.scalars["rate"] = update.builder.add("Mul", update.scalars["rate"], factor, name=_RATE)


@dataclass(frozen=True)
class ClipByNorm(OptimizerPart):
    """Scales the gradients so that their norm, taken over all of them, is at most `limit`."""

    limit: float

    def apply(self, update: PendingUpdate) -> None:
        if not update.gradients:
            return
        add, constant = update.builder.add, update.builder.constant
        norm = add("Add", add("GlobalNorm", *update.gradients.values()), constant(NORM_EPSILON))
        scale = add("Minimum", add("Div", constant(self.limit), norm), constant(1.0))
        update.gradients = {weight: add("Mul", gradient, scale) for weight, gradient in update.gradients.items()}


@dataclass(frozen=True)
class AddDecay(OptimizerPart):
    """Adds `decay * weight` to each gradient."""

    decay: float

    def apply(self, update: PendingUpdate) -> None:
        builder, decay = update.builder, update.builder.constant(self.decay, "weight_decay")
        for weight, gradient in update.gradients.items():
            update.gradients[weight] = builder.add("Add", gradient, builder.add("Mul", weight, decay))


@dataclass(frozen=True)
class BiasCorrection(OptimizerPart):
    """Gives the rule `beta1`, `beta2`, and as `power1` and `power2` their powers for this step.

    Attributes:
        is_shared: Whether the betas are the optimizer's, rather than a group's own.
    """

    betas: tuple[float, ...]
    is_shared: bool = True

    def _powers(self) -> list[str]:
        names = [f"{PREFIX}beta{number}_power" for number, _ in enumerate(self.betas, 1)]
        return names if self.is_shared else [f"{name}/{beta}" for name, beta in zip(names, self.betas)]

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        return (Slot(name, np.ones((), np.float32)) for name in self._powers())

    def apply(self, update: PendingUpdate) -> None:
        for number, (value, name) in enumerate(zip(self.betas, self._powers()), 1):
            beta, power = update.builder.constant(value, f"beta{number}"), update.variable(name)
            if power not in update.next_values:
                update.next_values[power] = update.builder.add("Mul", power, beta, name=power)
            update.scalars |= {f"beta{number}": beta, f"power{number}": update.next_values[power]}


@dataclass(frozen=True)
class ApplyRule(OptimizerPart):
    """Moves each weight by a node of an optimizer op.

    Attributes:
        state: The op's inputs that get a variable for each weight. They start at zero.
        constants: The op's scalar inputs that no earlier part gives.
    """

    op: str
    state: tuple[str, ...] = ()
    constants: Mapping[str, float] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        for weight in weights:
            for role in self.state:
                yield Slot(slot_name(role, weight), blank(store.shape(weight)), weight)

    def apply(self, update: PendingUpdate) -> None:
        builder, definition = update.builder, OPS[self.op]
        scalars = update.scalars | {name: builder.constant(value, name) for name, value in self.constants.items()}
        for weight, gradient in update.gradients.items():
            state = {role: update.variable_like(weight, slot_name(role, weight)) for role in self.state}
            state["weight"] = weight
            inputs = definition.arrange(gradient=gradient, **state, **scalars)
            results = builder.add_many(self.op, len(state), *inputs, name=PREFIX + weight, **self.attrs)
            update.next_values.update(zip((state[role] for role in definition.state if role in state), results))


@dataclass(frozen=True)
class WeightGroup(OptimizerPart):
    """Applies parts to some of the weights. The scalars that they give reach no other group."""

    weights: tuple[str, ...]
    parts: tuple[OptimizerPart, ...]

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        for part in self.parts:
            yield from part.slots(store, self.weights)

    def apply(self, update: PendingUpdate) -> None:
        gradients = {weight: update.gradients[weight] for weight in self.weights if weight in update.gradients}
        own = replace(update, gradients=gradients, scalars=dict(update.scalars))
        for part in self.parts:
            part.apply(own)


@dataclass(frozen=True)
class AverageWeights(OptimizerPart):
    """A moving average of the weights, which starts at their first update, as in PyTorch's `AveragedModel`.

    The store holds each average under its weight's name, so all that reads the model gets it. The weights that the rule
    moves are state of the optimizer.
    """

    decay: float
    shapes: tuple[tuple[str, Ints], ...]

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        yield Slot(_SHARE, np.ones((), np.float32))
        for weight in weights:
            yield Slot(slot_name("unaveraged", weight), store.read(weight), weight)

    def stored_as(self) -> dict[str, str]:
        averages = {slot_name("average", weight): weight for weight, _ in self.shapes}
        return averages | {weight: slot_name("unaveraged", weight) for weight, _ in self.shapes}

    def apply(self, update: PendingUpdate) -> None:
        builder, share = update.builder, update.variable(_SHARE)
        update.next_values[share] = builder.constant(1 - self.decay, "share")
        for weight, shape in self.shapes:
            latest = update.next_values.get(weight) or update.variable(weight, shape)
            average = update.variable_like(weight, slot_name("average", weight))
            change = builder.add("Mul", builder.add("Sub", latest, average), share)
            update.next_values[average] = builder.add("Add", average, change)
