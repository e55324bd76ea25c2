"""Dilated pools, and pools and convolutions over three space axes, as slices and two-dimensional convolutions."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mstrain.formats.decompositions.edges import END
from mstrain.graph import Builder, Node, Ref
from mstrain.graph.enums import Layout, Padding, Rounding
from mstrain.graph.windows import Geometry, geometry
from mstrain.ops import attributes
from mstrain.ops.images.convolution import transposed_pads

Shape = Sequence[int | None]

LOWEST = float(np.finfo(np.float32).min)
"""What to pad with before taking maxima."""
_ANY_LENGTH = 2**20
_MOST_TAPS = 1024


def path_of(sizes: Shape, window: Sequence[int], attrs: Mapping[str, Any]) -> Geometry:
    """The path of a node's window. Along a dynamic dimension only what the attributes spell out is of use."""
    given = {key: attrs[key] for key in ("strides", "pads", "dilations", "rounding") if key in attrs}
    return geometry([size or _ANY_LENGTH for size in sizes], window, **given)


def pool_by_slices(b: Builder, node: Node, shape: Shape) -> str | None:
    """A pool of floats of the given `shape`, axis by axis. None if its pads depend on a dynamic dimension."""
    x, attrs = node.inputs[0], attributes(node)
    axes = _space_axes(node, len(shape))
    path = path_of([shape[axis] for axis in axes], attrs["window"], attrs)
    if not all(_can_slice(shape[axis], path, index, attrs) for index, axis in enumerate(axes)):
        return None
    for index, axis in enumerate(axes):
        taps = functools.partial(_taps, b, path=path, index=index, is_fixed=shape[axis] is not None)
        if node.op == "MaxPool":
            x = _combined(b, "Maximum", taps(_padded(b, x, axis, path.reach[index], LOWEST), axis))
            continue
        counts = b.constant(np.float32(path.window[index]))
        if any(path.reach[index]):
            counted = b.add("Expand", b.constant(1.0), shape=_joined(b, _sizes(b, x, axis, axis + 1)))
            counted = _padded(b, counted, 0, path.pads[index], float(attrs["count_pads"]))
            counts = _combined(b, "Add", taps(_padded(b, counted, 0, (0, path.overhang[index])), 0))
            counts = b.add("Maximum", counts, b.constant(1.0))
            counts = b.add("Reshape", counts, shape=(-1, *(1,) * (len(shape) - axis - 1)))
        x = b.add("Div", _combined(b, "Add", taps(_padded(b, x, axis, path.reach[index]), axis)), counts)
    return x


def conv_by_planes(b: Builder, node: Node, shape: Shape, filter_shape: Shape) -> str | None:
    """A Conv or ConvTranspose over three axes, as a sum over the planes of its filter, with the depth in the batch.

    None if its pads depend on a dynamic dimension.
    """
    attrs = attributes(node)
    depth_axis, filter_axis = _space_axes(node, len(shape))[0], attrs["filter_layout"].index("s")
    planar: dict[str, Any] = {key: value[1:] if isinstance(value, tuple) else value for key, value in attrs.items()}
    along_depth = {key: value[:1] if isinstance(value, tuple) else value for key, value in attrs.items()}
    depth, window = shape[depth_axis], filter_shape[filter_axis]
    if window is None or window > _MOST_TAPS:
        return None
    if node.op == "Conv":
        path = path_of([depth], [window], along_depth)
        if not _can_slice(depth, path, 0, attrs):
            return None
    depth_second = (0, 1, 2, 3, 4) if depth_axis == 1 else (0, 2, 1, 3, 4)
    x = b.add("Transpose", node.inputs[0], perm=depth_second)

    def convolved(volume: str, tap: int) -> str:
        planes = b.add("Reshape", volume, shape=_joined(b, -1, _sizes(b, x, 2, 5)))
        return b.add(node.op, planes, b.add("Gather", node.inputs[1], b.constant(tap), axis=filter_axis), **planar)

    if node.op == "Conv":
        volumes = _taps(b, _padded(b, x, 1, path.pads[0]), 1, path=path, index=0, is_fixed=depth is not None)
        parts = [convolved(volume, tap) for tap, volume in enumerate(volumes)]
        y = _combined(b, "Add", parts)
    else:
        parts = [convolved(x, tap) for tap in range(window)]
        y = _overlaid(b, parts, _sizes(b, x, 0, 2), along_depth)
    y = b.add("Reshape", y, shape=_joined(b, _sizes(b, x, 0, 1), -1, _sizes(b, parts[0], 1, 4)))
    y = b.add("Transpose", y, perm=depth_second)
    return b.add("BiasAdd", y, node.inputs[2], layout=attrs["layout"]) if node.input(2) else y


def _overlaid(b: Builder, parts: Sequence[str], batch_and_depth: str, attrs: Mapping[str, Any]) -> str:
    """[N, new depth, cells]: the sum of what each tap of a ConvTranspose gives for the planes, each at its place."""
    (stride,), (dilation,), (extra,) = (
        attrs["strides"] or (1,),
        attrs["dilations"] or (1,),
        attrs["output_pads"] or (0,),
    )
    reach = (len(parts) - 1) * dilation
    placed = []
    for tap, part in enumerate(parts):
        rows = b.add("Reshape", part, shape=_joined(b, batch_and_depth, 1, -1))
        spaced = _padded(b, rows, 2, (0, stride - 1))
        spaced = b.add("Reshape", spaced, shape=_joined(b, _sizes(b, rows, 0, 1), -1, _sizes(b, rows, 3, 4)))
        placed.append(_padded(b, spaced, 1, (tap * dilation, reach - tap * dilation)))
    ((before, after),) = transposed_pads(attrs["pads"], (1,), (stride,), [reach + 1 + extra])
    return _padded(b, _combined(b, "Add", placed), 1, (-before, extra - after - (stride - 1)))


def _space_axes(node: Node, rank: int) -> range:
    return range(2, rank) if attributes(node)["layout"] == Layout.CHANNELS_FIRST else range(1, rank - 1)


def _can_slice(size: int | None, path: Geometry, index: int, attrs: Mapping[str, Any]) -> bool:
    """Whether the window is short enough along its axis `index`, and its pads there are the same at every size."""
    adapts = attrs["pads"] in (Padding.SAME, Padding.SAME_LOWER) or attrs.get("rounding") not in (None, Rounding.FLOOR)
    return path.window[index] <= _MOST_TAPS and (size is not None or path.strides[index] == 1 or not adapts)


def _taps(b: Builder, padded: str, axis: int, *, path: Geometry, index: int, is_fixed: bool) -> list[str]:
    """For each cell of the window along `axis`, what it meets at all of the window's places."""
    stride, dilation = path.strides[index], path.dilations[index]
    reach = (path.window[index] - 1) * dilation
    taps = []
    for start in range(0, reach + 1, dilation):
        end = start + (path.out_sizes[index] - 1) * stride + 1 if is_fixed else start - reach or END
        taps.append(b.add("Slice", padded, starts=(start,), ends=(end,), axes=(axis,), steps=(stride,)))
    return taps


def _padded(b: Builder, x: str, axis: int, pads: tuple[int, int], value: float = 0.0) -> str:
    return b.add("Pad", x, b.constant(np.float32(value)), pads=pads, axes=(axis,)) if any(pads) else x


def _combined(b: Builder, op: str, terms: Sequence[str]) -> str:
    return functools.reduce(functools.partial(b.add, op), terms)


def _sizes(b: Builder, x: str, start: int, end: int) -> str:
    return b.add("Slice", b.add("Shape", x), starts=(start,), ends=(end,))


def _joined(b: Builder, *sizes: str | int) -> Ref:
    """A shape from numbers and computed vectors."""
    return Ref(b.add("Concat", *(size if isinstance(size, str) else b.constant([size]) for size in sizes), axis=0))
