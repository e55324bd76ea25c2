"""Ops that read a shape, or rearrange elements without looking at them."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain import checks
from mstrain.graph.enums import PadMode
from mstrain.graph.windows import Ints
from mstrain.ops.registry import Array, namespace, namespace_for, op

_MOST_COPIES = 100


def as_ints(value: int | Ints) -> Ints:
    """An attribute that files give as a scalar or as a list, as a tuple."""
    return value if isinstance(value, tuple) else (value,)


def transpose_perm(attrs: Mapping[str, Any], rank: int) -> Ints:
    """The perm of a Transpose, spelt out and with no negative axis."""
    return tuple(axis % rank for axis in attrs.get("perm") or range(rank)[::-1])


def sliced_axes(attrs: Mapping[str, Any], rank: int) -> Ints:
    """The axes of a Slice, spelt out and with no negative one."""
    return tuple(axis % rank for axis in as_ints(attrs.get("axes", ())) or range(len(as_ints(attrs["starts"]))))


@op("Shape", host=True, shape_only=True)
def shape_of(x: Array) -> np.ndarray:
    return np.array(x.shape, np.int32)


@op("Reshape", host=True, reshapes=True)
def reshape(x: Array, *, shape: Ints, copy_zeros: bool = False) -> Array:
    """One size may be -1. With `copy_zeros`, a 0 stands for the input's size on that axis."""
    return x.reshape([x.shape[axis] if size == 0 and copy_zeros else size for axis, size in enumerate(as_ints(shape))])


@op("Flatten", host=True, reshapes=True)
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", host=True, reshapes=True)
def squeeze(x: Array, *, axes: Ints = ()) -> Array:
    """Without `axes`, every axis of size 1 goes."""
    return x.squeeze(as_ints(axes) or None)


@op("Unsqueeze", host=True, reshapes=True)
def unsqueeze(x: Array, *, axes: Ints) -> Array:
    return namespace(x).expand_dims(x, axes)


@op("Transpose", host=True)
def transpose(x: Array, *, perm: Ints = ()) -> Array:
    """Without `perm`, the axes are reversed."""
    return x.transpose(perm or None)


@op("Concat", host=True)
def concat(*parts: Array, axis: int) -> Array:
    return namespace_for([sum(part.size for part in parts)], *parts).concatenate(parts, axis)


@op("Split", host=True)
def split(x: Array, *, axis: int, sizes: Ints = (), count: int = 1) -> list[Array]:
    """Parts of the given `sizes`; without them, `count` equal parts, of which the last may be shorter."""
    length = x.shape[axis]
    if not sizes:
        part = -(-length // count)
        sizes = tuple(max(0, min(part, length - index * part)) for index in range(count))
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"sizes: expected parts that add up to {length}, got {sizes}")
    return namespace(x).split(x, list(itertools.accumulate(sizes[:-1])), axis)


@op("Slice", host=True)
def slice_axes(x: Array, *, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Array:
    """Python's slices on `axes`, which default to the first ones."""
    index = [slice(None)] * x.ndim
    bounds = zip(as_ints(starts), as_ints(ends), as_ints(steps) or (1,) * len(as_ints(starts)), strict=True)
    for axis, bound in zip(as_ints(axes) or range(len(as_ints(starts))), bounds, strict=True):
        index[axis] = slice(*bound)
    return x[tuple(index)]


@op("Pad")
def pad(x: Array, value: Array | None = None, *, pads: Ints, axes: Ints = (), mode: str = PadMode.CONSTANT) -> Array:
    """`pads` holds the counts before each of `axes` (all by default), then the counts after. A negative one crops."""
    axes = axes or tuple(range(x.ndim))
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = before, after
    if checks.member("mode", mode, PadMode) == PadMode.CONSTANT:
        fill = jnp.zeros((), x.dtype) if value is None or not value.size else value.reshape(()).astype(x.dtype)
        return jax.lax.pad(x, fill, [(before, after, 0) for before, after in widths])
    x = x[tuple(slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in zip(x.shape, widths))]
    # JAX adds one copy of the input at a time.
    if mode != PadMode.EDGE and any(max(pair) > _MOST_COPIES * size for size, pair in zip(x.shape, widths)):
        raise ValueError(f"pads: expected at most {_MOST_COPIES} times the input's sizes {x.shape}, got {pads}")
    return jnp.pad(x, [(max(before, 0), max(after, 0)) for before, after in widths], str(mode))


@op("Tile", host=True)
def tile(x: Array, *, repeats: Ints) -> Array:
    return namespace_for((x.size, *as_ints(repeats)), x).tile(x, repeats)


@op("Expand", host=True)
def expand(x: Array, *, shape: Ints) -> Array:
    """Broadcast `x` and `shape` against each other."""
    shape = jnp.broadcast_shapes(x.shape, as_ints(shape))
    return namespace_for(shape, x).broadcast_to(x, shape)


@op("Range", host=True)
def value_range(*, start: float, limit: float, delta: float, dtype: Any = None) -> Array:
    """Without `dtype`, int32 if `start` is an integer and float32 otherwise."""
    dtype = dtype or (np.int32 if isinstance(start, int) else np.float32)
    count = max(math.ceil((limit - start) / delta), 0)
    return (start + namespace_for([count]).arange(count) * delta).astype(dtype)
