"""FedProx's proximal term, added to the gradients inside the step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from mstrain.session.optimizers.base import OptimizerChain, OptimizerPart, PendingUpdate
from mstrain.session.training.train_session import TrainSession

_MU = "proximal/mu"


def _anchor(weight: str) -> str:
    return f"proximal/anchor/{weight}"


@dataclass(frozen=True)
class ProximalTerm(OptimizerPart):
    """Adds `mu * (weight - anchor)` to each gradient. Its variables are not state that a checkpoint stores."""

    def apply(self, update: PendingUpdate) -> None:
        builder, mu = update.builder, update.variable(_MU)
        for weight, gradient in update.gradients.items():
            distance = builder.add("Sub", weight, update.variable_like(weight, _anchor(weight)))
            update.gradients[weight] = builder.add("Add", gradient, builder.add("Mul", distance, mu))


@contextmanager
def proximal_term(session: TrainSession, mu: float) -> Iterator[None]:
    """Within `with`, the session's updates are pulled towards the trainable weights as they are now."""
    store, weights, optimizer = session.network.store, session.setup.trainable, session.setup.optimizer
    if session.fitting or _MU in store.values:
        raise ValueError("proximal: the model is in the middle of a fit, or has a proximal term already")
    store.write({_MU: np.array(mu, np.float32)})
    for name in weights:
        store.add_slot(_anchor(name), store.read(name), name)
    session.specs.optimizer = OptimizerChain(optimizer.label, (ProximalTerm(), optimizer))
    session.steps.forget()
    try:
        yield
    finally:
        session.specs.optimizer = optimizer
        session.steps.forget()
        store.remove([_MU, *map(_anchor, weights)])
