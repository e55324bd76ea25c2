"""Layers that read shapes, and that rearrange or pick elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mstrain.formats.coreml.network import LayerWriter, require, writes
from mstrain.formats.decompositions.edges import FAR, pad_places
from mstrain.graph import Ref
from mstrain.graph.enums import PadMode
from mstrain.ops import OPS
from mstrain.ops.shapes import as_ints, transpose_perm


def border(pads: Sequence[Sequence[int]]) -> dict[str, Any]:
    """A `BorderAmounts` for height and width."""
    return {"borderAmounts": [{"startEdgeSize": before, "endEdgeSize": after} for before, after in pads]}


def sliced(net: LayerWriter, x: str, slices: Sequence[slice]) -> str:
    """`x[*slices]`, with a slice for each axis."""
    if all(part in (slice(None), slice(None, None, 1)) for part in slices):
        return x
    return net.add(
        "sliceStatic",
        x,
        beginIds=[part.start or 0 for part in slices],
        beginMasks=[part.start is None for part in slices],
        endIds=[part.stop or 0 for part in slices],
        endMasks=[part.stop is None for part in slices],
        strides=[part.step or 1 for part in slices],
    )


def _blob(net: LayerWriter, key: str) -> str:
    value = net.attrs[key]
    return value.name if isinstance(value, Ref) else net.constant(np.ravel(value))


def _element(net: LayerWriter, vector: str, index: int) -> str:
    return sliced(net, vector, [slice(index, index + 1)])


def _length(net: LayerWriter, x: str, axis: int) -> str:
    return _element(net, net.add("getShape", x), axis)


def _between(net: LayerWriter, x: str, axis: int, start: str, end: str, step: int = 1) -> str:
    """A slice whose bounds are blobs, and lie within the axis."""
    return net.add("gather", x, net.add("rangeDynamic", end, start, stepSizeValue=step), axis=axis)


@writes("Shape")
def _shape(net: LayerWriter, x: str) -> str:
    return net.add("getShape", x)


@writes("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(net: LayerWriter, x: str) -> str:
    op, shape = net.node.op, net.result_shape
    if op == "Flatten" and net.shape(x) and net.fixed("axis")[0] < len(net.shape(x)):
        return net.add("flattenTo2D", x, axis=net.fixed("axis")[0])
    if op == "Unsqueeze" and net.shape(x):
        return net.add("expandDims", x, axes=as_ints(net.fixed("axes")[0]))
    if shape.count(None) < 2:
        return net.reshape(x, shape)
    if op == "Squeeze":
        units = [axis for axis, size in enumerate(net.shape(x)) if size == 1]
        return net.add("squeeze", x, axes=axes) if (axes := as_ints(net.fixed("axes")[0]) or units) else x
    target, rank = _blob(net, "shape"), len(net.shape(x))
    if net.attrs["copy_zeros"] and not all(size == -1 or net.is_at_least(size, 1) for size in net.numbers("shape")):
        own = net.add("gather", net.add("getShape", x), net.constant(np.arange(len(shape)).clip(max=rank - 1)), axis=0)
        target = net.add("whereBroadcastable", net.add("equal", target, alpha=0.0), own, target)
    return net.add("reshapeDynamic", x, target)


@writes("Transpose")
def _transpose(net: LayerWriter, x: str) -> str:
    net.fixed("perm")
    return net.transpose(x, transpose_perm(net.attrs, len(net.shape(x))))


@writes("Concat")
def _concat(net: LayerWriter, *parts: str) -> str:
    return net.add("concatND", *parts, axis=net.fixed("axis")[0]) if parts[1:] else parts[0]


@writes("Split")
def _split(net: LayerWriter, x: str) -> str | Sequence[str]:
    axis, sizes = net.fixed("axis", "sizes")
    length = net.shape(x)[axis]
    require(length, "splitting a dynamic dimension")
    sizes = sizes or [len(part) for part in OPS["Split"](np.empty(length or 0), axis=0, count=net.attrs["count"])]
    require(all(sizes), "empty tensors")
    return net.add_many("splitND", len(sizes), x, axis=axis, numSplits=len(sizes), splitSizes=sizes) if sizes[1:] else x


@writes("Slice")
def _slice(net: LayerWriter, x: str) -> str:
    shape, (axes, steps) = net.shape(x), net.fixed("axes", "steps")
    starts, ends = as_ints(net.numbers("starts")), as_ints(net.numbers("ends"))
    varies = any(isinstance(net.attrs[key], Ref) for key in ("starts", "ends"))
    slices = [slice(None)] * len(shape)
    for index, (axis, step) in enumerate(zip(as_ints(axes) or range(len(starts)), as_ints(steps) or [1] * len(starts))):
        start, end, length = starts[index], ends[index], shape[axis]
        if varies:
            x = _computed_slice(net, x, axis, index, step)
        elif length:
            start, end, _ = slice(start, end, step).indices(length)
            slices[axis] = slice(start, end if end >= 0 else None, step)
        else:
            slices[axis] = slice(None if abs(start) > FAR else start, None if abs(end) > FAR else end, step)
    return sliced(net, x, slices)


def _computed_slice(net: LayerWriter, x: str, axis: int, index: int, step: int) -> str:
    require(step > 0, "a backward slice whose bounds vary with the input")
    length = _length(net, x, axis % len(net.result_shape))

    def bound(key: str) -> str:
        number = as_ints(net.numbers(key))[index]
        if isinstance(number, int) and number > FAR:
            return length
        given = _element(net, _blob(net, key), index)
        counted = net.binary("add", given, net.binary("multiply", net.add("lessThan", given, alpha=0.0), length))
        return net.binary("min", net.binary("max", counted, 0.0), length)

    return _between(net, x, axis, bound("starts"), bound("ends"), step)


@writes("Pad")
def _pad(net: LayerWriter, x: str, value: str = "") -> str:
    if isinstance(net.attrs["pads"], Ref):
        return _computed_pad(net, x, value)
    rank, (pads, axes, mode) = len(net.shape(x)), net.fixed("pads", "axes", "mode")
    widths = np.take((*pads, 0), pad_places(axes, rank)).tolist()
    kept = [slice(-before if before < 0 else None, after if after < 0 else None) for before, after in widths]
    require(all(size is None or range(size)[part] for size, part in zip(net.shape(x), kept)), "cropping a whole axis")
    y, widths = sliced(net, x, kept), [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode == PadMode.CONSTANT:
        return net.add("constantPad", y, padAmounts=np.ravel(widths).tolist(), value=_fill_value(net, value))
    if mode in (PadMode.REFLECT, PadMode.EDGE) and rank > 1 and not np.any(widths[:-2]):
        how: dict[str, Any] = {"reflection" if mode == PadMode.REFLECT else "replication": {}}
        return net.add("padding", y, paddingAmounts=border(widths[-2:]), **how)
    for axis, (length, width) in enumerate(zip(net.shape(x), widths)):
        if any(width):
            require(length, f"{mode} padding of a dynamic dimension")
            cells = np.arange(len(range(length or 0)[kept[axis]]))
            y = net.add("gather", y, net.constant(np.pad(cells, width, mode)), axis=axis)
    return y


def _computed_pad(net: LayerWriter, x: str, value: str) -> str:
    rank, (axes, mode) = len(net.shape(x)), net.fixed("axes", "mode")
    require(mode == PadMode.CONSTANT, f"{mode} pads that vary with the input")
    pads = net.add("concatND", _blob(net, "pads"), net.constant([0]), axis=0)
    amounts = net.add("gather", pads, net.constant(np.ravel(pad_places(axes, rank))), axis=0)
    widths = (*net.numbers("pads"), 0)
    sides = enumerate(pad_places(axes, rank))
    cropped = [axis for axis, places in sides if not all(net.is_at_least(widths[place], 0) for place in places)]
    y = net.add(
        "constantPad", x, net.binary("max", amounts, 0.0) if cropped else amounts, value=_fill_value(net, value)
    )
    for axis in cropped:
        before, after = (net.binary("min", _element(net, amounts, 2 * axis + side), 0.0) for side in (0, 1))
        y = _between(
            net, y, axis, net.binary("multiply", before, -1.0), net.binary("add", _length(net, y, axis), after)
        )
    return y


def _fill_value(net: LayerWriter, value: str) -> float:
    return net.floats(value, "a fill value").item() if value else 0.0


def _spread(net: LayerWriter, x: str, shape: str) -> str:
    return net.binary("multiply", x, net.add("fillDynamic", shape, value=1.0))


@writes("Expand")
def _expand(net: LayerWriter, x: str) -> str:
    if None in net.result_shape or not net.result_shape:
        return _spread(net, x, _blob(net, "shape")) if net.result_shape else x
    return net.add("broadcastToStatic", x, targetShape=net.result_shape)


@writes("Tile")
def _tile(net: LayerWriter, x: str) -> str:
    rank, repeats = len(net.result_shape), net.attrs["repeats"]
    if not isinstance(repeats, Ref):
        return net.add("tile", net.with_rank(x, rank), reps=as_ints(repeats))
    if all(1 in pair for pair in zip(net.shape(x)[::-1], net.numbers("repeats")[::-1])):
        return _spread(net, x, repeats.name)
    return net.add("tile", net.with_rank(x, rank), repeats.name)


@writes("Range")
def _range(net: LayerWriter) -> str:
    return net.add("rangeDynamic", *(_blob(net, key) for key in ("limit", "start", "delta")))


@writes("Gather")
def _gather(net: LayerWriter, table: str, indices: str) -> str:
    (axis,) = net.fixed("axis")
    y = net.add("gather", table, indices, axis=axis)
    return y if net.shape(indices) or not net.result_shape else net.add("squeeze", y, axes=[axis])


@writes("GatherElements")
def _gather_elements(net: LayerWriter, x: str, indices: str) -> str:
    axis = net.attrs["axis"] % len(net.shape(x))
    # The indices may cover only a part of the other axes, which Core ML does not allow.
    for other, (size, covered) in enumerate(zip(net.dims(x), net.dims(indices))):
        if other != axis and size != covered:
            x = _between(net, x, other, net.constant(0), _length(net, indices, other))
    return net.add("gatherAlongAxis", x, indices, axis=axis)


@writes("GatherND")
def _gather_nd(net: LayerWriter, x: str, indices: str) -> str:
    require(not net.attrs["batch_dims"] and net.result_shape, "gathering with batch axes, or of one element")
    require(net.shape(indices)[-1], "indices of a length that varies")
    sizes = sliced(net, net.add("getShape", x), [slice(None, net.shape(indices)[-1])])
    wrapped = net.binary("add", indices, net.binary("multiply", net.add("lessThan", indices, alpha=0.0), sizes))
    return net.add("gatherND", x, wrapped)


@writes("OneHot")
def _one_hot(net: LayerWriter, indices: str, off: str, on: str) -> str:
    rank, (depth, axis) = len(net.result_shape), net.fixed("depth", "axis")
    classes = np.arange(depth).reshape(-1, *(1,) * (rank - 1 - axis % rank))
    spread = net.add("expandDims", indices, axes=[axis]) if rank > 1 else indices
    hits = (net.add("equal", spread, net.constant(classes - shift)) for shift in (0, depth))
    return net.add("whereBroadcastable", net.add("logicalOr", *hits), on, off)
