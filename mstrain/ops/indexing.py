"""Ops that pick or place elements by index."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain import checks
from mstrain.graph.symbolic import Constraints, Dim, SymbolicType, UndecidedError
from mstrain.graph.windows import Ints
from mstrain.ops.axes import ALL_MIXED, ALONG_AXIS, AxisKind, AxisMap, MappedAxis, NodeShapes, of_rank, reduced
from mstrain.ops.registry import Array, namespace, op, shape_rule


def _gather_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    (picked,), depth = node.axes("axis"), len(node.inputs[1])
    for axis in range(depth):
        yield MappedAxis([None, axis], [picked + axis])
    for axis in range(node.rank):
        if axis != picked:
            yield MappedAxis([axis], [axis if axis < picked else axis + depth - 1])
    yield from [MappedAxis([picked], [picked], AxisKind.MIXED)] if depth == 1 else reduced([picked])


_GATHER_AXES = AxisMap(
    _gather_axes,
    rank=lambda node: node.rank(0) + node.rank(1) - 1,
    weight_axis=lambda attrs, position, rank: attrs["axis"] % rank,
)


@op("Gather", host=True, weights=(0,), selects=True, value_inputs=(0,), axes=_GATHER_AXES)
def gather(table: Array, indices: Array, *, axis: int = 0, padding_row: int | None = None) -> Array:
    """Negative indices count from the end. One that is out of range gives NaN, never a neighbour.

    On axis 0, the row `padding_row` gets no gradient from here.
    """
    rows = namespace(table, indices).take(table, indices, axis=axis)
    if padding_row is None:
        return rows
    padded = jnp.reshape(indices == padding_row, indices.shape + (1,) * (table.ndim - 1))
    return jnp.where(padded, jax.lax.stop_gradient(rows), rows)


@shape_rule("Gather")
def _gather_type(
    _: Constraints, table: SymbolicType, indices: SymbolicType, *, axis: int, **attrs: Any
) -> SymbolicType:
    axis = range(table.ndim)[axis]
    return table.with_shape((*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]))


@op("SegmentSum")
def segment_sum(x: Array, ids: Array, *, count: int) -> Array:
    """The gradient of a Gather on axis 0: row `s` is the sum of the slices of `x` whose id is `s`."""
    rows = x.reshape(ids.size, *x.shape[ids.ndim :])
    return jnp.zeros((count, *rows.shape[1:]), x.dtype).at[ids.reshape(-1)].add(rows, mode="drop")


def _one_hot_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    new = node.attrs["axis"] % (node.rank + 1)
    return (MappedAxis([axis], [axis if axis < new else axis + 1]) for axis in range(node.rank))


@op("OneHot", dtypes=(1,), axes=AxisMap(_one_hot_axes, rank=lambda node: node.rank(0) + 1))
def one_hot(indices: Array, off: Array, on: Array, *, depth: int, axis: int = -1) -> Array:
    """Negative indices count from the end."""
    indices = indices.astype(jnp.int32)
    return jnp.where(
        jax.nn.one_hot(jnp.where(indices < 0, indices + depth, indices), depth, dtype=bool, axis=axis), on, off
    )


def _element_index(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.ndim != x.ndim:
        raise ValueError(f"expected indices of rank {x.ndim}, got {indices.ndim}")
    index = list(jnp.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


@op("GatherElements", selects=True, value_inputs=(0,), axes=ALONG_AXIS)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    """Each result comes from its own position in `x`, but for the index along `axis`."""
    return x.at[_element_index(x, indices, axis)].get(mode="fill")


@shape_rule("GatherElements")
def _gather_elements_type(_: Constraints, x: SymbolicType, indices: SymbolicType, *, axis: int) -> SymbolicType:
    return x.with_shape(indices.shape)


def _gather_nd_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    shared, (*outer, depth) = node.attrs["batch_dims"], node.inputs[1]
    if not isinstance(depth, int):
        return
    for axis in range(len(outer)):
        yield MappedAxis([axis if axis < shared else None, axis], [axis])
    yield from reduced(range(shared, shared + depth))
    for index, axis in enumerate(range(shared + depth, node.rank)):
        yield MappedAxis([axis], [len(outer) + index])


@op("GatherND", selects=True, value_inputs=(0,), axes=AxisMap(_gather_nd_axes))
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    """The last axis of `indices` addresses the axes of `x` that follow the `batch_dims` which both share."""
    shared = jnp.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x.at[*shared, *_coordinates(x, indices)].get(mode="fill")


@shape_rule("GatherND")
def _gather_nd_type(_: Constraints, x: SymbolicType, indices: SymbolicType, *, batch_dims: int) -> SymbolicType:
    *outer, depth = indices.shape
    if not isinstance(depth, int):
        raise UndecidedError("its indices have a dynamic count of coordinates")
    return x.with_shape((*outer, *x.shape[batch_dims + depth :]))


def _coordinates(x: Array, indices: Array) -> tuple[Array, ...]:
    if indices.shape[-1] > x.ndim:
        raise ValueError(f"expected at most {x.ndim} coordinates for each index, got {indices.shape[-1]}")
    return tuple(jnp.moveaxis(indices, -1, 0))


def _scatter(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    how = checks.choice("reduction", reduction, ("none", "add", "mul", "max", "min", "mean"))
    if how == "mean":
        total, count = x.at[index].add(updates, mode="drop"), jnp.ones_like(x).at[index].add(1, mode="drop")
        return total / count if x.dtype.kind == "f" else total // count
    if how != "mul":
        return getattr(x.at[index], "set" if how == "none" else how)(updates, mode="drop")

    # JAX has no gradient for a product whose indices may repeat.
    @jax.custom_jvp
    def product(factors: Array) -> Array:
        return jnp.ones_like(x).at[index].multiply(factors, mode="drop")

    @product.defjvp
    def product_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        (factors,), zeros = primals, jnp.zeros_like(x)
        is_zero = (factors == 0).astype(x.dtype)
        others = product(factors + is_zero)[index] / (factors + is_zero)
        others = jnp.where(zeros.at[index].add(is_zero)[index] > is_zero, 0, others)
        return product(factors), zeros.at[index].add(others * tangents[0], mode="drop")

    return x * product(updates)


@op("ScatterElements", axes=ALONG_AXIS)
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    """`x` with `updates` put where GatherElements would read, or combined by add, mul, max, min or mean."""
    return _scatter(x, _element_index(x, indices, axis), updates, reduction)


@op("ScatterND", axes=ALL_MIXED)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    """`x` with `updates` put where GatherND would read."""
    return _scatter(x, _coordinates(x, indices), updates, reduction)


@shape_rule("ScatterElements", "ScatterND", "ReverseSequence")
def _type_of_first(_: Constraints, x: SymbolicType, *others: SymbolicType, **attrs: Any) -> SymbolicType:
    return x.with_shape(x.shape)


@op("TopK", axes=ALONG_AXIS, dtypes=(0, np.int32))
def top_k(x: Array, *, count: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The extreme values in order, and their indices. Of equal ones the first comes first."""
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"count: expected at most {x.shape[axis]}, got {count}")
    order = jnp.argsort(jax.lax.stop_gradient(x), axis, stable=True, descending=largest)
    indices = jax.lax.slice_in_dim(order, 0, count, axis=axis)
    return jnp.take_along_axis(x, indices, axis), indices


@shape_rule("TopK")
def _top_k_types(
    constraints: Constraints, x: SymbolicType, *, count: Dim | None, axis: int, largest: bool
) -> tuple[SymbolicType, SymbolicType]:
    shape = list(x.shape)
    count = constraints.unknown() if count is None else count
    constraints.require_at_least(shape[axis] - count, 0, "a surplus of elements")
    shape[axis] = count
    return x.with_shape(shape), x.with_shape(shape, np.int32)


def _reverse_sequence_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    for axis in range(node.rank):
        is_batch = axis in node.axes("batch_axis")
        yield MappedAxis([axis, 0], [axis]) if is_batch else MappedAxis([axis], [axis], AxisKind.MIXED)


@op("ReverseSequence", selects=True, value_inputs=(0,), axes=ALL_MIXED.replace(follow=_reverse_sequence_axes))
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    """Reverse the first `lengths` steps of each example."""
    positions = jnp.indices(x.shape, sparse=True)
    steps, ends = positions[time_axis], lengths.reshape(positions[batch_axis].shape)
    return jnp.take_along_axis(x, jnp.where(steps < ends, ends - 1 - steps, steps), time_axis)


@op("NonZero", host=True, axes=of_rank(2), dtypes=(np.int32,))
def non_zero(*, values: Any, sizes: Ints) -> np.ndarray:
    """The indices, as [axes, count], of the `values` that are not zero. They are an attribute since they set the shape."""
    return np.argwhere(np.reshape(values, sizes)).T


@shape_rule("NonZero")
def _non_zero_type(constraints: Constraints, *, values: Any, sizes: Ints) -> SymbolicType:
    return SymbolicType((len(sizes), constraints.unknown()), np.dtype(np.int32))
