"""Lite's several spellings of a slice."""

from typing import Any

import numpy as np

from mstrain.formats.decompositions.edges import END
from mstrain.formats.ms.reader.builder import TypedBuilder
from mstrain.formats.ms.reader.expansions.registry import reads
from mstrain.graph import Node, Ref


@reads("SliceFusion")
def _slice(builder: TypedBuilder, lite: Node) -> None:
    x, starts, sizes = lite.inputs
    ends = builder.folded("Where", builder.folded("Less", sizes, 0), END, builder.folded("Add", starts, sizes))
    builder.result("Slice", x, starts=builder.attribute(starts), ends=builder.attribute(ends), axes=lite.attrs["axes"])


@reads("StridedSlice")
def _strided_slice(builder: TypedBuilder, lite: Node) -> None:
    x, starts, ends = lite.inputs[:3]
    if len(lite.inputs) == 5:  # As ONNX has it, with axes and without masks.
        bounds = zip(("starts", "ends", "axes", "steps"), lite.inputs[1:])
        return builder.result("Slice", x, **{key: builder.attribute(name) for key, name in bounds})
    attrs, shrunk, added = masked_slice(builder, lite, builder.rank(x), starts, ends, lite.input(3))
    if attrs["axes"]:
        x = builder.add("Slice", x, **attrs, output="" if shrunk or added else lite.outputs[0])
    if shrunk:
        x = builder.add("Squeeze", x, axes=shrunk, output="" if added else lite.outputs[0])
    if added:
        builder.result("Unsqueeze", x, axes=added)
    elif x != lite.outputs[0]:
        builder.result("Identity", x)


def masked_slice(
    builder: TypedBuilder, lite: Node, rank: int, starts: str, ends: str, strides: str
) -> tuple[dict[str, Any], tuple[int, ...], tuple[int, ...]]:
    """Apply the masks of a strided slice.

    Returns:
        The attributes of a Slice, the axes to squeeze after it, and the axes to add after that.
    """
    count = builder.count(starts)
    steps = np.array(builder.numbers(strides) if strides else (1,) * count)
    whole_start, whole_end, ellipsis, new, shrink = (
        np.array([lite.attrs[f"{name}_mask"] >> entry & 1 for entry in range(count)], bool)
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    entries = np.flatnonzero(~(ellipsis | new))
    spans = np.where(ellipsis, rank - len(entries), ~new)
    axes = np.cumsum(spans) - spans
    result_spans = np.where(ellipsis, spans, new | ~shrink)
    added = (np.cumsum(result_spans) - result_spans)[new & ~ellipsis]

    def masked(mask: np.ndarray, value: str, otherwise: str) -> str:
        if not mask.any():
            return otherwise
        return builder.folded("Where", builder.constant(mask, f"{lite.name}/mask"), value, otherwise)

    steps = np.where(shrink, 1, steps)
    if shrink.any():
        is_last = builder.folded("Equal", starts, -1)
        ends = masked(shrink, builder.folded("Where", is_last, END, builder.folded("Add", starts, 1)), ends)
    starts = masked(whole_start & ~shrink, builder.ints(np.where(steps > 0, 0, END)), starts)
    ends = masked(whole_end & ~shrink, builder.ints(np.where(steps > 0, END, -END)), ends)
    if len(entries) < count:
        starts, ends = (builder.folded("Gather", bound, builder.ints(entries)) for bound in (starts, ends))
    attrs = {
        "starts": builder.attribute(starts),
        "ends": builder.attribute(ends),
        "axes": tuple(axes[entries].tolist()),
        "steps": tuple(steps[entries].tolist()),
    }
    return attrs, tuple(axes[entries][shrink[entries]].tolist()), tuple(added.tolist())


@reads("ReverseV2")
def _reverse(builder: TypedBuilder, lite: Node) -> None:
    axes = lite.attrs["axis"]
    minus_ones, ends = (-1,) * len(axes), (-END,) * len(axes)
    builder.result("Slice", lite.inputs[0], starts=minus_ones, ends=ends, axes=axes, steps=minus_ones)


@reads("Crop")
def _crop(builder: TypedBuilder, lite: Node) -> None:
    x, like = lite.inputs
    axes = tuple(range(builder.rank(x)))[lite.attrs["axis"] :]
    starts = lite.attrs["offsets"] * (len(axes) if len(lite.attrs["offsets"]) == 1 else 1)
    ends = builder.add("Add", builder.add("Gather", builder.add("Shape", like), axes), starts)
    builder.result("Slice", x, starts=starts, ends=Ref(ends), axes=axes)
