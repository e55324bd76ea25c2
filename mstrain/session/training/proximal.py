"""FedProx's proximal term, added to the gradients inside the step."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from mstrain.graph import TensorType
from mstrain.graph.windows import Ints
from mstrain.session.optimizers.base import Optimizer, Slot
from mstrain.session.step_builder import StepBuilder
from mstrain.session.store import Store
from mstrain.session.training.train_session import TrainSession

_MU = "proximal/mu"


def _anchor(weight: str) -> str:
    return f"proximal/anchor/{weight}"


@dataclass(frozen=True)
class ProximalOptimizer(Optimizer):
    """Gives another optimizer `gradient + mu * (weight - anchor)`."""

    inner: Optimizer

    @property
    def label(self) -> str:
        return self.inner.label

    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        return self.inner.slots(store, weights)

    def rate_variables(self) -> list[str]:
        return self.inner.rate_variables()

    def update(self, step: StepBuilder, gradients: Mapping[str, str], perms: Mapping[str, Ints]) -> dict[str, str]:
        mu, pulled = step.variable(_MU, TensorType((), np.dtype(np.float32))), {}
        for name, gradient in gradients.items():
            distance = step.add("Sub", name, step.variable(_anchor(name), step.types[name]))
            pulled[name] = step.add("Add", gradient, step.add("Mul", distance, mu))
        return self.inner.update(step, pulled, perms)


@contextmanager
def proximal_term(session: TrainSession, mu: float) -> Iterator[None]:
    """Within `with`, the session's updates are pulled towards the trainable weights as they are now."""
    store, weights, optimizer = session.network.store, session.setup.trainable, session.setup.optimizer
    if session.fitting or _MU in store.values:
        raise ValueError("proximal: the model is in the middle of a fit, or has a proximal term already")
    store.write({_MU: np.array(mu, np.float32)})
    for name in weights:
        store.add_slot(_anchor(name), store.read(name), name)
    session.specs.optimizer = ProximalOptimizer(optimizer)
    session.steps.forget()
    try:
        yield
    finally:
        session.specs.optimizer = optimizer
        session.steps.forget()
        store.remove([_MU, *map(_anchor, weights)])
