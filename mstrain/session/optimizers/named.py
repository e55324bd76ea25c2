"""The optimizers that `compile` knows by name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mstrain.graph import TensorType
from mstrain.graph.windows import Ints
from mstrain.session.optimizers.base import PREFIX, Optimizer, Slot, slot_name
from mstrain.session.step_builder import StepBuilder
from mstrain.session.store import Store, blank

NAMES = ("sgd", "momentum", "adam", "adamw")
DEFAULT_RATE = 0.001

_RATE = f"{PREFIX}learning_rate"
_SCALAR = TensorType((), np.dtype(np.float32))
# PyTorch's defaults.
_MOMENTUM, _BETAS, _EPSILON, _DECAY = 0.9, (0.9, 0.999), 1e-8, 0.01


@dataclass(frozen=True)
class NamedOptimizer(Optimizer):
    """One of `NAMES`, with PyTorch's rules."""

    name: str

    @property
    def label(self) -> str:
        return self.name

    @property
    def _roles(self) -> tuple[str, ...]:
        return {"sgd": (), "momentum": ("velocity",)}.get(self.name, ("m", "v"))

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        yield Slot(_RATE, np.array(DEFAULT_RATE, np.float32))
        if self.name.startswith("adam"):
            yield from (Slot(f"{PREFIX}beta{index}_power", np.ones((), np.float32)) for index in (1, 2))
        yield from (
            Slot(slot_name(role, name), blank(store.shape(name)), name) for name in weights for role in self._roles
        )

    def rate_variables(self) -> list[str]:
        return [_RATE]

    def update(self, step: StepBuilder, gradients: Mapping[str, str], perms: Mapping[str, Ints]) -> dict[str, str]:
        rate, updates = step.variable(_RATE, _SCALAR), {}
        op, attrs, scalars = "SGD", {}, [step.constant(_MOMENTUM, "momentum")] * (self.name == "momentum")
        if self.name.startswith("adam"):
            op, attrs = "Adam", {"corrected_epsilon": True}
            betas = [step.constant(beta, f"beta{index}") for index, beta in enumerate(_BETAS, 1)]
            for index, beta in enumerate(betas, 1):
                power = step.variable(f"{PREFIX}beta{index}_power", _SCALAR)
                updates[power] = step.add("Mul", power, beta, name=power)
            scalars = [*betas, step.constant(_EPSILON, "epsilon"), *updates.values()]
            scalars += [step.constant(_DECAY, "weight_decay")] * (self.name == "adamw")
        for name, gradient in gradients.items():
            slots = [step.variable(slot_name(role, name), step.types[name]) for role in self._roles]
            inputs = (name, gradient, rate, *slots, *scalars)
            updates.update(zip((name, *slots), step.add_many(op, 1 + len(slots), *inputs, name=PREFIX + name, **attrs)))
        return updates
