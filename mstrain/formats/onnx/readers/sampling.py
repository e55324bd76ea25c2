"""Resizing, sampling and signal processing."""

from typing import Any

from mstrain import checks
from mstrain.formats.onnx import names, protos
from mstrain.formats.onnx.readers.arithmetic import cast_to
from mstrain.formats.onnx.readers.layers import FILTERS, IMAGES, check_filter, window_attributes, windowed
from mstrain.formats.onnx.registry import Floats, declare_attributes, reader
from mstrain.formats.onnx.site import Site
from mstrain.graph.windows import Ints
from mstrain.ops import OPS
from mstrain.ops.images.resize import Coordinates, Interpolation, Nearest

_RESIZE_DEFAULTS = OPS["Resize"].defaults


def _interpolation(mode: str) -> Interpolation:
    return checks.member("mode", mode.removeprefix("bi").removeprefix("tri"), Interpolation)


@reader("Upsample")
def upsample(builder: Site, x: str, factors: str = "", *, mode: str = "nearest", scales: Floats = ()) -> str:
    scales = builder.attribute(factors, scales)
    shrinks = isinstance(scales, tuple) and min(scales, default=1) < 1
    if shrinks and max(scales) > 1 and mode == "nearest":
        raise ValueError("before opset 11, nearest-neighbour resizing must not both shrink and grow")
    attrs = {"mode": _interpolation(mode), "nearest": Nearest.CEIL if shrinks else Nearest.FLOOR}
    return builder.add("Resize", x, scales=scales, coordinates=Coordinates.ASYMMETRIC, **attrs)


def resize(
    builder: Site, x: str, roi: str = "", scales: str = "", sizes: str = "", *, axes: Ints = (), **given: Any
) -> str:
    if builder.opset < 11:
        return upsample(builder, x, roi, **given)
    attrs = {ours: given[theirs] for ours, theirs in names.RESIZE.items() if theirs in given}
    for key, value in attrs.items():
        kind = type(_RESIZE_DEFAULTS[key])
        attrs[key] = checks.member(names.RESIZE[key], value, kind) if isinstance(value, str) else kind(value)
    attrs |= {"sizes": builder.attribute(sizes), "scales": builder.attribute(scales), "axes": axes}
    if attrs.get("coordinates") == Coordinates.TF_CROP_AND_RESIZE:
        attrs["roi"] = builder.attribute(roi)
    return builder.add("Resize", x, **{key: value for key, value in attrs.items() if value != _RESIZE_DEFAULTS[key]})


reader("Resize")(declare_attributes(resize, {theirs: _RESIZE_DEFAULTS[ours] for ours, theirs in names.RESIZE.items()}))


@reader("GridSample")
def grid_sample(
    builder: Site, x: str, grid: str, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> str:
    attrs = {"mode": _interpolation(mode), "border": padding_mode, "align_corners": bool(align_corners)}
    return builder.add("GridSample", x, grid, **attrs, **IMAGES)


@reader("DeformConv")
@windowed
def deform_conv(
    builder: Site, x: str, w: str, offsets: str, bias: str = "", mask: str = "", *,
    group: int = 1, offset_group: int = 1, **window: Any,
) -> str:  # fmt: skip
    check_filter(builder, w, window)
    attrs = window_attributes(window) | {"groups": group, "offset_groups": offset_group}
    return builder.add("DeformConv", x, w, offsets, bias, mask, **attrs, **FILTERS)


@reader("Col2Im")
def col_to_image(
    builder: Site, columns: str, sizes: str, window: str, *, strides: Ints = (), pads: Ints = (), dilations: Ints = ()
) -> str:
    attrs = window_attributes({"strides": strides, "pads": pads, "dilations": dilations})
    return builder.add("Col2Im", columns, sizes=builder.attribute(sizes), window=builder.attribute(window), **attrs)


@reader("RoiAlign")
def roi_align(
    builder: Site, x: str, boxes: str, examples: str, *, coordinate_transformation_mode: str = "", mode: str = "avg",
    output_height: int = 1, output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1.0,
) -> str:  # fmt: skip
    placing = coordinate_transformation_mode or ("half_pixel" if builder.opset >= 16 else "output_half_pixel")
    attrs = {
        "sizes": (output_height, output_width),
        "samples": max(sampling_ratio, 0),
        "scale": spatial_scale,
        "half_pixel": checks.choice("coordinates", placing, ("half_pixel", "output_half_pixel")) == "half_pixel",
        "maximum": checks.choice("mode", mode, ("avg", "max")) == "max",
    }
    return builder.add("RoiAlign", x, boxes, examples, **attrs, **IMAGES)


@reader("DFT")
def dft(
    builder: Site, x: str, length: str = "", along: str = "", *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> str:
    attrs = {
        "axis": builder.attribute(along, -2 if builder.opset >= 20 else axis, scalar=True),
        "length": builder.attribute(length, None, scalar=True),
    }
    return builder.add("DFT", x, **attrs, inverse=bool(inverse), onesided=bool(onesided))


@reader("STFT")
def stft(builder: Site, x: str, step: str, window: str = "", length: str = "", *, onesided: int = 1) -> str:
    attrs = {"step": builder.attribute(step, scalar=True), "length": builder.attribute(length, None, scalar=True)}
    return builder.add("STFT", x, window, **attrs, onesided=bool(onesided))


@reader("MelWeightMatrix")
def mel_weight_matrix(
    builder: Site, bins: str, length: str, sample_rate: str, low: str, high: str, *, output_datatype: int = 1
) -> str:
    inputs = {"bins": bins, "length": length, "sample_rate": sample_rate, "low": low, "high": high}
    attrs = {key: builder.attribute(name, scalar=True) for key, name in inputs.items()}
    return cast_to(builder, builder.add("MelWeightMatrix", **attrs), protos.plain_type(output_datatype))
