"""Ops that decide how a step uses memory, not what the model computes."""

import jax
import jax.numpy as jnp

from mstrain.ops.registry import Array, op


@op("Halve")
def halve(x: Array, *, dtype: str) -> Array:
    """Round to "bfloat16" or "float16". Cast never leaves 32 bits."""
    return x.astype(dtype)


@op("After")
def after(x: Array, earlier: Array) -> Array:
    """`x`, which XLA cannot have before `earlier`, nor tell from another value."""
    # XLA's CPU scheduler ignores optimization barriers, so the dependency is a real one. A NaN rejects the step anyway.
    return jnp.where(
        jnp.isnan(jax.lax.slice(earlier, (0,) * earlier.ndim, (1,) * earlier.ndim).reshape(())), 0, x
    ).astype(x.dtype)
