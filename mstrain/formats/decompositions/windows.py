"""Pools as slices, and convolutions as ones that have two space axes and no unusual pads."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mstrain.formats.decompositions.builder import SymbolicBuilder, Unwritable, Values, decomposes
from mstrain.formats.decompositions.edges import END
from mstrain.graph import Node, Ref
from mstrain.graph.enums import Layout, Padding, Rounding
from mstrain.graph.windows import Geometry, Ints, Pads, geometry
from mstrain.ops import attributes
from mstrain.ops.images.convolution import transposed_pads
from mstrain.passes.analysis.sizes import Sizes

Shape = Sequence[int | None]

LOWEST = float(np.finfo(np.float32).min)
"""What to pad with before taking maxima."""
_ANY_LENGTH = 2**20
_MOST_TAPS = 1024


def path_of(sizes: Shape, window: Sequence[int], attrs: Mapping[str, Any]) -> Geometry:
    """The path of a node's window. Along a dynamic dimension only what the attributes spell out is of use."""
    given = {key: attrs[key] for key in ("strides", "pads", "dilations", "rounding") if key in attrs}
    return geometry([size or _ANY_LENGTH for size in sizes], window, **given)


def flat_pads(pads: Pads) -> Ints:
    """A window's pads in the order of a Pad."""
    return tuple(int(pair[side]) for side in (0, 1) for pair in pads)


def crops_of(attrs: Mapping[str, Any], window: Sequence[Any]) -> Pads:
    """The pads of a ConvTranspose as numbers. Those of SAME are the same at every size."""
    ones = (1,) * len(window)
    taps = zip(window, attrs["dilations"] or ones, attrs["output_pads"] or (0,) * len(window))
    spans = [(count - 1) * dilation + 1 + extra for count, dilation, extra in taps]
    return transposed_pads(attrs["pads"], ones, attrs["strides"] or ones, spans)


def transposed_crops(node: Node, sizes: Sizes) -> Pads:
    shape, start = sizes[node.inputs[1]].shape, attributes(node)["filter_layout"].index("s")
    return crops_of(attributes(node), shape[start : start + len(shape) - 2])


@decomposes("Conv", "ConvTranspose")
def _convolution(builder: SymbolicBuilder, node: Node) -> Values:
    """The pads become a Pad: before a Conv, and after a ConvTranspose."""
    x, bias, attrs = node.inputs[0], node.input(2), builder.fixed_attrs(node)
    axes = tuple(_space_axes(node, builder.rank(x)))
    if len(axes) == 3 and node.op in builder.planar:
        return builder.in_floats(node) or _conv_by_planes(builder, node)
    if node.op == "ConvTranspose":
        extras = attrs["output_pads"] or (0,) * len(axes)
        crops = transposed_crops(node, builder.types)
        pads = flat_pads(tuple((-before, extra - after) for (before, after), extra in zip(crops, extras)))
    else:
        pads = () if isinstance(attrs["pads"], str) else flat_pads(attrs["pads"])
    if not any(pads) or (len(axes) > 3 and node.op in builder.planar):
        raise Unwritable(f"the format has no such convolution over {len(axes)} space axes")
    if node.op == "Conv":
        return builder.again(node, builder("Pad", x, pads=pads, axes=axes), *node.inputs[1:], pads=Padding.VALID)
    # The cells that the Pad adds need the bias too.
    adds_bias = bias and max(pads) > 0
    y = builder.again(node, *node.inputs[: 2 if adds_bias else 3], pads=Padding.VALID, output_pads=())[0]
    y = builder("Pad", y, pads=pads, axes=axes)
    return builder("BiasAdd", y, bias, layout=attrs["layout"]) if adds_bias else y


@decomposes("MaxPool", "AvgPool")
def _pool_by_slices(builder: SymbolicBuilder, node: Node) -> Values:
    if values := builder.in_floats(node):
        return values
    x, shape, attrs = node.inputs[0], builder.shape(node.inputs[0]), builder.fixed_attrs(node)
    axes = _space_axes(node, len(shape))
    path = path_of([shape[axis] for axis in axes], attrs["window"], attrs)
    for index, axis in enumerate(axes):
        _require_slices(shape[axis], path, index, attrs)
        taps = functools.partial(_taps, builder, path=path, index=index, is_fixed=shape[axis] is not None)
        if node.op == "MaxPool":
            x = _combined(builder, "Maximum", taps(_padded(builder, x, axis, path.reach[index], LOWEST), axis))
            continue
        counts = builder.literal(path.window[index])
        if any(path.reach[index]):
            counted = builder("Expand", 1.0, shape=Ref(builder.lengths(x, [axis])))
            counted = _padded(builder, counted, 0, path.pads[index], float(attrs["count_pads"]))
            counts = _combined(builder, "Add", taps(_padded(builder, counted, 0, (0, path.overhang[index])), 0))
            counts = builder("Maximum", counts, 1.0)
            counts = builder("Reshape", counts, shape=(-1, *(1,) * (len(shape) - axis - 1)))
        total = _combined(builder, "Add", taps(_padded(builder, x, axis, path.reach[index]), axis))
        x = builder("Div", total, counts)
    return x


def _conv_by_planes(builder: SymbolicBuilder, node: Node) -> Values:
    """A Conv or ConvTranspose over three axes, as a sum over the planes of its filter, with the depth in the batch."""
    shape, attrs = builder.shape(node.inputs[0]), attributes(node)
    depth_axis, filter_axis = _space_axes(node, len(shape))[0], attrs["filter_layout"].index("s")
    planar: dict[str, Any] = {key: value[1:] if isinstance(value, tuple) else value for key, value in attrs.items()}
    along_depth = {key: value[:1] if isinstance(value, tuple) else value for key, value in attrs.items()}
    depth, (window,) = shape[depth_axis], builder.sizes(node.inputs[1], [filter_axis])
    # A ConvTranspose slices nothing, so only the length of its window matters.
    path = path_of([depth], [window], along_depth) if node.op == "Conv" else path_of([None], [window], {})
    _require_slices(depth, path, 0, attrs)
    depth_second = (0, 1, 2, 3, 4) if depth_axis == 1 else (0, 2, 1, 3, 4)
    x = builder.transpose(node.inputs[0], depth_second)

    def convolved(volume: str, tap: int) -> str:
        planes = builder("Reshape", volume, shape=Ref(builder.joined(-1, builder.lengths(x, [2, 3, 4]))))
        plane_of_filter = builder("Gather", node.inputs[1], builder.literal(tap, np.int32), axis=filter_axis)
        return builder(node.op, planes, plane_of_filter, **planar)

    if node.op == "Conv":
        padded = _padded(builder, x, 1, path.pads[0])
        volumes = _taps(builder, padded, 1, path=path, index=0, is_fixed=depth is not None)
        parts = [convolved(volume, tap) for tap, volume in enumerate(volumes)]
        y = _combined(builder, "Add", parts)
    else:
        parts = [convolved(x, tap) for tap in range(window)]
        y = _overlaid(builder, parts, builder.lengths(x, [0, 1]), along_depth)
    y = builder(
        "Reshape", y, shape=Ref(builder.joined(builder.lengths(x, [0]), -1, builder.lengths(parts[0], [1, 2, 3])))
    )
    y = builder.transpose(y, depth_second)
    return builder("BiasAdd", y, node.inputs[2], layout=attrs["layout"]) if node.input(2) else y


def _overlaid(builder: SymbolicBuilder, parts: Sequence[str], batch_and_depth: str, attrs: Mapping[str, Any]) -> str:
    """[N, new depth, cells]: the sum of what each tap of a ConvTranspose gives for the planes, each at its place."""
    (stride,), (dilation,) = attrs["strides"] or (1,), attrs["dilations"] or (1,)
    (extra,) = attrs["output_pads"] or (0,)
    reach = (len(parts) - 1) * dilation
    placed = []
    for tap, part in enumerate(parts):
        rows = builder("Reshape", part, shape=Ref(builder.joined(batch_and_depth, 1, -1)))
        spaced = _padded(builder, rows, 2, (0, stride - 1))
        shape = builder.joined(builder.lengths(rows, [0]), -1, builder.lengths(rows, [3]))
        spaced = builder("Reshape", spaced, shape=Ref(shape))
        placed.append(_padded(builder, spaced, 1, (tap * dilation, reach - tap * dilation)))
    ((before, after),) = transposed_pads(attrs["pads"], (1,), (stride,), [reach + 1 + extra])
    return _padded(builder, _combined(builder, "Add", placed), 1, (-before, extra - after - (stride - 1)))


def _space_axes(node: Node, rank: int) -> range:
    return range(2, rank) if attributes(node)["layout"] == Layout.CHANNELS_FIRST else range(1, rank - 1)


def _require_slices(size: int | None, path: Geometry, index: int, attrs: Mapping[str, Any]) -> None:
    """The window must be short enough along its axis `index`, and its pads there the same at every size."""
    adapts = attrs["pads"] in (Padding.SAME, Padding.SAME_LOWER) or attrs.get("rounding") not in (None, Rounding.FLOOR)
    if path.window[index] > _MOST_TAPS or (size is None and path.strides[index] > 1 and adapts):
        raise Unwritable("the format lacks it, and its window is too long for slices or its pads follow a dynamic size")


def _taps(builder: SymbolicBuilder, padded: str, axis: int, *, path: Geometry, index: int, is_fixed: bool) -> list[str]:
    """For each cell of the window along `axis`, what it meets at all of the window's places."""
    stride, dilation = path.strides[index], path.dilations[index]
    reach = (path.window[index] - 1) * dilation
    taps = []
    for start in range(0, reach + 1, dilation):
        end = start + (path.out_sizes[index] - 1) * stride + 1 if is_fixed else start - reach or END
        taps.append(builder("Slice", padded, starts=(start,), ends=(end,), axes=(axis,), steps=(stride,)))
    return taps


def _padded(builder: SymbolicBuilder, x: str, axis: int, pads: tuple[int, int], value: float = 0.0) -> str:
    return builder("Pad", x, value, pads=pads, axes=(axis,)) if any(pads) else x


def _combined(builder: SymbolicBuilder, op: str, terms: Sequence[str]) -> str:
    return functools.reduce(functools.partial(builder, op), terms)
