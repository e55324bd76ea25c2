"""Pools over any number of space axes, and their gradients."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.graph.enums import Padding, Rounding
from mstrain.graph.windows import Geometry, Ints, Pads, geometry
from mstrain.ops.registry import Array, op


def _reduce_windows(x: Array, start: Any, combine: Any, path: Geometry) -> Array:
    y = jax.lax.reduce_window(
        x,
        np.array(start, x.dtype),
        combine,
        (1, *path.window, 1),
        (1, *path.strides, 1),
        ((0, 0), *path.reach, (0, 0)),
        window_dilation=(1, *path.dilations, 1),
    )
    return y[(slice(None), *map(slice, path.out_sizes))]


@op("MaxPool", images=(0,), image_outputs=(0,))
def max_pool(
    x: Array,
    *,
    window: Ints,
    strides: Ints = (),
    pads: Pads | str = Padding.VALID,
    dilations: Ints = (),
    rounding: str = Rounding.FLOOR,
) -> Array:
    """Each window's gradient goes to its first maximum."""
    path = geometry(x.shape[1:-1], window, strides, pads, dilations, rounding)
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    if max(path.dilations) == 1:
        return _reduce_windows(x, lowest, jax.lax.max, path)
    # JAX has no gradient for a dilated window.
    padded = jnp.pad(x, ((0, 0), *path.reach, (0, 0)), constant_values=lowest)
    offsets = [
        [slice(tap * dilation, tap * dilation + (count - 1) * stride + 1, stride) for tap in range(extent)]
        for extent, dilation, stride, count in zip(path.window, path.dilations, path.strides, path.out_sizes)
    ]
    taps = (padded[(slice(None), *offset)] for offset in itertools.product(*offsets))
    return functools.reduce(lambda best, tap: jnp.where((tap > best) | (tap != tap), tap, best), taps)


@op("AvgPool", images=(0,), image_outputs=(0,))
def avg_pool(
    x: Array,
    *,
    window: Ints,
    strides: Ints = (),
    pads: Pads | str = Padding.VALID,
    dilations: Ints = (),
    rounding: str = Rounding.FLOOR,
    count_pads: bool = False,
) -> Array:
    """The divisor counts the input's cells, with `count_pads` the pads too, and never the overhang."""
    path = geometry(x.shape[1:-1], window, strides, pads, dilations, rounding)
    y = _reduce_windows(x, 0, jax.lax.add, path)
    for axis, counts in enumerate(cell_counts(x.shape[1:-1], path, count_pads)):
        y = y / np.maximum(counts, 1).astype(x.dtype).reshape(-1, *(1,) * (x.ndim - 2 - axis))
    return y


def cell_counts(sizes: Ints, path: Geometry, count_pads: bool) -> list[np.ndarray]:
    """For each space axis, how many cells each window of an average pool counts along it."""
    counts = []
    for axis, size in enumerate(sizes):
        before, after = path.pads[axis]
        low, high = (-before, size + after) if count_pads else (0, size)
        starts = np.arange(path.out_sizes[axis]) * path.strides[axis] - before
        first, end = (np.clip(-((starts - edge) // path.dilations[axis]), 0, path.window[axis]) for edge in (low, high))
        counts.append(end - first)
    return counts


@op("MaxPoolGrad", images=(0, 1), image_outputs=(0,))
def max_pool_grad(dy: Array, x: Array, **attrs: Any) -> Array:
    """Takes the attributes of MaxPool."""
    return jax.vjp(functools.partial(max_pool, **attrs), x)[1](dy)[0]


@op("AvgPoolGrad", images=(0,), image_outputs=(0,))
def avg_pool_grad(dy: Array, *, sizes: Ints, **attrs: Any) -> Array:
    """Takes the `sizes` of the input's space axes, and the attributes of AvgPool."""
    x = jnp.zeros((dy.shape[0], *sizes, dy.shape[-1]), dy.dtype)
    return jax.vjp(functools.partial(avg_pool, **attrs), x)[1](dy)[0]
