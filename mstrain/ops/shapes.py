"""Ops that read a shape, or rearrange elements without looking at them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain import checks
from mstrain.graph import Ref
from mstrain.graph.enums import PadMode
from mstrain.graph.symbolic import (
    Constraints,
    Dim,
    Dims,
    SymbolicSize,
    SymbolicType,
    UndecidedError,
    ceil_div,
    exact_quotient,
    promoted_dtype,
)
from mstrain.graph.windows import Ints, permuted
from mstrain.ops.axes import (
    ALONG_AXIS,
    FIRST_INPUT,
    Attributes,
    AxisMap,
    MappedAxis,
    NodeRanks,
    NodeShapes,
    mixing,
    of_rank,
    reduced,
    renumbered,
)
from mstrain.ops.registry import Array, namespace, namespace_for, op, shape_rule

_MOST_COPIES = 100
_LONGEST = np.iinfo(np.int32).max


def as_ints(value: Any) -> tuple[Any, ...]:
    """An attribute that files give as a scalar or as a list, as a tuple."""
    return value if isinstance(value, tuple) else (value,)


def transpose_perm(attrs: Mapping[str, Any], rank: int) -> Ints:
    """The perm of a Transpose, spelt out and with no negative axis."""
    return tuple(axis % rank for axis in attrs.get("perm") or range(rank)[::-1])


def sliced_axes(attrs: Mapping[str, Any], rank: int) -> Ints:
    """The axes of a Slice, spelt out and with no negative one."""
    return tuple(axis % rank for axis in as_ints(attrs.get("axes", ())) or range(len(as_ints(attrs["starts"]))))


def squeezed_axes(attrs: Mapping[str, Any], shape: Dims) -> Ints:
    """The axes that a Squeeze is sure to take from an operand of `shape`, with no negative one."""
    named = tuple(range(len(shape))[axis] for axis in as_ints(attrs.get("axes", ())))
    return named or tuple(axis for axis, size in enumerate(shape) if size == 1)


@op("Shape", host=True, shape_only=True, axes=of_rank(1), dtypes=(np.int32,))
def shape_of(x: Array) -> np.ndarray:
    return np.array(x.shape, np.int32)


@shape_rule("Shape")
def _shape_type(_: Constraints, x: SymbolicType) -> SymbolicType:
    return SymbolicType((x.ndim,), np.dtype(np.int32), np.array(x.shape, object))


@op("Reshape", host=True, reshapes=True, axes=AxisMap(rank=lambda node: node.count("shape")))
def reshape(x: Array, *, shape: Ints, copy_zeros: bool = False) -> Array:
    """One size may be -1. With `copy_zeros`, a 0 stands for the input's size on that axis."""
    return x.reshape([x.shape[axis] if size == 0 and copy_zeros else size for axis, size in enumerate(as_ints(shape))])


@shape_rule("Reshape")
def _reshape_type(constraints: Constraints, x: SymbolicType, *, shape: Any, copy_zeros: bool) -> SymbolicType:
    sizes = list(as_ints(shape))
    for axis, size in enumerate(sizes):
        if size == 0 and copy_zeros:
            sizes[axis] = constraints.unknown() if x.dims is None else x.shape[axis]
        elif size is None or (isinstance(size, SymbolicSize) and not _means_itself(constraints, x, size, copy_zeros)):
            sizes[axis] = constraints.unknown()
    if -1 in sizes:
        free = sizes.index(-1)
        others = math.prod(sizes[:free] + sizes[free + 1 :])
        sizes[free] = constraints.unknown() if x.dims is None else x.size // others
    if x.dims is not None:
        constraints.require_equal(x.size, math.prod(sizes), f"counts of elements in {x.shape} and {shape}")
    return x.with_shape(sizes)


def _means_itself(constraints: Constraints, x: SymbolicType, size: SymbolicSize, copy_zeros: bool) -> bool:
    """Whether a size in a Reshape's target is never -1, nor a 0 that stands for another size."""
    least = constraints.lower_bound(size)
    if least > 0 or (least == 0 and not copy_zeros):
        return True
    # Such a size is 0 only if `x` is empty.
    return least == 0 and x.dims is not None and exact_quotient(x.size, size) is not None


@op("Flatten", host=True, reshapes=True, axes=of_rank(2))
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    gone = squeezed_axes(node.attrs, node.inputs[0])
    for index, axis in enumerate(axis for axis in range(node.rank) if axis not in gone):
        yield MappedAxis([axis], [index])
    yield from reduced(gone)


def _squeeze_rank(node: NodeRanks) -> int | None:
    return node.rank(0) - node.count("axes") if node.count("axes") else None


@op("Squeeze", host=True, reshapes=True, axes=AxisMap(_squeeze_axes, _squeeze_rank))
def squeeze(x: Array, *, axes: Ints = ()) -> Array:
    """Without `axes`, every axis of size 1 goes."""
    return x.squeeze(as_ints(axes) or None)


@shape_rule("Squeeze")
def _squeeze_type(constraints: Constraints, x: SymbolicType, *, axes: Ints) -> SymbolicType:
    if axes == () and any(isinstance(size, SymbolicSize) and constraints.lower_bound(size) < 2 for size in x.shape):
        raise UndecidedError("it takes away a dynamic axis whenever that has the size 1")
    gone = squeezed_axes({"axes": axes}, x.shape)
    for axis in gone:
        constraints.require_equal(x.shape[axis], 1, "sizes to squeeze")
    return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in gone)


def _unsqueeze_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    rank = len(node.outputs[0])
    added = {axis % rank for axis in as_ints(node.attrs["axes"])}
    for index, axis in enumerate(axis for axis in range(rank) if axis not in added):
        yield MappedAxis([index], [axis])


def _unsqueeze_rank(node: NodeRanks) -> int:
    return node.rank(0) + node.count("axes")


@op("Unsqueeze", host=True, reshapes=True, axes=AxisMap(_unsqueeze_axes, _unsqueeze_rank))
def unsqueeze(x: Array, *, axes: Ints) -> Array:
    return namespace(x).expand_dims(x, axes)


def _transpose_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    return (MappedAxis([axis], [index]) for index, axis in enumerate(transpose_perm(node.attrs, node.rank)))


def _transpose_rank(node: NodeRanks) -> int:
    return node.rank(0) if isinstance(node.attrs["perm"], Ref) else node.count("perm") or node.rank(0)


@op("Transpose", host=True, rearranges=True, axes=AxisMap(_transpose_axes, _transpose_rank))
def transpose(x: Array, *, perm: Ints = ()) -> Array:
    """Without `perm`, the axes are reversed."""
    return x.transpose(perm or None)


@op("Concat", host=True, copies=True, axes=ALONG_AXIS)
def concat(*parts: Array, axis: int) -> Array:
    return namespace_for([sum(part.size for part in parts)], *parts).concatenate(parts, axis)


@shape_rule("Concat")
def _concat_type(constraints: Constraints, *parts: SymbolicType, axis: int) -> SymbolicType:
    shapes = [part.shape for part in parts if part.dims is not None] or [parts[0].shape]
    shape = []
    for index, (size, *others) in enumerate(zip(*shapes, strict=True)):
        if index == range(len(shapes[0]))[axis]:
            size = sum(others, size) if len(shapes) == len(parts) else constraints.unknown()
        else:
            for other in others:
                size = constraints.require_equal(size, other, f"sizes on axis {index}")
        shape.append(size)
    return parts[0].with_shape(shape, promoted_dtype(*parts))


@op("Split", host=True, copies=True, axes=ALONG_AXIS)
def split(x: Array, *, axis: int, sizes: Ints = (), count: int = 1) -> list[Array]:
    """Parts of the given `sizes`; without them, `count` equal parts, of which the last may be shorter."""
    length = x.shape[axis]
    if not sizes:
        part = -(-length // count)
        sizes = tuple(max(0, min(part, length - index * part)) for index in range(count))
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"sizes: expected parts that add up to {length}, got {sizes}")
    return namespace(x).split(x, list(itertools.accumulate(sizes[:-1])), axis)


@shape_rule("Split")
def _split_types(constraints: Constraints, x: SymbolicType, *, axis: int, sizes: Any, count: int) -> list[SymbolicType]:
    axis = range(x.ndim)[axis]
    length = x.shape[axis]
    if sizes:
        sizes = [constraints.unknown() if size is None else size for size in sizes]
        constraints.require_equal(sum(sizes), length, "lengths of the parts and the whole")
    else:
        ends = [constraints.minimum(index * ceil_div(length, count), length) for index in range(1, count)]
        sizes = [end - start for start, end in itertools.pairwise([0, *ends, length])]
    return [x.with_shape((*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes]


def _strided_axes(node: NodeShapes) -> list[int]:
    return [axis for axis, step in zip(sliced_axes(node.attrs, node.rank), as_ints(node.attrs["steps"])) if step != 1]


def _reordered_slice(node: NodeShapes, order: Ints) -> Attributes:
    return {"axes": renumbered(sliced_axes(node.attrs, node.rank), order)}


@op("Slice", host=True, copies=True, axes=mixing(_strided_axes, reordered=_reordered_slice))
def slice_axes(x: Array, *, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()) -> Array:
    """Python's slices on `axes`, which default to the first ones."""
    index = [slice(None)] * x.ndim
    bounds = zip(as_ints(starts), as_ints(ends), as_ints(steps) or (1,) * len(as_ints(starts)), strict=True)
    for axis, bound in zip(as_ints(axes) or range(len(as_ints(starts))), bounds, strict=True):
        index[axis] = slice(*bound)
    return x[tuple(index)]


@shape_rule("Slice")
def _slice_type(
    constraints: Constraints, x: SymbolicType, *, starts: Any, ends: Any, axes: Ints, steps: Any
) -> SymbolicType:
    shape, count = list(x.shape), len(as_ints(starts))
    bounds = zip(as_ints(axes) or range(count), as_ints(starts), as_ints(ends), as_ints(steps) or (1,) * count)
    for axis, start, end, step in bounds:
        key = (shape[axis], start, end, step)
        try:
            shape[axis] = _sliced_length(constraints, *key)
        except UndecidedError:
            shape[axis] = constraints.unknown(None if None in key else ("Slice", *key))
    return x.with_shape(shape)


def _sliced_length(constraints: Constraints, length: Dim, start: Dim | None, end: Dim | None, step: Any) -> Dim:
    if start is None or end is None or not isinstance(step, int):
        raise UndecidedError("its bounds are not known")
    first, last = (0, length) if step > 0 else (-1, length - 1)

    def position(bound: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= _LONGEST:
            return last if bound > 0 else first
        if constraints.lower_bound(bound) >= 0:
            return constraints.minimum(bound, last)
        if constraints.lower_bound(-bound) > 0:
            return constraints.maximum(bound + length, first)
        raise UndecidedError("a bound may count from either end")

    span = position(end) - position(start)
    return ceil_div(constraints.maximum(span if step > 0 else -span, 0), abs(step))


def _padded_axes(node: NodeShapes) -> list[int]:
    return [axis for axis, count in zip(node.axes("axes") * 2, node.attrs["pads"]) if count != 0]


def _reordered_pad(node: NodeShapes, order: Ints) -> Attributes:
    if node.attrs["axes"]:
        return {"axes": renumbered(node.axes("axes"), order)}
    return {"pads": permuted(node.attrs["pads"], order) + permuted(node.attrs["pads"][node.rank :], order)}


@op("Pad", selects=True, axes=mixing(_padded_axes, reordered=_reordered_pad))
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


@shape_rule("Pad")
def _pad_type(
    constraints: Constraints, x: SymbolicType, *_: Any, pads: tuple[Dim | None, ...], axes: Ints, mode: str
) -> SymbolicType:
    shape, axes = list(x.shape), axes or tuple(range(x.ndim))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] = constraints.unknown() if before is None or after is None else shape[axis] + before + after
    return x.with_shape(shape)


def _reordered_tile(node: NodeShapes, order: Ints) -> Attributes:
    repeats = as_ints(node.attrs["repeats"])
    return {"repeats": permuted((1,) * (len(order) - len(repeats)) + repeats, order)}


def _tile_rank(node: NodeRanks) -> int:
    """Repeats that are computed have one count for each axis."""
    return node.rank(0) if isinstance(node.attrs["repeats"], Ref) else max(node.rank(0), node.count("repeats"))


@op("Tile", host=True, copies=True, axes=FIRST_INPUT.replace(rank=_tile_rank, reordered=_reordered_tile))
def tile(x: Array, *, repeats: Ints) -> Array:
    return namespace_for((x.size, *as_ints(repeats)), x).tile(x, repeats)


@shape_rule("Tile")
def _tile_type(constraints: Constraints, x: SymbolicType, *, repeats: Any) -> SymbolicType:
    counts = _as_sizes(constraints, repeats)
    pairs = itertools.zip_longest(x.shape[::-1], counts[::-1], fillvalue=1)
    return x.with_shape([size * count for size, count in pairs][::-1])


_EXPAND_AXES = FIRST_INPUT.replace(
    rank=lambda node: max(node.rank(0), node.count("shape")),
    reordered=lambda node, order: {"shape": tuple(node.outputs[0][axis] for axis in order)},
)


@op("Expand", host=True, copies=True, axes=_EXPAND_AXES)
def expand(x: Array, *, shape: Ints) -> Array:
    """Broadcast `x` and `shape` against each other."""
    shape = jnp.broadcast_shapes(x.shape, as_ints(shape))
    return namespace_for(shape, x).broadcast_to(x, shape)


@shape_rule("Expand")
def _expand_type(constraints: Constraints, x: SymbolicType, *, shape: Any) -> SymbolicType:
    return x.with_shape(constraints.broadcast(x.shape, _as_sizes(constraints, shape)))


def _as_sizes(constraints: Constraints, attribute: Any) -> Dims:
    return tuple(constraints.unknown() if size is None else size for size in as_ints(attribute))


def _range_dtypes(attrs: Attributes) -> tuple[type | None]:
    if not isinstance(attrs["start"], int | float):
        return (None,)
    return (np.float32 if isinstance(attrs["start"], float) else np.int32,)


@op("Range", host=True, axes=of_rank(1), dtypes=_range_dtypes)
def value_range(*, start: float, limit: float, delta: float, dtype: Any = None) -> Array:
    """Without `dtype`, int32 if `start` is an integer and float32 otherwise."""
    dtype = dtype or (np.int32 if isinstance(start, int) else np.float32)
    count = max(math.ceil((limit - start) / delta), 0)
    return (start + namespace_for([count]).arange(count) * delta).astype(dtype)


@shape_rule("Range")
def _range_type(constraints: Constraints, *, start: Any, limit: Any, delta: Any, dtype: Any) -> SymbolicType:
    if dtype is None and start is None:
        raise UndecidedError("its type follows from a start that is not known")
    dtype = np.dtype(dtype or (np.int32 if isinstance(start, Dim) else np.float32))
    first, last, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, limit, delta))
    if not (isinstance(first, Dim) and isinstance(last, Dim) and isinstance(step, int)):
        return SymbolicType((constraints.unknown(),), dtype)
    span = last - first if step > 0 else first - last
    return SymbolicType((ceil_div(constraints.maximum(span, 0), abs(step)),), dtype)
