"""Layers for resizing the last two axes."""

from typing import Any

import numpy as np

from mstrain.formats.coreml.network import CoreMLBuilder
from mstrain.formats.coreml.table import writes
from mstrain.formats.decompositions.builder import Unwritable
from mstrain.graph import Node
from mstrain.graph.symbolic import Dim, exact_quotient
from mstrain.ops import OPS
from mstrain.ops.images.resize import Aspect, Coordinates, Interpolation
from mstrain.passes.analysis.sizes import Sizes

_SAMPLING = {Coordinates.ALIGN_CORNERS: "STRICT_ALIGN_ENDPOINTS_MODE", Coordinates.ASYMMETRIC: "UPSAMPLE_MODE"}
_HALF_PIXELS = (Coordinates.HALF_PIXEL, Coordinates.PYTORCH_HALF_PIXEL)
_SOME_CELLS = 3
"""With a whole factor, all inner cells are resized alike, unless corners are aligned. So this many stand for any length."""


def _layer(node: Node, sizes: Sizes) -> tuple[str, dict[str, Any]] | None:
    """The kind and the parameters of the layer that equals a Resize, if there is one."""
    attrs, before, after = sizes.attributes(node), sizes[node.inputs[0]].shape, sizes[node.outputs[0]].shape
    scales, coordinates = _scales(attrs, before, after), attrs["coordinates"]
    is_planar = len(before) > 2 and all(scale == 1 for scale in scales[:-2]) and sizes[node.inputs[0]].is_float
    is_plain = attrs["aspect"] == Aspect.STRETCH and coordinates != Coordinates.TF_CROP_AND_RESIZE
    if not is_planar or not is_plain or attrs["antialias"]:
        return None
    linear, aligned = attrs["mode"] == Interpolation.LINEAR, coordinates == Coordinates.ALIGN_CORNERS
    is_fixed = all(isinstance(size, int) for size in after[-2:])
    if all(isinstance(scale, int | float) and scale >= 1 and scale % 1 == 0 for scale in scales[-2:]):
        factors = [int(scale) for scale in scales[-2:]]
        if all(_repeats_cells(attrs, length, factor) for length, factor in zip(before[-2:], factors)):
            return "upsample", {"scalingFactor": factors, "mode": "NN"}
        # Aligned corners on a fixed size have a layer in an older specification.
        if linear and (coordinates in _HALF_PIXELS or (aligned and not is_fixed)):
            corners = "ALIGN_CORNERS_TRUE" if aligned else "ALIGN_CORNERS_FALSE"
            return "upsample", {"scalingFactor": factors, "mode": "BILINEAR", "linearUpsampleMode": corners}
    if linear and is_fixed and coordinates in _SAMPLING and (attrs["sizes"] or aligned):
        return "resizeBilinear", {"targetSize": after[-2:], "mode": {"samplingMethod": _SAMPLING[coordinates]}}
    return None


@writes("Resize", when=lambda node, sizes: _layer(node, sizes) is not None)
def _resize(builder: CoreMLBuilder, x: str) -> str:
    if layer := _layer(builder.node, builder.sizes):
        return builder.add(layer[0], x, **layer[1])
    raise Unwritable("Core ML has no layer for this resizing")


def _scales(attrs: dict[str, Any], before: tuple[Dim, ...], after: tuple[Dim, ...]) -> list[Any]:
    """The scale of every axis, which is a number unless it varies with the input."""
    if attrs["sizes"]:
        return [exact_quotient(new, old) for old, new in zip(before, after)]
    given = {axis % len(before): scale for axis, scale in zip(attrs["axes"] or range(len(before)), attrs["scales"])}
    return [given.get(axis, 1) for axis in range(len(before))]


def _repeats_cells(attrs: dict[str, Any], length: Dim, factor: int) -> bool:
    """Whether resizing an axis by a whole factor only repeats each of its cells."""
    if factor == 1:
        return True
    if attrs["coordinates"] != Coordinates.ALIGN_CORNERS:
        length = min(length, _SOME_CELLS) if isinstance(length, int) else _SOME_CELLS
    if not isinstance(length, int):
        return False
    cells = np.eye(length, dtype=np.float32)
    along_rows = attrs | {"sizes": (), "scales": (float(factor),), "axes": (0,), "roi": ()}
    return np.array_equal(OPS["Resize"](cells, **along_rows)[0], cells.repeat(factor, 0))
