"""Layers that read shapes, and that rearrange or pick elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mstrain.formats.coreml.network import CoreMLBuilder
from mstrain.formats.coreml.table import require, writes
from mstrain.formats.decompositions.edges import FAR, fixed_widths, pad_places
from mstrain.graph import Node, Ref
from mstrain.graph.enums import PadMode
from mstrain.ops import OPS, attributes
from mstrain.ops.shapes import as_ints, transpose_perm
from mstrain.passes.analysis.sizes import Sizes


def border(pads: Sequence[Sequence[int]]) -> dict[str, Any]:
    """A `BorderAmounts` for height and width."""
    return {"borderAmounts": [{"startEdgeSize": before, "endEdgeSize": after} for before, after in pads]}


def sliced(builder: CoreMLBuilder, x: str, slices: Sequence[slice]) -> str:
    """`x[*slices]`, with a slice for each axis."""
    if all(part in (slice(None), slice(None, None, 1)) for part in slices):
        return x
    return builder.add(
        "sliceStatic",
        x,
        beginIds=[part.start or 0 for part in slices],
        beginMasks=[part.start is None for part in slices],
        endIds=[part.stop or 0 for part in slices],
        endMasks=[part.stop is None for part in slices],
        strides=[part.step or 1 for part in slices],
    )


def _blob(builder: CoreMLBuilder, key: str) -> str:
    value = builder.attrs[key]
    return value.name if isinstance(value, Ref) else builder.constant(np.ravel(value))


def _element(builder: CoreMLBuilder, vector: str, index: int) -> str:
    return sliced(builder, vector, [slice(index, index + 1)])


def _length(builder: CoreMLBuilder, x: str, axis: int) -> str:
    return _element(builder, builder.add("getShape", x), axis)


def _wrapped(builder: CoreMLBuilder, indices: str, length: str) -> str:
    """`indices` with the negative ones counted from `length`."""
    is_negative = builder.add("lessThan", indices, alpha=0.0)
    return builder.binary("add", indices, builder.binary("multiply", is_negative, length))


def _between(builder: CoreMLBuilder, x: str, axis: int, start: str, end: str, step: int = 1) -> str:
    """A slice whose bounds are blobs, and lie within the axis."""
    return builder.add("gather", x, builder.add("rangeDynamic", end, start, stepSizeValue=step), axis=axis)


@writes("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(builder: CoreMLBuilder, x: str) -> str:
    op, shape = builder.node.op, builder.result_shape
    if op == "Flatten" and builder.shape(x) and builder.fixed("axis")[0] < len(builder.shape(x)):
        return builder.add("flattenTo2D", x, axis=builder.fixed("axis")[0])
    if op == "Unsqueeze" and builder.shape(x):
        return builder.add("expandDims", x, axes=as_ints(builder.fixed("axes")[0]))
    if shape.count(None) < 2:
        return builder.reshape(x, shape)
    source = builder.graph.producers.get(builder.node.refs[0]) if builder.node.refs else None
    if op == "Reshape" and source and source.op == "Shape":
        return builder.add("reshapeLike", x, source.inputs[0])
    if op == "Squeeze":
        units = [axis for axis, size in enumerate(builder.shape(x)) if size == 1]
        return builder.add("squeeze", x, axes=axes) if (axes := as_ints(builder.fixed("axes")[0]) or units) else x
    target, rank = _blob(builder, "shape"), len(builder.shape(x))
    copies = builder.numbers("shape") if builder.attrs["copy_zeros"] else ()
    if not all(size == -1 or builder.is_at_least(size, 1) for size in copies):
        places = builder.constant(np.arange(len(shape)).clip(max=rank - 1))
        own = builder.add("gather", builder.add("getShape", x), places, axis=0)
        target = builder.add("whereBroadcastable", builder.add("equal", target, alpha=0.0), own, target)
    return builder.add("reshapeDynamic", x, target)


@writes("Transpose")
def _transpose(builder: CoreMLBuilder, x: str) -> str:
    builder.fixed("perm")
    return builder.transpose(x, transpose_perm(builder.attrs, len(builder.shape(x))))


@writes("Concat")
def _concat(builder: CoreMLBuilder, *parts: str) -> str:
    return builder.add("concatND", *parts, axis=builder.fixed("axis")[0]) if parts[1:] else parts[0]


@writes("Split")
def _split(builder: CoreMLBuilder, x: str) -> str | Sequence[str]:
    axis, sizes = builder.fixed("axis", "sizes")
    length = builder.shape(x)[axis]
    require(length, "splitting a dynamic dimension")
    sizes = sizes or [len(part) for part in OPS["Split"](np.empty(length or 0), axis=0, count=builder.attrs["count"])]
    require(all(sizes), "empty tensors")
    if len(sizes) == 1:
        return x
    return builder.add_many("splitND", len(sizes), x, axis=axis, numSplits=len(sizes), splitSizes=sizes)


@writes("Slice")
def _slice(builder: CoreMLBuilder, x: str) -> str:
    shape, (axes, steps) = builder.shape(x), builder.fixed("axes", "steps")
    starts, ends = as_ints(builder.numbers("starts")), as_ints(builder.numbers("ends"))
    varies = any(isinstance(builder.attrs[key], Ref) for key in ("starts", "ends"))
    slices = [slice(None)] * len(shape)
    for index, (axis, step) in enumerate(zip(as_ints(axes) or range(len(starts)), as_ints(steps) or [1] * len(starts))):
        start, end, length = starts[index], ends[index], shape[axis]
        if varies:
            x = _computed_slice(builder, x, axis, index, step)
        elif length:
            start, end, _ = slice(start, end, step).indices(length)
            slices[axis] = slice(start, end if end >= 0 else None, step)
        else:
            slices[axis] = slice(None if abs(start) > FAR else start, None if abs(end) > FAR else end, step)
    return sliced(builder, x, slices)


def _computed_slice(builder: CoreMLBuilder, x: str, axis: int, index: int, step: int) -> str:
    require(step > 0, "a backward slice whose bounds vary with the input")
    length = _length(builder, x, axis % len(builder.result_shape))

    def bound(key: str) -> str:
        number = as_ints(builder.numbers(key))[index]
        if isinstance(number, int) and number > FAR:
            return length
        given = _element(builder, _blob(builder, key), index)
        counted = _wrapped(builder, given, length)
        return builder.binary("min", builder.binary("max", counted, 0.0), length)

    return _between(builder, x, axis, bound("starts"), bound("ends"), step)


def _has_pad_layer(node: Node, sizes: Sizes) -> bool:
    """Core ML repeats cells only along the last two axes, and does not crop."""
    attrs, rank = attributes(node), sizes[node.inputs[0]].ndim
    if node.refs:
        return attrs["mode"] == PadMode.CONSTANT
    widths = fixed_widths(node, rank)
    repeats = attrs["mode"] in (PadMode.REFLECT, PadMode.EDGE) and rank > 1 and not widths[:-2].any()
    return bool(widths.min() >= 0) and (attrs["mode"] == PadMode.CONSTANT or repeats)


@writes("Pad", when=_has_pad_layer)
def _pad(builder: CoreMLBuilder, x: str, value: str = "") -> str:
    if builder.node.refs:
        return _computed_pad(builder, x, value)
    widths, mode = fixed_widths(builder.node, len(builder.shape(x))), builder.attrs["mode"]
    if mode == PadMode.CONSTANT:
        return builder.add("constantPad", x, padAmounts=widths.ravel().tolist(), value=_fill_value(builder, value))
    how: dict[str, Any] = {"reflection" if mode == PadMode.REFLECT else "replication": {}}
    return builder.add("padding", x, paddingAmounts=border(widths[-2:].tolist()), **how)


def _computed_pad(builder: CoreMLBuilder, x: str, value: str) -> str:
    rank, (axes,) = len(builder.shape(x)), builder.fixed("axes")
    pads = builder.add("concatND", _blob(builder, "pads"), builder.constant([0]), axis=0)
    amounts = builder.add("gather", pads, builder.constant(np.ravel(pad_places(axes, rank))), axis=0)
    widths = (*builder.numbers("pads"), 0)
    sides = enumerate(pad_places(axes, rank))
    cropped = [axis for axis, places in sides if not all(builder.is_at_least(widths[place], 0) for place in places)]
    added = builder.binary("max", amounts, 0.0) if cropped else amounts
    y = builder.add("constantPad", x, added, value=_fill_value(builder, value))
    for axis in cropped:
        before, after = (builder.binary("min", _element(builder, amounts, 2 * axis + side), 0.0) for side in (0, 1))
        end = builder.binary("add", _length(builder, y, axis), after)
        y = _between(builder, y, axis, builder.binary("multiply", before, -1.0), end)
    return y


def _fill_value(builder: CoreMLBuilder, value: str) -> float:
    return builder.floats(value, "a fill value").item() if value else 0.0


def _spread(builder: CoreMLBuilder, x: str, shape: str) -> str:
    return builder.binary("multiply", x, builder.add("fillDynamic", shape, value=1.0))


@writes("Expand")
def _expand(builder: CoreMLBuilder, x: str) -> str:
    if None in builder.result_shape or not builder.result_shape:
        return _spread(builder, x, _blob(builder, "shape")) if builder.result_shape else x
    return builder.add("broadcastToStatic", x, targetShape=builder.result_shape)


@writes("Tile")
def _tile(builder: CoreMLBuilder, x: str) -> str:
    rank, repeats = len(builder.result_shape), builder.attrs["repeats"]
    if not isinstance(repeats, Ref):
        return builder.add("tile", builder.with_rank(x, rank), reps=as_ints(repeats))
    if all(1 in pair for pair in zip(builder.shape(x)[::-1], builder.numbers("repeats")[::-1])):
        return _spread(builder, x, repeats.name)
    return builder.add("tile", builder.with_rank(x, rank), repeats.name)


@writes("Range")
def _range(builder: CoreMLBuilder) -> str:
    return builder.add("rangeDynamic", *(_blob(builder, key) for key in ("limit", "start", "delta")))


@writes("Gather")
def _gather(builder: CoreMLBuilder, table: str, indices: str) -> str:
    (axis,) = builder.fixed("axis")
    y = builder.add("gather", table, indices, axis=axis)
    return y if builder.shape(indices) or not builder.result_shape else builder.add("squeeze", y, axes=[axis])


@writes("GatherElements")
def _gather_elements(builder: CoreMLBuilder, x: str, indices: str) -> str:
    axis = builder.attrs["axis"] % len(builder.shape(x))
    # The indices may cover only a part of the other axes, which Core ML does not allow.
    for other, (size, covered) in enumerate(zip(builder.dims(x), builder.dims(indices))):
        if other != axis and size != covered:
            x = _between(builder, x, other, builder.constant(0), _length(builder, indices, other))
    return builder.add("gatherAlongAxis", x, indices, axis=axis)


@writes("GatherND")
def _gather_nd(builder: CoreMLBuilder, x: str, indices: str) -> str:
    require(not builder.attrs["batch_dims"] and builder.result_shape, "gathering with batch axes, or of one element")
    require(builder.shape(indices)[-1], "indices of a length that varies")
    sizes = sliced(builder, builder.add("getShape", x), [slice(None, builder.shape(indices)[-1])])
    wrapped = _wrapped(builder, indices, sizes)
    return builder.add("gatherND", x, wrapped)
