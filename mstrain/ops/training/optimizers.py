"""Optimizer updates. Each takes a weight, its gradient and the learning rate first, and gives the next weight first."""

import jax.numpy as jnp

from mstrain.ops.axes import UPDATE
from mstrain.ops.registry import Array, op

SLOTS = {"SGD": (3, 5), "Adam": (3, 4)}
"""For each optimizer op, the inputs that hold a weight's own state. Their next values follow the weight's."""


@op("SGD", axes=UPDATE)
def sgd(
    w: Array,
    g: Array,
    rate: Array,
    velocity: Array | None = None,
    momentum: Array | None = None,
    first: Array | None = None,
    *,
    nesterov: bool = False,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
) -> tuple[Array, ...]:
    """Gradient descent, with momentum if it has a `velocity`.

    While element 0 of `first` is positive, the velocity becomes the gradient; the step clears that element.
    """
    g = g + weight_decay * w if weight_decay else g
    if velocity is None or momentum is None:
        return (w - rate.reshape(()) * g,)
    rate, momentum = rate.reshape(()), momentum.reshape(())
    moved = momentum * velocity + (1 - dampening) * g
    if first is None:
        return w - rate * (g + momentum * moved if nesterov else moved), moved
    moved = jnp.where(first.reshape(-1)[0] > 0, g, jnp.where(momentum > 0, moved, velocity))
    direction = jnp.where(momentum > 0, g + momentum * moved if nesterov else moved, g)
    return w - rate * direction, moved, first.at[(0,) * first.ndim].min(0)


@op("Adam", axes=UPDATE)
def adam(
    w: Array,
    g: Array,
    rate: Array,
    m: Array,
    v: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    power1: Array | None = None,
    power2: Array | None = None,
    decay: Array | None = None,
    *,
    nesterov: bool = False,
    corrected_epsilon: bool = False,
) -> tuple[Array, Array, Array]:
    """Adam, with bias correction if it has the betas' powers, and decoupled weight decay if it has a `decay`.

    Lite adds epsilon to the uncorrected root; with `corrected_epsilon` it is added to the corrected one, as in PyTorch.
    """
    rate, beta1, beta2, epsilon = (scalar.reshape(()) for scalar in (rate, beta1, beta2, epsilon))
    m, v = m + (1 - beta1) * (g - m), v + (1 - beta2) * (g * g - v)
    step_size = rate
    if power1 is not None and power2 is not None:
        correction = jnp.sqrt(1 - power2.reshape(()))
        step_size = rate * correction / (1 - power1.reshape(()))
        epsilon = epsilon * correction if corrected_epsilon else epsilon
    w = w if decay is None else w * (1 - rate * decay.reshape(()))
    return w - step_size * (beta1 * m + (1 - beta1) * g if nesterov else m) / (jnp.sqrt(v) + epsilon), m, v


@op("AllFinite")
def all_finite(*values: Array) -> Array:
    return jnp.stack([jnp.isfinite(value).all() for value in values]).all()


@op("Commit", axes=UPDATE)
def commit(accepted: Array, new: Array, old: Array) -> Array:
    """A variable's value after a step: `new` if the step was accepted, else `old`."""
    return jnp.where(accepted, new.reshape(old.shape), old)
