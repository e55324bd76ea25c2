"""Lite's several spellings of a slice."""

from typing import Any

import numpy as np

from mstrain.formats.decompositions.edges import END
from mstrain.formats.ms.reader.builder import Reading
from mstrain.formats.ms.reader.expansions.registry import finish, reads
from mstrain.graph import Node, Ref


@reads("SliceFusion")
def _slice(r: Reading, lite: Node) -> None:
    x, starts, sizes = lite.inputs
    ends = r.folded("Where", r.folded("Less", sizes, r.ints(0)), r.ints(END), r.folded("Add", starts, sizes))
    finish(r, lite, "Slice", x, starts=r.attribute(starts), ends=r.attribute(ends), axes=lite.attrs["axes"])


@reads("StridedSlice")
def _strided_slice(r: Reading, lite: Node) -> None:
    x, starts, ends = lite.inputs[:3]
    if len(lite.inputs) == 5:  # As ONNX has it, with axes and without masks.
        axes, steps = map(r.attribute, lite.inputs[3:])
        return finish(r, lite, "Slice", x, starts=r.attribute(starts), ends=r.attribute(ends), axes=axes, steps=steps)
    attrs, shrunk, added = masked_slice(r, lite, len(r.shape(x)), starts, ends, lite.input(3))
    if attrs["axes"]:
        x = r.add("Slice", x, **attrs, output="" if shrunk or added else lite.outputs[0])
    if shrunk:
        x = r.add("Squeeze", x, axes=shrunk, output="" if added else lite.outputs[0])
    if added:
        finish(r, lite, "Unsqueeze", x, axes=added)
    elif x != lite.outputs[0]:
        finish(r, lite, "Identity", x)


def masked_slice(
    r: Reading, lite: Node, rank: int, starts: str, ends: str, strides: str
) -> tuple[dict[str, Any], tuple[int, ...], tuple[int, ...]]:
    """Apply the masks of a strided slice.

    Returns:
        The attributes of a Slice, the axes to squeeze after it, and the axes to add after that.
    """
    count = r.count(starts)
    steps = np.array(r.numbers(strides) if strides else (1,) * count)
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
        return r.folded("Where", r.constant(mask, f"{lite.name}/mask"), value, otherwise) if mask.any() else otherwise

    steps = np.where(shrink, 1, steps)
    if shrink.any():
        is_last = r.folded("Equal", starts, r.ints(-1))
        ends = masked(shrink, r.folded("Where", is_last, r.ints(END), r.folded("Add", starts, r.ints(1))), ends)
    starts = masked(whole_start & ~shrink, r.ints(np.where(steps > 0, 0, END)), starts)
    ends = masked(whole_end & ~shrink, r.ints(np.where(steps > 0, END, -END)), ends)
    if len(entries) < count:
        starts, ends = (r.folded("Gather", bound, r.ints(entries)) for bound in (starts, ends))
    attrs = {
        "starts": r.attribute(starts),
        "ends": r.attribute(ends),
        "axes": tuple(axes[entries].tolist()),
        "steps": tuple(steps[entries].tolist()),
    }
    return attrs, tuple(axes[entries][shrink[entries]].tolist()), tuple(added.tolist())


@reads("ReverseV2")
def _reverse(r: Reading, lite: Node) -> None:
    axes = lite.attrs["axis"]
    count = len(axes)
    finish(r, lite, "Slice", lite.inputs[0], starts=(-1,) * count, ends=(-END,) * count, axes=axes, steps=(-1,) * count)


@reads("Crop")
def _crop(r: Reading, lite: Node) -> None:
    x, like = lite.inputs
    axes = tuple(range(len(r.shape(x))))[lite.attrs["axis"] :]
    starts = lite.attrs["offsets"] * (len(axes) if len(lite.attrs["offsets"]) == 1 else 1)
    ends = r.add("Add", r.add("Gather", r.add("Shape", like), r.ints(axes)), r.ints(starts))
    finish(r, lite, "Slice", x, starts=starts, ends=Ref(ends), axes=axes)
