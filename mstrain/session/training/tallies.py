"""A metric's tally in the form that costs a small step least."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_MOST_EXAMPLES, _MOST_FLOATS = 256, 32  # the latter of one example's predictions, and of the tally


def looped(tally: Callable[..., Any]) -> Callable[..., Any]:
    """`tally`, taken example by example if the batch is small.

    XLA hands a computation to another thread once it counts 1000 operations outside the kernels, which adds a fifth to
    a small model's step. It counts the body of a loop once.
    """

    def total(*arrays: jax.Array) -> Any:
        whole, count = jax.eval_shape(tally, *arrays), len(arrays[0]) if arrays[0].ndim else 0
        is_small = 1 < count <= _MOST_EXAMPLES and max(arrays[0].size // count, whole.size) <= _MOST_FLOATS
        if not is_small or any(array.shape[:1] != (count,) for array in arrays):
            return tally(*arrays)

        def add(sums: jax.Array, example: list[jax.Array]) -> tuple[jax.Array, None]:
            return sums + tally(*example), None

        return jax.lax.scan(add, jnp.zeros(whole.shape, whole.dtype), [array[:, None] for array in arrays])[0]

    return total
