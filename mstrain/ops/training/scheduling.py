"""Ops that decide how a step uses memory, not what the model computes."""

import jax
import jax.numpy as jnp

from mstrain.ops.registry import Array, op


@op("CastToHalf")
def cast_to_half(x: Array, *, dtype: str) -> Array:
    """Round to "bfloat16" or "float16". Cast never leaves 32 bits."""
    return x.astype(dtype)


@op("After")
def after(x: Array, earlier: Array) -> Array:
    """`x`, with a data dependency on `earlier`, so that XLA neither hoists its readers nor merges them with equal ones."""
    # XLA's CPU scheduler ignores optimization barriers, so the dependency is a real one. A NaN rejects the step anyway.
    first = jax.lax.slice(earlier, (0,) * earlier.ndim, (1,) * earlier.ndim).reshape(())
    return jnp.where(jnp.isnan(first), 0, x).astype(x.dtype)
