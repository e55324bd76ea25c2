"""Ops that read a shape, or rearrange or pick elements."""

from typing import Any

import numpy as np

from mstrain.formats.onnx.emitter import OnnxBuilder, fixed, inner_type, type_code, writer
from mstrain.formats.onnx.hints import BOOL, INT
from mstrain.formats.onnx.writers.arithmetic import where
from mstrain.graph import Ref, narrow_dtype
from mstrain.graph.enums import PadMode
from mstrain.ops import attributes
from mstrain.ops.shapes import as_ints

_FAR = int(np.iinfo(np.int64).max)


@writer("Reshape")
def reshape(builder: OnnxBuilder, x: str, *, shape: Any, copy_zeros: bool) -> str:
    means_zero = not copy_zeros and (isinstance(shape, Ref) or 0 in as_ints(shape))
    return builder.add("Reshape", x, builder.vector(shape), allowzero=1 if means_zero else None)


@writer("Squeeze")
def squeeze(builder: OnnxBuilder, x: str, *, axes: Any) -> str:
    return builder.add("Squeeze", x, builder.optional(axes))


@writer("Unsqueeze")
def unsqueeze(builder: OnnxBuilder, x: str, *, axes: Any) -> str:
    return x if axes == () else builder.add("Unsqueeze", x, builder.vector(axes))


@writer("Transpose")
def transpose(builder: OnnxBuilder, x: str, *, perm: Any) -> str:
    perm = fixed(perm)
    return builder.transpose(x, tuple(axis % len(perm) for axis in perm)) if perm else builder.add("Transpose", x)


@writer("Split")
def split(builder: OnnxBuilder, x: str, *, axis: int, sizes: Any, count: int) -> tuple[str, ...]:
    parts = len(builder.node.outputs) if isinstance(sizes, Ref) else len(sizes) or count
    return builder.add_many("Split", parts, x, builder.optional(sizes), axis=axis, num_outputs=None if sizes else count)


@writer("Slice")
def slice_axes(builder: OnnxBuilder, x: str, *, starts: Any, ends: Any, axes: Any, steps: Any) -> str:
    if starts == ():
        return x
    if not isinstance(starts, Ref) and not isinstance(ends, Ref) and not isinstance(steps, Ref):
        forwards = [step > 0 for step in as_ints(steps) or (1,) * len(as_ints(starts))]
        starts = [(0 if up else -1) if bound is None else bound for bound, up in zip(as_ints(starts), forwards)]
        ends = [(_FAR if up else -_FAR) if bound is None else bound for bound, up in zip(as_ints(ends), forwards)]
    bounds = builder.vector(starts), builder.vector(ends)
    return builder.add("Slice", x, *bounds, builder.optional(axes), builder.optional(steps))


def flipped(builder: OnnxBuilder, x: str, axis: int) -> str:
    return slice_axes(builder, x, starts=-1, ends=-_FAR, axes=axis, steps=-1)


@writer("Pad", when=lambda node, sizes: attributes(node)["mode"] != PadMode.SYMMETRIC)
def pad(builder: OnnxBuilder, x: str, value: str = "", *, pads: Any, axes: Any, mode: str) -> str:
    fill = builder.cast(value, builder.dtype(x)) if value and mode == PadMode.CONSTANT else ""
    return builder.add("Pad", x, builder.vector(pads), fill, builder.optional(axes), mode=str(mode))


@writer("Tile")
def tile(builder: OnnxBuilder, x: str, *, repeats: Any) -> str:
    if not isinstance(repeats, Ref) and (rank := builder.known_rank(x)):
        missing = rank - len(as_ints(repeats))
        x, repeats = unsqueeze(builder, x, axes=tuple(range(-missing))), (1,) * missing + as_ints(repeats)
    return builder.add("Tile", x, builder.vector(repeats))


@writer("Expand")
def expand(builder: OnnxBuilder, x: str, *, shape: Any) -> str:
    return builder.add("Expand", x, builder.vector(shape))


@writer("Range")
def value_range(builder: OnnxBuilder, *, start: Any, limit: Any, delta: Any, dtype: Any) -> str:
    first = builder.dtype(start.name) if isinstance(start, Ref) else np.asarray(start).dtype
    wanted = narrow_dtype(dtype or first)
    counted = np.dtype(np.float32 if wanted.kind == "f" else np.int64)
    values = builder.add("Range", *(builder.scalar(bound, counted) for bound in (start, limit, delta)))
    return values if counted == inner_type(wanted) else builder.add("Cast", values, to=type_code(wanted))


@writer("OneHot")
def one_hot(builder: OnnxBuilder, indices: str, off: str, on: str, *, depth: Any, axis: int) -> str:
    marks = builder.add("OneHot", builder.cast(indices, INT), builder.scalar(depth), builder.vector((0, 1)), axis=axis)
    return where(builder, builder.add("Cast", marks, to=type_code(BOOL)), on, off)


@writer("NonZero")
def non_zero(builder: OnnxBuilder, *, values: Any, sizes: Any) -> str:
    """ONNX finds the `sizes` in the values themselves."""
    mask = builder.cast(values.name, BOOL) if isinstance(values, Ref) else builder.constant(values, bool)
    return builder.add("NonZero", mask)
