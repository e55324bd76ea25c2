"""Layers for resizing."""

from typing import Any

import numpy as np

from mstrain.formats.coreml.arithmetic import times_matrix
from mstrain.formats.coreml.network import LayerWriter, require, writes
from mstrain.graph.symbolic import exact_quotient
from mstrain.graph.windows import Ints, inverse
from mstrain.ops import OPS
from mstrain.ops.images.resize import Aspect, Coordinates, Interpolation, resize_targets

_LONGEST_RESIZE = 4096
_SAMPLING = {Coordinates.ALIGN_CORNERS: "STRICT_ALIGN_ENDPOINTS_MODE", Coordinates.ASYMMETRIC: "UPSAMPLE_MODE"}
_HALF_PIXELS = (Coordinates.HALF_PIXEL, Coordinates.PYTORCH_HALF_PIXEL)
_SOME_CELLS = 3
"""With a whole factor, all inner cells are resized alike, unless corners are aligned. So this many stand for any length."""


@writes("Resize")
def _resize(net: LayerWriter, x: str) -> str:
    attrs, before, after = net.attrs, net.shape(x), net.result_shape
    require(
        attrs["coordinates"] != Coordinates.TF_CROP_AND_RESIZE and net.dtype(x).kind == "f",
        "crops, or resizing integers",
    )
    rank, scales = len(before), _scales(net, x)
    planar = rank > 2 and min(scales, default=0) >= rank - 2 and not attrs["antialias"]
    linear, factors = attrs["mode"] == Interpolation.LINEAR, [scales.get(axis, 1) for axis in (rank - 2, rank - 1)]
    aligned = attrs["coordinates"] == Coordinates.ALIGN_CORNERS
    if planar and all(factor and factor >= 1 and factor % 1 == 0 for factor in factors):
        whole = [int(factor or 0) for factor in factors]
        if all(_repeats_cells(net, before[axis], factor) for axis, factor in zip((-2, -1), whole)):
            return net.add("upsample", x, scalingFactor=whole, mode="NN")
        # Aligned corners on a fixed size have a layer in an older specification.
        if linear and (attrs["coordinates"] in _HALF_PIXELS or (aligned and None in after[-2:])):
            corners = "ALIGN_CORNERS_TRUE" if aligned else "ALIGN_CORNERS_FALSE"
            return net.add("upsample", x, scalingFactor=whole, mode="BILINEAR", linearUpsampleMode=corners)
    sampling = _SAMPLING.get(attrs["coordinates"]) if _is_stretched(net) or aligned else None
    if planar and linear and sampling and None not in after[-2:]:
        return net.add("resizeBilinear", x, targetSize=after[-2:], mode={"samplingMethod": sampling})
    for axis, scale in scales.items():
        length, size = before[axis], after[axis]
        require(length and size and scale, "this resizing of a dynamic dimension")
        perm: Ints = (*(other for other in range(rank) if other != axis), axis)
        matrix = _resize_matrix(net, length or 0, size or 0, scale or 0)
        x = net.transpose(times_matrix(net, net.transpose(x, perm), matrix), inverse(perm))
    return x


def _is_stretched(net: LayerWriter) -> bool:
    return bool(net.attrs["sizes"]) and net.attrs["aspect"] == Aspect.STRETCH


def _scales(net: LayerWriter, x: str) -> dict[int, float | None]:
    """The scale of each axis that is not proven to stay as it is; None where it varies with the input."""
    before, after = net.dims(x), net.dims(net.node.output(0))
    axes = [axis % len(before) for axis in net.fixed("axes")[0] or range(len(before))]
    scales: list[Any]
    if _is_stretched(net):
        pairs = ((before[axis], after[axis]) for axis in axes)
        quotients = (b / a if isinstance(a, int) and isinstance(b, int) else exact_quotient(b, a) for a, b in pairs)
        scales = [quotient if isinstance(quotient, int | float) else None for quotient in quotients]
    elif net.attrs["sizes"]:
        lengths: list[Any] = [net.shape(x)[axis] for axis in axes]
        require(None not in lengths, "keeping the aspect of dynamic dimensions")
        scales = [scale for _, scale in resize_targets(lengths, *net.fixed("sizes", "scales", "aspect"))]
    else:
        scales = [scale if isinstance(scale, int | float) else None for scale in net.numbers("scales")]
    return {axis: scale for axis, scale in zip(axes, scales) if scale != 1}


def _repeats_cells(net: LayerWriter, length: int | None, factor: int) -> bool:
    """Whether resizing an axis by a whole factor only repeats each of its cells."""
    if factor == 1:
        return True
    if net.attrs["coordinates"] != Coordinates.ALIGN_CORNERS:
        length = min(length or _SOME_CELLS, _SOME_CELLS)
    if length is None:
        return False
    return np.array_equal(_resize_matrix(net, length, length * factor, factor), np.eye(length).repeat(factor, 0))


def _resize_matrix(net: LayerWriter, length: int, size: int, scale: float) -> np.ndarray:
    """Resizing is linear along each axis: these are its weights, as [new length, old length]."""
    require(length * size <= _LONGEST_RESIZE**2, f"resizing axes of over {_LONGEST_RESIZE} cells")
    require(_is_stretched(net) or not net.attrs["sizes"] or int(length * scale) == size, "this rounding of a size")
    target = {"sizes": (size,), "scales": ()} if _is_stretched(net) else {"sizes": (), "scales": (float(scale),)}
    attrs = net.attrs | target | {"axes": (0,), "roi": ()}
    return np.asarray(OPS["Resize"](np.eye(length, dtype=np.float32), **attrs)[0])
