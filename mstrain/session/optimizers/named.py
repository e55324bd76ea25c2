"""The optimizers that `compile` knows by name, and their parts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mstrain.ops import OPS
from mstrain.session.optimizers.base import PREFIX, OptimizerChain, OptimizerPart, PendingUpdate, Slot, slot_name
from mstrain.session.store import Store, blank

_RATE = f"{PREFIX}learning_rate"


@dataclass(frozen=True)
class LearningRate(OptimizerPart):
    """Gives the rule its `rate`, from a variable that the user or a schedule may set."""

    initial: float = 0.001

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        yield Slot(_RATE, np.array(self.initial, np.float32))

    def rate_variables(self) -> list[str]:
        return [_RATE]

    def apply(self, update: PendingUpdate) -> None:
        update.scalars["rate"] = update.scalar_variable(_RATE)


@dataclass(frozen=True)
class BiasCorrection(OptimizerPart):
    """Gives the rule `beta1`, `beta2`, and as `power1` and `power2` their powers for this step."""

    betas: tuple[float, ...]

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        for number, _ in enumerate(self.betas, 1):
            yield Slot(f"{PREFIX}beta{number}_power", np.ones((), np.float32))

    def apply(self, update: PendingUpdate) -> None:
        for number, value in enumerate(self.betas, 1):
            beta = update.builder.constant(value, f"beta{number}")
            power = update.scalar_variable(f"{PREFIX}beta{number}_power")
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


def _adam(**constants: float) -> tuple[OptimizerPart, ...]:
    rule = ApplyRule("Adam", ("m", "v"), {"epsilon": 1e-8, **constants}, {"corrected_epsilon": True})
    return LearningRate(), BiasCorrection((0.9, 0.999)), rule


# The rules and the defaults are PyTorch's.
_PARTS: dict[str, tuple[OptimizerPart, ...]] = {
    "sgd": (LearningRate(), ApplyRule("SGD")),
    "momentum": (LearningRate(), ApplyRule("SGD", ("velocity",), {"momentum": 0.9})),
    "adam": _adam(),
    "adamw": _adam(weight_decay=0.01),
}
NAMED_OPTIMIZERS = {name: OptimizerChain(name, parts) for name, parts in _PARTS.items()}
