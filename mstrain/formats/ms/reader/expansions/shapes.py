"""Ops that reshape, join, repeat or make tensors."""

from typing import Any

import numpy as np

from mstrain.formats.ms.reader.builder import Reading
from mstrain.formats.ms.reader.expansions.registry import counterpart, finish, reads
from mstrain.formats.ms.schema import FLOAT32, dtype_of
from mstrain.formats.ms.table import PAD_MODES
from mstrain.graph import Node
from mstrain.graph.enums import Reduction
from mstrain.passes import marks


@reads("Squeeze", "Unsqueeze")
def _unit_axes(r: Reading, lite: Node) -> None:
    axes = r.numbers(lite.inputs[1]) if lite.input(1) else lite.attrs["axis"]
    if not axes and not r.types[lite.inputs[0]].is_static:
        # A dynamic axis stays at the size 1 too, so that the result has one rank.
        axes = tuple(axis for axis, size in enumerate(r.shape(lite.inputs[0])) if size == 1)
        if not axes:
            return finish(r, lite, "Identity", lite.inputs[0])
    r.append(counterpart(r, lite.replace(inputs=lite.inputs[:1]), axes=axes))


@reads("Reshape")
def _reshape(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    shape, x = node.attrs["shape"], lite.inputs[0]
    if marks.is_marked(lite.name) and isinstance(shape, tuple) and not any(shape):
        # The writer may have put an Unsqueeze before it.
        x = x if len(r.shape(x)) == len(shape) else r.producers[x].inputs[0]
        return r.append(marks.unmarked(Node("Identity", (x,), lite.outputs, name=lite.name)))
    r.append(node.replace(attrs={"shape": shape}) if isinstance(shape, tuple) and 0 not in shape else node)


@reads("Gather")
def _gather(r: Reading, lite: Node) -> None:
    r.append(marks.unmarked(counterpart(r, lite)))


@reads("Stack")
def _stack(r: Reading, lite: Node) -> None:
    axis = lite.attrs["axis"]
    # One file may spell a scalar as [] and as [1].
    scalars = any(r.shape(name) == () for name in lite.inputs)
    parts = [r.add("Unsqueeze", r.reshaped(name, ()) if scalars else name, axes=(axis,)) for name in lite.inputs]
    finish(r, lite, "Concat", *parts, axis=axis)


@reads("Unstack")
def _unstack(r: Reading, lite: Node) -> None:
    axis, count = lite.attrs["axis"], len(lite.outputs)
    for part, output in zip(r.add_many("Split", count, lite.inputs[0], axis=axis, sizes=(1,) * count), lite.outputs):
        r.add("Squeeze", part, output=output, axes=(axis,))


@reads("Split")
def _split(r: Reading, lite: Node) -> None:
    sizes: Any = r.numbers(lite.inputs[1]) if lite.input(1) else lite.attrs["size_splits"]
    sizes = sizes if any(sizes) else ()
    if -1 in sizes:
        x, axis, others = lite.inputs[0], lite.attrs["axis"], sum(sizes) + 1
        length = r.ints([r.shape(x)[axis]]) if isinstance(r.shape(x)[axis], int) else r.length(x, axis)
        rest = r.folded("Sub", length, r.ints(others))
        sizes = r.attribute(r.folded("Concat", *(rest if size == -1 else r.ints([size]) for size in sizes), axis=0))
    r.append(counterpart(r, lite.replace(inputs=lite.inputs[:1]), sizes=sizes, count=len(lite.outputs)))


@reads("TileFusion")
def _tile(r: Reading, lite: Node) -> None:
    x, axes = lite.inputs[0], lite.attrs["dims"] or tuple(range(r.count(lite.inputs[1])))
    rank = len(r.shape(x))
    if len(axes) <= rank and axes != tuple(range(rank)):
        given = dict(zip((axis % rank for axis in axes), r.numbers(lite.inputs[1]), strict=True))
        return finish(r, lite, "Tile", x, repeats=tuple(given.get(axis, 1) for axis in range(rank)))
    node = counterpart(r, lite)
    repeats = node.attrs["repeats"]
    if isinstance(repeats, tuple) and len(repeats) == rank and all(1 in pair for pair in zip(repeats, r.shape(x))):
        # Kernels broadcast where they would have to copy a tile.
        node = node.replace(op="Expand", attrs={"shape": repeats})
    r.append(node)


@reads("BroadcastTo")
def _broadcast_to(r: Reading, lite: Node) -> None:
    """A size of -1 is the input's own."""
    shape = r.folded("Maximum", lite.input(1) or r.ints(lite.attrs["shape"]), r.ints(1))
    finish(r, lite, "Expand", lite.inputs[0], shape=r.attribute(shape))


@reads("PadFusion")
def _pad(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    pairs = lite.input(1) or r.ints([row["data"] for row in lite.attrs["paddings"]["data"]])
    pads = r.folded("Transpose", r.folded("Reshape", pairs, shape=(-1, 2)))
    value = lite.input(2) or (r.scalar(lite.attrs["constant_value"]) if lite.attrs["constant_value"] else "")
    axes = tuple(range(len(r.shape(x))))[-r.sizes(pads)[1] :]
    finish(r, lite, "Pad", x, value, pads=r.attribute(pads), axes=axes, mode=PAD_MODES[lite.attrs["padding_mode"]])


@reads("Fill", "FillV2", "ConstantOfShape", "ZerosLike", "OnesLike")
def _fill(r: Reading, lite: Node) -> None:
    if lite.op.endswith("Like"):
        value = r.constant(np.array(lite.op == "OnesLike", r.types[lite.inputs[0]].dtype), f"{lite.name}/value")
        shape = r.add("Shape", lite.inputs[0])
    elif lite.op == "ConstantOfShape":
        number = np.array(lite.attrs["value"][0]).astype(dtype_of(lite.attrs["data_type"] or FLOAT32))
        value, shape = r.constant(number, f"{lite.name}/value"), lite.inputs[0]
    else:
        value, shape = lite.inputs[:: 1 if lite.op == "Fill" else -1]
    finish(r, lite, "Expand", r.reshaped(value, ()), shape=r.attribute(shape))


@reads("Rank")
def _rank(r: Reading, lite: Node) -> None:
    finish(r, lite, "Identity", r.ints([len(r.shape(lite.inputs[0]))]))


@reads("Size")
def _size(r: Reading, lite: Node) -> None:
    finish(r, lite, "Reduce", r.add("Shape", lite.inputs[0]), kind=Reduction.PROD)


@reads("Range")
def _range(r: Reading, lite: Node) -> None:
    keys = ("start", "limit", "delta")
    if len(lite.inputs) == 3:
        attrs = {key: r.attribute(name, scalar=True) for key, name in zip(keys, lite.inputs)}
        finish(r, lite, "Range", **attrs, dtype=r.types[lite.inputs[0]].dtype)
    else:
        finish(r, lite, "Range", **{key: lite.attrs[key] for key in keys})


@reads("OneHot")
def _one_hot(r: Reading, lite: Node) -> None:
    indices, depth, *values = lite.inputs
    if len(values) == 1:  # As ONNX has it: off, then on.
        off, on = (r.folded("Gather", values[0], r.ints(index)) for index in (0, 1))
    else:
        on, off = (r.reshaped(value, ()) for value in values)
        # In this form a negative index selects nothing.
        indices = r.add("Where", r.add("Less", indices, r.ints(0)), r.reshaped(depth, ()), indices)
    finish(r, lite, "OneHot", indices, off, on, depth=r.attribute(depth, scalar=True), axis=lite.attrs["axis"])


@reads("FormatTranspose")
def _format_transpose(r: Reading, lite: Node) -> None:
    source, target = lite.attrs["src_format"], lite.attrs["dst_format"]
    if not {source, target} <= {"NCHW", "NHWC"}:
        raise ValueError(f"it is supported between NCHW and NHWC, not from {source} to {target}")
    finish(r, lite, "Transpose", lite.inputs[0], perm=tuple(map(source.index, target)))


@reads("ScatterNd")
def _scatter(r: Reading, lite: Node) -> None:
    indices, updates, shape = lite.inputs
    blank = r.add("Expand", r.add("CastLike", r.scalar(0), updates), shape=r.attribute(shape))
    finish(r, lite, "ScatterND", blank, indices, updates)


@reads("Triu", "Tril")
def _triangle(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    rows, columns = (
        r.add("Range", start=0, limit=r.attribute(r.length(x, axis), scalar=True), delta=1) for axis in (-2, -1)
    )
    above = r.add("Sub", columns, r.add("Unsqueeze", rows, axes=(1,)))
    kept = r.add(
        "GreaterEqual" if lite.op == "Triu" else "LessEqual", above, r.reshaped(lite.input(1) or r.ints(0), ())
    )
    finish(r, lite, "Where", kept, x, r.add("CastLike", r.scalar(0), x))
