"""Ops that pick or place elements by index."""

import jax
import jax.numpy as jnp

from mstrain.ops.registry import Array, namespace, op


@op("Gather", host=True, weights=(0,))
def gather(table: Array, indices: Array, *, axis: int = 0) -> Array:
    """Negative indices count from the end. One that is out of range gives NaN, never a neighbour."""
    return namespace(table, indices).take(table, indices, axis=axis)


@op("SegmentSum")
def segment_sum(x: Array, ids: Array, *, count: int) -> Array:
    """The gradient of a Gather on axis 0: row `s` is the sum of the slices of `x` whose id is `s`."""
    rows = x.reshape(ids.size, *x.shape[ids.ndim :])
    return jnp.zeros((count, *rows.shape[1:]), x.dtype).at[ids.reshape(-1)].add(rows, mode="drop")


@op("OneHot")
def one_hot(indices: Array, off: Array, on: Array, *, depth: int, axis: int = -1) -> Array:
    """Negative indices count from the end."""
    indices = indices.astype(jnp.int32)
    return jnp.where(
        jax.nn.one_hot(jnp.where(indices < 0, indices + depth, indices), depth, dtype=bool, axis=axis), on, off
    )
