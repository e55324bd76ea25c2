"""Gathers, scatters and slices at computed positions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mstrain.formats.jaxpr import dims
from mstrain.formats.jaxpr.dims import Dim, Shape
from mstrain.formats.jaxpr.emitter import BOOL, INT, JaxprBuilder, TracedValue, with_axis
from mstrain.formats.jaxpr.lowerings.table import Equation, lowers
from mstrain.graph.windows import Ints, inverse

Mode = jax.lax.GatherScatterMode
_SCATTERS = {"scatter": "none", "scatter_add": "add", "scatter_sub": "add", "scatter_mul": "mul"}
_SCATTERS |= {"scatter_max": "max", "scatter_min": "min"}
_SCATTERS |= {name.replace("_", "-"): reduction for name, reduction in _SCATTERS.items()}


class _Boxes(NamedTuple):
    """Boxes in an operand, one for each position in `batch`.

    Attributes:
        starts: By axis, where each box starts; 0 on the other axes.
        sizes: A box's size on each axis.
        kept: The axes that stay in the result.
    """

    batch: Shape
    starts: dict[int, TracedValue]
    sizes: Shape
    kept: Ints


def _clamped(builder: JaxprBuilder, index: TracedValue, last: Dim) -> TracedValue:
    return builder.elementwise("Minimum", builder.elementwise("Maximum", index, 0), builder.size(last))


def _in_range(builder: JaxprBuilder, index: TracedValue, last: Dim) -> TracedValue:
    return builder.elementwise("Equal", index, _clamped(builder, index, last), to=BOOL)


def _take(builder: JaxprBuilder, x: TracedValue, index: TracedValue, axis: int) -> TracedValue:
    return builder.emit("Gather", [x, index], with_axis(x.shape, axis, *index.shape), axis=axis)


def _coordinate(builder: JaxprBuilder, indices: TracedValue, position: int) -> TracedValue:
    node = builder.made_by(indices, "Concat")
    if node and node.attrs["axis"] == indices.ndim - 1 and len(node.inputs) == indices.shape[-1]:
        part = builder.values[node.inputs[position]]
    else:
        part = builder.slice(indices, indices.ndim - 1, position, position + 1)
    return builder.cast(builder.reshape(part, indices.shape[:-1]), INT)


def _starts(
    builder: JaxprBuilder, indices: TracedValue, axes: Ints, shared: Ints, shared_in_indices: Ints
) -> dict[int, TracedValue]:
    starts = {int(axis): _coordinate(builder, indices, position) for position, axis in enumerate(axes)}
    return starts | {
        int(axis): builder.count(indices.shape[place], place, indices.ndim - 1)
        for axis, place in zip(shared, shared_in_indices)
    }


def _cells(builder: JaxprBuilder, x: TracedValue, windows: _Boxes) -> TracedValue:
    """Where each cell of each box lies in the flattened operand, as [*batch, *kept sizes]. Boxes are moved inside it."""
    rank = len(windows.batch) + len(windows.kept)
    steps = [
        (
            axis,
            builder.reshape(
                _clamped(builder, start, x.shape[axis] - windows.sizes[axis]), start.shape + (1,) * len(windows.kept)
            ),
        )
        for axis, start in windows.starts.items()
    ]
    steps += [
        (axis, builder.count(windows.sizes[axis], place, rank))
        for place, axis in enumerate(windows.kept, len(windows.batch))
    ]
    terms = (builder.elementwise("Mul", step, builder.size(math.prod(x.shape[axis + 1 :]))) for axis, step in steps)
    cells = functools.reduce(functools.partial(builder.elementwise, "Add"), terms, builder.size(0))
    return builder.expand(cells, (*windows.batch, *(windows.sizes[axis] for axis in windows.kept)))


def _inside(builder: JaxprBuilder, x: TracedValue, windows: _Boxes) -> TracedValue:
    """Whether each box lies within the operand, in a shape that broadcasts against its cells."""
    tests = (_in_range(builder, start, x.shape[axis] - windows.sizes[axis]) for axis, start in windows.starts.items())
    inside = functools.reduce(functools.partial(builder.elementwise, "And"), tests, builder.literal(True))
    return builder.reshape(inside, inside.shape + (1,) * len(windows.kept))


def _before_wrapping(builder: JaxprBuilder, index: TracedValue, length: Dim) -> TracedValue:
    """`i` for `where(i < 0, i + length, i)`, since Gather counts from the end by itself."""
    match builder.operands(builder.unshaped(index), "Where"):
        case [negative, wrapped, plain]:
            for value, op, number in ((negative, "Less", 0), (wrapped, "Add", length)):
                operands = builder.operands(value, op)
                if not operands or operands[0] != plain or builder.scalar(operands[1]) != number:
                    return index
            return builder.reshape(plain, index.shape)
    return index


def _rows(builder: JaxprBuilder, x: TracedValue, windows: _Boxes, mode: Any, fill: Any) -> TracedValue | None:
    """The boxes by one Gather, if they are whole slices along one axis."""
    fills = mode == Mode.FILL_OR_DROP
    picked = [
        axis for axis in range(x.ndim) if windows.sizes[axis] != x.shape[axis] or (fills and axis in windows.starts)
    ]
    if len(picked) != 1 or picked[0] not in windows.starts or windows.sizes[picked[0]] != 1:
        return None
    (axis,), depth = picked, len(windows.batch)
    if fills and not (x.dtype.kind == "f" and np.isnan(fill)):
        return None
    index = builder.expand(windows.starts[axis], windows.batch)
    plain = _before_wrapping(builder, index, x.shape[axis])
    # JAX clamps a bad index, but one that is an input, such as a token id, is better reported.
    is_input = (
        builder.unshaped(plain).name not in builder.producers and plain.name in builder.on_data and plain != index
    )
    index = plain if fills or is_input else _clamped(builder, index, x.shape[axis] - 1)
    y = _take(builder, x, index, axis)
    y = builder.transpose(y, (*range(axis, axis + depth), *range(axis), *range(axis + depth, y.ndim)))
    return builder.reshape(y, (*windows.batch, *(windows.sizes[axis] for axis in windows.kept)))


def _box(builder: JaxprBuilder, x: TracedValue, starts: dict[int, TracedValue], sizes: Shape) -> TracedValue:
    for axis, size in enumerate(sizes):
        if size != x.shape[axis]:
            start = _clamped(builder, starts.get(axis, builder.size(0)), x.shape[axis] - size)
            if (first := builder.scalar(start)) is not None:
                x = builder.slice(x, axis, first, first + size)
            else:
                x = _take(builder, x, builder.elementwise("Add", builder.count(size), start), axis)
    return x


def _interleaved(rank: int, window_axes: Sequence[int]) -> Ints:
    """The axes of a gather's result or a scatter's updates, with those of the batch first."""
    return (*(axis for axis in range(rank) if axis not in window_axes), *map(int, window_axes))


@lowers("gather")
def _gather(builder: JaxprBuilder, eq: Equation, x: TracedValue, indices: TracedValue) -> TracedValue:
    numbers, mode, fill = eq.params["dimension_numbers"], eq.params["mode"], eq.params["fill_value"]
    shared = numbers.operand_batching_dims
    starts = _starts(builder, indices, numbers.start_index_map, shared, numbers.start_indices_batching_dims)
    kept = tuple(axis for axis in range(x.ndim) if axis not in (*numbers.collapsed_slice_dims, *shared))
    windows = _Boxes(indices.shape[:-1], starts, dims.normalized(eq.params["slice_sizes"]), kept)
    if not windows.batch and mode != Mode.FILL_OR_DROP:
        return builder.reshape(_box(builder, x, starts, windows.sizes), eq.shape)
    y = None if shared else _rows(builder, x, windows, mode, fill)
    if y is None:
        y = _take(builder, builder.reshape(x, (x.size,)), _cells(builder, x, windows), 0)
        if mode == Mode.FILL_OR_DROP:
            y = builder.elementwise("Where", _inside(builder, x, windows), y, builder.literal(fill, x.dtype))
    return builder.transpose(y, inverse(_interleaved(y.ndim, numbers.offset_dims)))


def _write(
    builder: JaxprBuilder, x: TracedValue, windows: _Boxes, updates: TracedValue, reduction: str, drops: bool
) -> TracedValue:
    flat, cells = builder.reshape(x, (x.size,)), _cells(builder, x, windows)
    if drops and builder.scalar(inside := _inside(builder, x, windows)) is not True:
        # What falls outside goes to a spare cell: other runtimes refuse an index that is out of range.
        flat, cells = builder.pad(flat, [(0, 1)]), builder.elementwise("Where", inside, cells, builder.size(x.size))
    inputs = flat, builder.reshape(cells, (cells.size, 1)), builder.reshape(updates, (cells.size,))
    return builder.reshape(
        builder.slice(builder.emit("ScatterND", inputs, flat.shape, reduction=reduction), 0, 0, x.size), x.shape
    )


@lowers(*_SCATTERS)
def _scatter(
    builder: JaxprBuilder, eq: Equation, x: TracedValue, indices: TracedValue, updates: TracedValue
) -> TracedValue:
    numbers = eq.params["dimension_numbers"]
    shared = numbers.operand_batching_dims
    starts = _starts(
        builder, indices, numbers.scatter_dims_to_operand_dims, shared, numbers.scatter_indices_batching_dims
    )
    kept = tuple(axis for axis in range(x.ndim) if axis not in (*numbers.inserted_window_dims, *shared))
    extents = {axis: updates.shape[place] for axis, place in zip(kept, numbers.update_window_dims)}
    windows = _Boxes(indices.shape[:-1], starts, tuple(extents.get(axis, 1) for axis in range(x.ndim)), kept)
    updates = builder.transpose(updates, _interleaved(updates.ndim, numbers.update_window_dims))
    updates = builder.elementwise("Neg", updates) if eq.primitive.endswith("sub") else updates
    return _write(builder, x, windows, updates, _SCATTERS[eq.primitive], eq.params["mode"] != Mode.CLIP)


@lowers("dynamic_slice")
def _dynamic_slice(builder: JaxprBuilder, eq: Equation, x: TracedValue, *starts: TracedValue) -> TracedValue:
    return _box(builder, x, {axis: builder.cast(start, INT) for axis, start in enumerate(starts)}, eq.shape)


@lowers("dynamic_update_slice")
def _dynamic_update(
    builder: JaxprBuilder, eq: Equation, x: TracedValue, update: TracedValue, *starts: TracedValue
) -> TracedValue:
    inside = builder.literal(True)
    for axis, (length, size) in enumerate(zip(x.shape, update.shape)):
        if size != length:
            places = builder.elementwise(
                "Sub", builder.count(length), _clamped(builder, builder.cast(starts[axis], INT), length - size)
            )
            update = _take(builder, update, _clamped(builder, places, size - 1), axis)
            covered = builder.reshape(_in_range(builder, places, size - 1), with_axis((1,) * x.ndim, axis, length))
            inside = builder.elementwise("And", inside, covered)
    return builder.elementwise("Where", inside, update, x)
