"""The update rules of optimizers, and the ops that measure or reject a step.

A rule is written here alone: the update kernel computes its traced formula. See `Op.state` and `Op.scalars`.
"""

import jax.numpy as jnp

from mstrain.ops.axes import UPDATE
from mstrain.ops.registry import Array, op


@op("SGD", axes=UPDATE, state=("weight", "velocity", "first"), scalars=("rate", "momentum", "first"))
def sgd(
    weight: Array,
    gradient: Array,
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
    rate = rate.reshape(())
    if weight_decay:
        gradient = gradient + weight_decay * weight
    if velocity is None or momentum is None:
        return (weight - rate * gradient,)
    momentum = momentum.reshape(())
    moved = momentum * velocity + (1 - dampening) * gradient
    if first is None:
        return weight - rate * (gradient + momentum * moved if nesterov else moved), moved
    corner = (0,) * first.ndim
    moved = jnp.where(first[corner] > 0, gradient, jnp.where(momentum > 0, moved, velocity))
    direction = jnp.where(momentum > 0, gradient + momentum * moved if nesterov else moved, gradient)
    cleared = jnp.minimum(first[corner], 0)
    return weight - rate * direction, moved, first.at[corner].set(cleared) if corner else cleared


@op(
    "Adam",
    axes=UPDATE,
    state=("weight", "m", "v"),
    scalars=("rate", "beta1", "beta2", "epsilon", "power1", "power2", "weight_decay"),
)
def adam(
    weight: Array,
    gradient: Array,
    rate: Array,
    m: Array,
    v: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    power1: Array | None = None,
    power2: Array | None = None,
    weight_decay: Array | None = None,
    *,
    nesterov: bool = False,
    corrected_epsilon: bool = False,
) -> tuple[Array, Array, Array]:
    """Adam, with bias correction if it has the betas' powers, and decoupled decay if it has a `weight_decay`.

    Lite adds epsilon to the uncorrected root; with `corrected_epsilon` it is added to the corrected one, as in PyTorch.
    """
    rate, beta1, beta2, epsilon = (scalar.reshape(()) for scalar in (rate, beta1, beta2, epsilon))
    m = m + (1 - beta1) * (gradient - m)
    v = v + (1 - beta2) * (gradient * gradient - v)
    step_size = rate
    if power1 is not None and power2 is not None:
        correction = jnp.sqrt(1 - power2.reshape(()))
        step_size = rate * correction / (1 - power1.reshape(()))
        if corrected_epsilon:
            epsilon = epsilon * correction
    if weight_decay is not None:
        weight = weight * (1 - rate * weight_decay.reshape(()))
    direction = (beta1 * m + (1 - beta1) * gradient if nesterov else m) / (jnp.sqrt(v) + epsilon)
    return -step_size * direction + weight, m, v


@op("AllFinite")
def all_finite(*values: Array) -> Array:
    return jnp.stack([jnp.isfinite(value).all() for value in values]).all()


@op("GlobalNorm")
def global_norm(*values: Array) -> Array:
    """The root of the sum of the squares of all elements."""
    return jnp.sqrt(sum(jnp.square(value).sum() for value in values))


@op("Commit", axes=UPDATE, dtypes=(1,))
def commit(accepted: Array, new: Array, old: Array) -> Array:
    """A variable's value after a step: `new` if the step was accepted, else `old`."""
    return jnp.where(accepted, new.reshape(old.shape), old)
