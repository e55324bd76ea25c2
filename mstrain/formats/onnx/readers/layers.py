"""Convolutions, pools and normalisations."""

from typing import Any

import numpy as np

from mstrain import checks
from mstrain.formats.onnx import names
from mstrain.formats.onnx.readers.arithmetic import divided_unless_by_zero, same_type
from mstrain.formats.onnx.readers.shapes import END, axes_from
from mstrain.formats.onnx.registry import declare_attributes, reader
from mstrain.formats.onnx.site import Site
from mstrain.graph import Ref
from mstrain.graph.enums import FilterLayout, Layout, Padding, Reduction, Rounding
from mstrain.graph.windows import Ints, Pads

IMAGES: dict[str, Any] = {"layout": Layout.CHANNELS_FIRST}
FILTERS: dict[str, Any] = IMAGES | {"filter_layout": FilterLayout.OIS}
WINDOW: dict[str, Any] = {"auto_pad": "NOTSET", "kernel_shape": (), "strides": (), "pads": (), "dilations": ()}


def windowed(read: Any) -> Any:
    """Let a reader take the attributes of a sliding window as `**window`."""
    return declare_attributes(read, WINDOW)


def pairs(pads: Ints) -> Pads:
    """(before, after) for each axis. ONNX lists all the counts before, and then all those after."""
    if len(pads) % 2 or min(pads, default=0) < 0:
        raise ValueError(f"pads: expected two counts for each axis, none negative, got {pads}")
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :]))


def window_attributes(window: dict[str, Any]) -> dict[str, Any]:
    """Our attributes for a window's strides, pads and dilations."""
    given = WINDOW | window
    mode = checks.choice("auto_pad", given["auto_pad"] or "NOTSET", ("NOTSET", *names.AUTO_PADS))
    pads = names.AUTO_PADS.get(mode) or pairs(given["pads"]) or Padding.VALID
    return {"strides": given["strides"], "pads": pads, "dilations": given["dilations"]}


def check_filter(builder: Site, w: str, window: dict[str, Any]) -> None:
    declared, stored = window.get("kernel_shape"), builder.model.stored.get(w)
    if declared and stored is not None and stored.shape[2:] != declared:
        raise ValueError(f"kernel_shape: expected the filter's {stored.shape[2:]}, got {declared}")


@reader("Conv")
@windowed
def conv(builder: Site, x: str, w: str, bias: str = "", *, group: int = 1, **window: Any) -> str:
    same_type(builder, x, w, bias)
    check_filter(builder, w, window)
    return builder.add("Conv", x, w, bias, **window_attributes(window), groups=group, **FILTERS)


@reader("ConvTranspose")
@windowed
def conv_transpose(
    builder: Site, x: str, w: str, bias: str = "", *,
    group: int = 1, output_padding: Ints = (), output_shape: Ints = (), **window: Any
) -> str:  # fmt: skip
    same_type(builder, x, w, bias)
    check_filter(builder, w, window)
    attrs = window_attributes(window) | {"output_pads": output_padding}
    if output_shape:
        attrs["pads"] = Ref(_pads_for_sizes(builder, x, w, output_shape, attrs))
    return builder.add("ConvTranspose", x, w, bias, **attrs, groups=group, **FILTERS)


def _pads_for_sizes(builder: Site, x: str, w: str, sizes: Ints, attrs: dict[str, Any]) -> str:
    """The crops, as [axes, 2], that leave a ConvTranspose's result with the given `sizes`."""
    if rank := builder.rank(w):
        sizes = sizes[2 - rank :]  # They may start with the batch and the channels.
    strides, dilations = (np.array(attrs[key] or 1) for key in ("strides", "dilations"))
    total = builder.constant(1 + np.array(attrs["output_pads"] or 0) - strides - dilations - np.array(sizes))
    for value, steps in ((x, strides), (w, dilations)):
        space = builder.add("Slice", builder.add("Shape", value), starts=(2,), ends=(END,))
        total = builder.add("Add", total, builder.add("Mul", space, builder.constant(steps)))
    total = builder.add("Unsqueeze", total, axes=(1,))
    rounded = builder.add("Add", total, builder.constant(int(attrs["pads"] != Padding.SAME)))
    before = builder.add("Maximum", builder.add("Div", rounded, 2), 0)
    return builder.add("Concat", before, builder.add("Sub", total, before), axis=1)


def pool_attributes(window: dict[str, Any], ceil_mode: int) -> dict[str, Any]:
    if not window.get("kernel_shape"):
        raise ValueError("the attribute 'kernel_shape' is missing")
    rounding = Rounding.CEIL if ceil_mode else Rounding.FLOOR
    return {"window": window["kernel_shape"], **window_attributes(window), "rounding": rounding, **IMAGES}


@reader("MaxPool")
@windowed
def max_pool(builder: Site, x: str, *, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Any:
    attrs = pool_attributes(window, ceil_mode)
    y = builder.add("MaxPool", x, **attrs)
    return (y, builder.add("MaxPoolIndices", x, **attrs, column_major=bool(storage_order))) if builder.wants(1) else y


@reader("AveragePool")
@windowed
def average_pool(builder: Site, x: str, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> str:
    if ceil_mode and count_include_pad and max(window.get("dilations", ()), default=1) > 1:
        raise ValueError(
            "ONNX and its runtimes disagree on the divisor with ceil_mode, count_include_pad and dilations"
        )
    return builder.add("AvgPool", x, **pool_attributes(window, ceil_mode), count_pads=bool(count_include_pad))


@reader("LpPool")
@windowed
def lp_pool(builder: Site, x: str, *, ceil_mode: int = 0, p: int = 2, **window: Any) -> str:
    return builder.add("LpPool", x, **pool_attributes(window, ceil_mode), order=p)


def space_axes(builder: Site, x: str) -> Ints | Ref:
    if (rank := builder.rank(x)) is None:
        return Ref(axes_from(builder, x, 2))
    if rank < 3:
        raise ValueError(f"expected an input of rank 3 or more, got {rank}")
    return tuple(range(2, rank))


@reader("GlobalAveragePool", "GlobalMaxPool")
def global_pool(builder: Site, x: str) -> str:
    kind = Reduction.MAX if builder.op_type == "GlobalMaxPool" else Reduction.MEAN
    return builder.add("Reduce", x, kind=kind, axes=space_axes(builder, x), keepdims=True)


@reader("GlobalLpPool")
def global_lp_pool(builder: Site, x: str, *, p: int = 2) -> str:
    return builder.add("Norm", x, axes=space_axes(builder, x), keepdims=True, order=p)


@reader("MaxUnpool")
def max_unpool(
    builder: Site, x: str, indices: str, shape: str = "", *, kernel_shape: Ints, strides: Ints = (), pads: Ints = ()
) -> str:
    if not shape:
        steps = np.array((1, 1, *(strides or (1,) * len(kernel_shape))))
        cropped = np.array((0, 0, *map(sum, pairs(pads or (0, 0) * len(kernel_shape)))))
        extra = builder.constant(np.array((1, 1, *kernel_shape)) - steps - cropped)
        shape = builder.add("Add", builder.add("Mul", builder.add("Shape", x), builder.constant(steps)), extra)
    zeros = builder.add("Expand", builder.constant(0, like=x), shape=builder.attribute(shape))
    flat = (builder.add("Reshape", value, shape=(-1,)) for value in (zeros, indices, x))
    return builder.add("Reshape", builder.add("ScatterElements", *flat), shape=builder.attribute(shape))


# The session decides which statistics a step uses, whatever `training_mode` the file was saved in.
@reader("BatchNormalization")
def batch_normalization(
    builder: Site, x: str, scale: str, offset: str, mean: str, var: str, *,
    epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, spatial: int = 1,
) -> Any:  # fmt: skip
    if not spatial and builder.rank(scale) != 1:
        raise ValueError("statistics for each position (spatial=0) are not supported")
    share = round(1 - checks.number("momentum", momentum, minimum=0, maximum=1), 7)
    y = builder.add("BatchNorm", x, scale, offset, mean, var, epsilon=epsilon, momentum=share, **IMAGES)
    return y, *[builder.withheld("the statistics of a batch exist only in a training step")] * 4


@reader("InstanceNormalization")
def instance_normalization(builder: Site, x: str, scale: str, offset: str, *, epsilon: float = 1e-5) -> str:
    return builder.add("GroupNorm", x, scale, offset, groups=0, epsilon=epsilon, **IMAGES)


@reader("GroupNormalization")
def group_normalization(
    builder: Site, x: str, scale: str, offset: str, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> str:
    checks.integer("num_groups", num_groups, minimum=1)
    if builder.opset < 21:
        # Opset 18 has a scale and an offset for each group. Files that have them for each channel exist too.
        repeats = builder.add("Div", builder.size(x, 1), builder.size(scale, 0))
        shape = Ref(builder.add("Concat", [1], builder.add("Unsqueeze", repeats, axes=(0,)), axis=0))
        columns = (builder.add("Expand", builder.add("Unsqueeze", p, axes=(1,)), shape=shape) for p in (scale, offset))
        scale, offset = (builder.add("Reshape", name, shape=(-1,)) for name in columns)
    return builder.add("GroupNorm", x, scale, offset, groups=num_groups, epsilon=epsilon, **IMAGES)


@reader("LayerNormalization")
def layer_normalization(
    builder: Site, x: str, scale: str, offset: str = "", *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    if not any(builder.outputs[1:]):
        return builder.add("LayerNorm", x, scale, offset, axis=axis, epsilon=epsilon)
    y, mean, var = builder.add_many("LayerNorm", 3, x, scale, offset, axis=axis, epsilon=epsilon)
    return y, mean, builder.add("Rsqrt", builder.add("Add", var, epsilon))


@reader("LpNormalization")
def lp_normalization(builder: Site, x: str, *, axis: int = -1, p: int = 2) -> str:
    return divided_unless_by_zero(builder, x, builder.add("Norm", x, axes=(axis,), keepdims=True, order=p))


@reader("LRN")
def local_response(
    builder: Site, x: str, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> str:
    return builder.add("LRN", x, size=size, alpha=alpha, beta=beta, bias=bias, **IMAGES)
