"""Ops that read a shape, or rearrange or pick elements."""

from typing import Any

import numpy as np

from mstrain.formats.onnx.emitter import OnnxBuilder, inner_type, type_code, writer
from mstrain.formats.onnx.hints import BOOL, INT
from mstrain.formats.onnx.writers.arithmetic import where
from mstrain.graph import Ref, narrow_dtype
from mstrain.graph.enums import PadMode
from mstrain.graph.windows import Ints
from mstrain.ops.shapes import as_ints

_FAR = int(np.iinfo(np.int64).max)


@writer("Shape")
def shape_of(out: OnnxBuilder, x: str) -> str:
    return out.add("Shape", x)


@writer("Reshape")
def reshape(out: OnnxBuilder, x: str, *, shape: Any, copy_zeros: bool) -> str:
    means_zero = not copy_zeros and (isinstance(shape, Ref) or 0 in as_ints(shape))
    return out.add("Reshape", x, out.vector(shape), allowzero=1 if means_zero else None)


@writer("Squeeze")
def squeeze(out: OnnxBuilder, x: str, *, axes: Any) -> str:
    return out.add("Squeeze", x, out.optional(axes))


@writer("Unsqueeze")
def unsqueeze(out: OnnxBuilder, x: str, *, axes: Any) -> str:
    return x if axes == () else out.add("Unsqueeze", x, out.vector(axes))


@writer("Transpose")
def transpose(out: OnnxBuilder, x: str, *, perm: Any) -> str:
    perm = out.settled(perm)
    return out.transpose(x, tuple(axis % len(perm) for axis in perm)) if perm else out.add("Transpose", x)


@writer("Concat")
def concat(out: OnnxBuilder, *parts: str, axis: int) -> str:
    return out.add("Concat", *parts, axis=axis)


@writer("Split")
def split(out: OnnxBuilder, x: str, *, axis: int, sizes: Any, count: int) -> tuple[str, ...]:
    parts = len(out.node.outputs) if isinstance(sizes, Ref) else len(sizes) or count
    return out.add_many("Split", parts, x, out.optional(sizes), axis=axis, num_outputs=None if sizes else count)


@writer("Slice")
def slice_axes(out: OnnxBuilder, x: str, *, starts: Any, ends: Any, axes: Any, steps: Any) -> str:
    if starts == ():
        return x
    if not isinstance(starts, Ref) and not isinstance(ends, Ref) and not isinstance(steps, Ref):
        forwards = [step > 0 for step in as_ints(steps) or (1,) * len(as_ints(starts))]
        starts = [(0 if up else -1) if bound is None else bound for bound, up in zip(as_ints(starts), forwards)]
        ends = [(_FAR if up else -_FAR) if bound is None else bound for bound, up in zip(as_ints(ends), forwards)]
    return out.add("Slice", x, out.vector(starts), out.vector(ends), out.optional(axes), out.optional(steps))


def flipped(out: OnnxBuilder, x: str, axis: int, start: int = -1, end: int = -_FAR) -> str:
    return slice_axes(out, x, starts=start, ends=end, axes=axis, steps=-1)


@writer("Pad")
def pad(out: OnnxBuilder, x: str, value: str = "", *, pads: Any, axes: Any, mode: str) -> str:
    if mode == PadMode.SYMMETRIC:
        return _mirrored(out, x, out.settled(pads), out.settled(axes))
    fill = out.cast(value, out.hints[x].dtype) if value and mode == PadMode.CONSTANT else ""
    return out.add("Pad", x, out.vector(pads), fill, out.optional(axes), mode=str(mode))


def _mirrored(out: OnnxBuilder, x: str, pads: Ints, axes: Ints) -> str:
    count, sizes = len(pads) // 2, out.shape(x)
    for axis, before, after in zip(axes or range(count), pads[:count], pads[count:]):
        if min(before, after) < 0 or max(before, after) > (sizes[axis] or _FAR):
            raise ValueError("symmetric padding can be written only for widths from 0 to the input's size")
        left = [flipped(out, x, axis, start=before - 1)] if before else []
        right = [flipped(out, x, axis, end=-after - 1)] if after else []
        x = out.add("Concat", *left, x, *right, axis=axis) if left or right else x
    return x


@writer("Tile")
def tile(out: OnnxBuilder, x: str, *, repeats: Any) -> str:
    if not isinstance(repeats, Ref) and (
        missing := (out.hints[x].rank or len(as_ints(repeats))) - len(as_ints(repeats))
    ):
        x, repeats = unsqueeze(out, x, axes=tuple(range(-missing))), (1,) * missing + as_ints(repeats)
    return out.add("Tile", x, out.vector(repeats))


@writer("Expand")
def expand(out: OnnxBuilder, x: str, *, shape: Any) -> str:
    return out.add("Expand", x, out.vector(shape))


@writer("Range")
def value_range(out: OnnxBuilder, *, start: Any, limit: Any, delta: Any, dtype: Any) -> str:
    first = out.hints[start.name].dtype if isinstance(start, Ref) else np.asarray(start).dtype
    wanted = narrow_dtype(dtype or first)
    counted = np.dtype(np.float32 if wanted.kind == "f" else np.int64)
    values = out.add("Range", *(out.scalar(bound, counted) for bound in (start, limit, delta)))
    result = values if counted == inner_type(wanted) else out.add("Cast", values, to=type_code(wanted))
    out.hints[result] = out.hints[out.constant([], wanted)]
    return result


@writer("OneHot")
def one_hot(out: OnnxBuilder, indices: str, off: str, on: str, *, depth: Any, axis: int) -> str:
    marks = out.add("OneHot", out.cast(indices, INT), out.scalar(depth), out.vector((0, 1)), axis=axis)
    return where(out, out.add("Cast", marks, to=type_code(BOOL)), on, off)


@writer("NonZero")
def non_zero(out: OnnxBuilder, *, values: Any, sizes: Any) -> str:
    """ONNX finds the `sizes` in the values themselves."""
    mask = out.cast(values.name, BOOL) if isinstance(values, Ref) else out.constant(values, bool)
    return out.add("NonZero", mask)
