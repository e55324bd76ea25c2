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


def _clamped(at: JaxprBuilder, index: TracedValue, last: Dim) -> TracedValue:
    return at.elementwise("Minimum", at.elementwise("Maximum", index, 0), at.size(last))


def _in_range(at: JaxprBuilder, index: TracedValue, last: Dim) -> TracedValue:
    return at.elementwise("Equal", index, _clamped(at, index, last), to=BOOL)


def _take(at: JaxprBuilder, x: TracedValue, index: TracedValue, axis: int) -> TracedValue:
    return at.emit("Gather", [x, index], with_axis(x.shape, axis, *index.shape), axis=axis)


def _coordinate(at: JaxprBuilder, indices: TracedValue, position: int) -> TracedValue:
    node = at.made_by(indices, "Concat")
    if node and node.attrs["axis"] == indices.ndim - 1 and len(node.inputs) == indices.shape[-1]:
        part = at.values[node.inputs[position]]
    else:
        part = at.slice(indices, indices.ndim - 1, position, position + 1)
    return at.cast(at.reshape(part, indices.shape[:-1]), INT)


def _starts(
    at: JaxprBuilder, indices: TracedValue, axes: Ints, shared: Ints, shared_in_indices: Ints
) -> dict[int, TracedValue]:
    starts = {int(axis): _coordinate(at, indices, position) for position, axis in enumerate(axes)}
    return starts | {
        int(axis): at.count(indices.shape[place], place, indices.ndim - 1)
        for axis, place in zip(shared, shared_in_indices)
    }


def _cells(at: JaxprBuilder, x: TracedValue, windows: _Boxes) -> TracedValue:
    """Where each cell of each box lies in the flattened operand, as [*batch, *kept sizes]. Boxes are moved inside it."""
    rank = len(windows.batch) + len(windows.kept)
    steps = [
        (
            axis,
            at.reshape(
                _clamped(at, start, x.shape[axis] - windows.sizes[axis]), start.shape + (1,) * len(windows.kept)
            ),
        )
        for axis, start in windows.starts.items()
    ]
    steps += [
        (axis, at.count(windows.sizes[axis], place, rank))
        for place, axis in enumerate(windows.kept, len(windows.batch))
    ]
    terms = (at.elementwise("Mul", step, at.size(math.prod(x.shape[axis + 1 :]))) for axis, step in steps)
    cells = functools.reduce(functools.partial(at.elementwise, "Add"), terms, at.size(0))
    return at.expand(cells, (*windows.batch, *(windows.sizes[axis] for axis in windows.kept)))


def _inside(at: JaxprBuilder, x: TracedValue, windows: _Boxes) -> TracedValue:
    """Whether each box lies within the operand, in a shape that broadcasts against its cells."""
    tests = (_in_range(at, start, x.shape[axis] - windows.sizes[axis]) for axis, start in windows.starts.items())
    inside = functools.reduce(functools.partial(at.elementwise, "And"), tests, at.literal(True))
    return at.reshape(inside, inside.shape + (1,) * len(windows.kept))


def _before_wrapping(at: JaxprBuilder, index: TracedValue, length: Dim) -> TracedValue:
    """`i` for `where(i < 0, i + length, i)`, since Gather counts from the end by itself."""
    match at.operands(at.unshaped(index), "Where"):
        case [negative, wrapped, plain]:
            for value, op, number in ((negative, "Less", 0), (wrapped, "Add", length)):
                operands = at.operands(value, op)
                if not operands or operands[0] != plain or at.scalar(operands[1]) != number:
                    return index
            return at.reshape(plain, index.shape)
    return index


def _rows(at: JaxprBuilder, x: TracedValue, windows: _Boxes, mode: Any, fill: Any) -> TracedValue | None:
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
    index = at.expand(windows.starts[axis], windows.batch)
    plain = _before_wrapping(at, index, x.shape[axis])
    # JAX clamps a bad index, but one that is an input, such as a token id, is better reported.
    is_input = at.unshaped(plain).name not in at.producers and plain.name in at.on_data and plain != index
    index = plain if fills or is_input else _clamped(at, index, x.shape[axis] - 1)
    y = _take(at, x, index, axis)
    y = at.transpose(y, (*range(axis, axis + depth), *range(axis), *range(axis + depth, y.ndim)))
    return at.reshape(y, (*windows.batch, *(windows.sizes[axis] for axis in windows.kept)))


def _box(at: JaxprBuilder, x: TracedValue, starts: dict[int, TracedValue], sizes: Shape) -> TracedValue:
    for axis, size in enumerate(sizes):
        if size != x.shape[axis]:
            start = _clamped(at, starts.get(axis, at.size(0)), x.shape[axis] - size)
            if (first := at.scalar(start)) is not None:
                x = at.slice(x, axis, first, first + size)
            else:
                x = _take(at, x, at.elementwise("Add", at.count(size), start), axis)
    return x


def _interleaved(rank: int, window_axes: Sequence[int]) -> Ints:
    """The axes of a gather's result or a scatter's updates, with those of the batch first."""
    return (*(axis for axis in range(rank) if axis not in window_axes), *map(int, window_axes))


@lowers("gather")
def _gather(at: JaxprBuilder, eq: Equation, x: TracedValue, indices: TracedValue) -> TracedValue:
    numbers, mode, fill = eq.params["dimension_numbers"], eq.params["mode"], eq.params["fill_value"]
    shared = numbers.operand_batching_dims
    starts = _starts(at, indices, numbers.start_index_map, shared, numbers.start_indices_batching_dims)
    kept = tuple(axis for axis in range(x.ndim) if axis not in (*numbers.collapsed_slice_dims, *shared))
    windows = _Boxes(indices.shape[:-1], starts, dims.normalized(eq.params["slice_sizes"]), kept)
    if not windows.batch and mode != Mode.FILL_OR_DROP:
        return at.reshape(_box(at, x, starts, windows.sizes), eq.shape)
    y = None if shared else _rows(at, x, windows, mode, fill)
    if y is None:
        y = _take(at, at.reshape(x, (x.size,)), _cells(at, x, windows), 0)
        if mode == Mode.FILL_OR_DROP:
            y = at.elementwise("Where", _inside(at, x, windows), y, at.literal(fill, x.dtype))
    return at.transpose(y, inverse(_interleaved(y.ndim, numbers.offset_dims)))


def _write(
    at: JaxprBuilder, x: TracedValue, windows: _Boxes, updates: TracedValue, reduction: str, drops: bool
) -> TracedValue:
    flat, cells = at.reshape(x, (x.size,)), _cells(at, x, windows)
    if drops and at.scalar(inside := _inside(at, x, windows)) is not True:
        # What falls outside goes to a spare cell: other runtimes refuse an index that is out of range.
        flat, cells = at.pad(flat, [(0, 1)]), at.elementwise("Where", inside, cells, at.size(x.size))
    inputs = flat, at.reshape(cells, (cells.size, 1)), at.reshape(updates, (cells.size,))
    return at.reshape(at.slice(at.emit("ScatterND", inputs, flat.shape, reduction=reduction), 0, 0, x.size), x.shape)


@lowers(*_SCATTERS)
def _scatter(at: JaxprBuilder, eq: Equation, x: TracedValue, indices: TracedValue, updates: TracedValue) -> TracedValue:
    numbers = eq.params["dimension_numbers"]
    shared = numbers.operand_batching_dims
    starts = _starts(at, indices, numbers.scatter_dims_to_operand_dims, shared, numbers.scatter_indices_batching_dims)
    kept = tuple(axis for axis in range(x.ndim) if axis not in (*numbers.inserted_window_dims, *shared))
    extents = {axis: updates.shape[place] for axis, place in zip(kept, numbers.update_window_dims)}
    windows = _Boxes(indices.shape[:-1], starts, tuple(extents.get(axis, 1) for axis in range(x.ndim)), kept)
    updates = at.transpose(updates, _interleaved(updates.ndim, numbers.update_window_dims))
    updates = at.elementwise("Neg", updates) if eq.primitive.endswith("sub") else updates
    return _write(at, x, windows, updates, _SCATTERS[eq.primitive], eq.params["mode"] != Mode.CLIP)


@lowers("dynamic_slice")
def _dynamic_slice(at: JaxprBuilder, eq: Equation, x: TracedValue, *starts: TracedValue) -> TracedValue:
    return _box(at, x, {axis: at.cast(start, INT) for axis, start in enumerate(starts)}, eq.shape)


@lowers("dynamic_update_slice")
def _dynamic_update(
    at: JaxprBuilder, eq: Equation, x: TracedValue, update: TracedValue, *starts: TracedValue
) -> TracedValue:
    inside = at.literal(True)
    for axis, (length, size) in enumerate(zip(x.shape, update.shape)):
        if size != length:
            places = at.elementwise("Sub", at.count(length), _clamped(at, at.cast(starts[axis], INT), length - size))
            update = _take(at, update, _clamped(at, places, size - 1), axis)
            covered = at.reshape(_in_range(at, places, size - 1), with_axis((1,) * x.ndim, axis, length))
            inside = at.elementwise("And", inside, covered)
    return at.elementwise("Where", inside, update, x)
