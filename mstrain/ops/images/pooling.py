"""Pools over any number of space axes, and their gradients."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain import checks
from mstrain.graph.enums import Padding, Rounding
from mstrain.graph.symbolic import Constraints, SymbolicType
from mstrain.graph.windows import Geometry, Ints, Pads, geometry, window_counts
from mstrain.ops.axes import ALL_MIXED, per_image
from mstrain.ops.elementwise import absolute
from mstrain.ops.reductions import extreme, root
from mstrain.ops.registry import Array, op, shape_rule

_MOST_WINDOWS = 2**24
_POOL_AXES = per_image(0).replace(rank=lambda node: node.count("window") + 2)


def _reduce_windows(x: Any, start: Any, combine: Any, path: Geometry) -> Any:
    y = jax.lax.reduce_window(
        x,
        start if isinstance(x, tuple) else np.array(start, x.dtype),
        combine,
        (1, *path.window, 1),
        (1, *path.strides, 1),
        ((0, 0), *path.reach, (0, 0)),
        window_dilation=(1, *path.dilations, 1),
    )
    return jax.tree.map(lambda part: part[:, *map(slice, path.out_sizes)], y)


@op("MaxPool", images=(0,), image_outputs=(0,), resamples=True, axes=_POOL_AXES)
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
    if max(path.dilations) == 1:
        return _reduce_windows(x, extreme(x.dtype, highest=False), jax.lax.max, path)
    # JAX has no gradient for a dilated window.
    flat = x.reshape(len(x), -1, x.shape[-1])
    cells = _first_maxima(x, path).reshape(len(x), -1, x.shape[-1])
    return jnp.take_along_axis(flat, cells, 1).reshape(len(x), *path.out_sizes, x.shape[-1])


def _first_maxima(x: Array, path: Geometry, column_major: bool = False) -> Array:
    """For each window and channel, the number of the cell of its first maximum among the cells of one image."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        wins = (a[0] > b[0]) | (a[0] != a[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])

    sizes = x.shape[1:-1]
    cells = jnp.broadcast_to(jnp.arange(math.prod(sizes)).reshape(*sizes, 1), x.shape)
    starts = np.array(extreme(x.dtype, highest=False), x.dtype), np.int32(math.prod(sizes))
    found = _reduce_windows((jax.lax.stop_gradient(x), cells), starts, better, path)[1]
    return jnp.ravel_multi_index(jnp.unravel_index(found, sizes), sizes, "clip", "F") if column_major else found


@op("MaxPoolIndices", images=(0,), image_outputs=(0,), axes=ALL_MIXED.replace(rank=_POOL_AXES.rank), dtypes=(np.int32,))
def max_pool_indices(x: Array, *, column_major: bool = False, **attrs: Any) -> Array:
    """Where MaxPool, whose attributes it takes, finds each maximum in the flattened channels-first input."""
    planes = jnp.arange(len(x) * x.shape[-1]).reshape(len(x), *(1,) * (x.ndim - 2), -1)
    return planes * math.prod(x.shape[1:-1]) + _first_maxima(x, geometry(x.shape[1:-1], **attrs), column_major)


@op("LpPool", images=(0,), image_outputs=(0,), axes=_POOL_AXES)
def lp_pool(x: Array, *, order: int = 2, **attrs: Any) -> Array:
    """The norm of each window. Takes the attributes of MaxPool."""
    powers = absolute(x) ** checks.integer("order", order, minimum=1)
    return root(_reduce_windows(powers, 0, jax.lax.add, geometry(x.shape[1:-1], **attrs)), order)


@op("AvgPool", images=(0,), image_outputs=(0,), resamples=True, axes=_POOL_AXES)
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
    if max(path.out_sizes) > _MOST_WINDOWS:
        raise ValueError(f"its {path.out_sizes} windows are past the limit of {_MOST_WINDOWS} along an axis")
    y = _reduce_windows(x, 0, jax.lax.add, path)
    for axis, counts in enumerate(cell_counts(x.shape[1:-1], path, count_pads)):
        y = y / np.maximum(counts, 1).astype(x.dtype).reshape(-1, *(1,) * (x.ndim - 2 - axis))
    return y


@shape_rule("MaxPool", "LpPool", "AvgPool")
def _pool_type(constraints: Constraints, x: SymbolicType, **attrs: Any) -> SymbolicType:
    path = {key: value for key, value in attrs.items() if key not in ("order", "count_pads", "column_major")}
    return x.with_shape((x.shape[0], *window_counts(constraints, x.shape[1:-1], **path), x.shape[-1]))


@shape_rule("MaxPoolIndices")
def _pool_indices_type(constraints: Constraints, x: SymbolicType, **attrs: Any) -> SymbolicType:
    return x.with_shape(_pool_type(constraints, x, **attrs).shape, np.int32)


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


@op("MaxPoolGrad", images=(0, 1), image_outputs=(0,), axes=per_image(0, 1))
def max_pool_grad(dy: Array, x: Array, **attrs: Any) -> Array:
    """Takes the attributes of MaxPool."""
    return jax.vjp(functools.partial(max_pool, **attrs), x)[1](dy)[0]


@op("AvgPoolGrad", images=(0,), image_outputs=(0,), axes=_POOL_AXES)
def avg_pool_grad(dy: Array, *, sizes: Ints, **attrs: Any) -> Array:
    """Takes the `sizes` of the input's space axes, and the attributes of AvgPool."""
    x = jnp.zeros((dy.shape[0], *sizes, dy.shape[-1]), dy.dtype)
    return jax.vjp(functools.partial(avg_pool, **attrs), x)[1](dy)[0]
