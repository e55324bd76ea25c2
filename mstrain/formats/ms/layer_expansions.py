"""Lite's recurrent and resizing ops with their gradients, and its ops that move blocks or pick by index."""

from typing import Any

import numpy as np

from mstrain.formats.ms.expansions import finish, reads
from mstrain.formats.ms.reading import Reading
from mstrain.formats.ms.step_expansions import gradient_of, zeros
from mstrain.formats.ms.table import counterpart
from mstrain.graph import Node, Ref
from mstrain.graph.enums import Reduction
from mstrain.ops.lite import unpacked_lstm


@reads("LSTM")
def _lstm(r: Reading, lite: Node) -> None:
    unsupported = ("zoneout_cell", "zoneout_hidden", "proj_size")
    if any(lite.attrs[key] for key in unsupported) or lite.attrs["num_layers"] > 1 or len(lite.inputs) not in (4, 6):
        raise ValueError("it is supported for one layer, without zoneout or projection")
    if len(lite.inputs) == 6:
        return r.append(counterpart(r, lite))
    x, h, _, w = map(r.shape, lite.inputs)
    if h[0] != 1 + lite.attrs["bidirectional"]:
        raise ValueError(f"its state of shape {h} does not match bidirectional={lite.attrs['bidirectional']}")
    r.lstm_inputs[lite.outputs[0]] = lite.inputs
    if r.training:
        r.append(Node("PackedLSTM", lite.inputs, lite.outputs[:3]))
    else:
        for output, value in zip(lite.outputs, r.inline(unpacked_lstm(w, x[2], h[2], h[0]), lite.inputs)):
            r.add("Identity", value, output=output)
    # The gradient is computed from the inputs, so the saved gates are mere tokens.
    for output in lite.outputs[3:]:
        r.add("Identity", r.scalar(0), output=output)


@reads("LSTMGrad", "LSTMGradData")
def _lstm_grad(r: Reading, lite: Node) -> None:
    if lite.op == "LSTMGrad":
        inputs, incoming = lite.inputs[:4], lite.inputs[7:10]
    else:
        inputs, incoming = r.lstm_inputs[lite.inputs[0]], lite.inputs[1:4]
    gradient_of(r, "PackedLSTM", {}, inputs, incoming, (*lite.outputs, r.fresh(f"{lite.name}/weight"))[:4])


@reads("LSTMGradWeight")
def _lstm_weight_grad(r: Reading, lite: Node) -> None:
    """The LSTMGradData that shares its `y` has computed it."""
    inputs = r.lstm_inputs[lite.inputs[2]]
    gradients = [node for node in r.readers(inputs[3]) if node.op == "Gradient" and node.inputs[:4] == inputs]
    if len(gradients) != 1:
        raise ValueError(f"expected one LSTMGradData for its LSTM, found {len(gradients)}")
    finish(r, lite, "Identity", gradients[0].outputs[3])


@reads("Resize")
def _resize(r: Reading, lite: Node) -> None:
    """Input 1 holds two sizes, or sizes or scales for all four axes."""
    x, target = lite.inputs[0], lite.input(1)
    if len(r.shape(x)) != 4 or lite.attrs["preserve_aspect_ratio"]:
        raise ValueError("it is supported for images of rank 4, without preserve_aspect_ratio")
    target = target or r.ints([lite.attrs["new_height"], lite.attrs["new_width"]])
    if r.types[target].size == 4:
        target = r.folded("Gather", r.folded("Reshape", target, shape=(4,)), r.ints([1, 2]))
    if r.types[target].is_float:
        lengths = r.add("Cast", r.add("Gather", r.add("Shape", x), r.ints([1, 2])), dtype=np.dtype(np.float32))
        target = r.add("Cast", r.add("Mul", lengths, target), dtype=np.dtype(np.int32))
    r.append(counterpart(r, lite.replace(inputs=(x, target))))


@reads("ResizeGrad")
def _resize_grad(r: Reading, lite: Node) -> None:
    """Input 1 is the image that was resized, or its two sizes."""
    dy, like = lite.inputs[:2]
    batch, height, width, channels = r.shape(dy)
    sizes = r.shape(like)[1:3] if len(r.shape(like)) == 4 else r.numbers(like)[-2:]
    mode = "ALIGN_CORNERS" if lite.attrs["align_corners"] else "ASYMMETRIC"
    x = zeros(r, (batch, *sizes, channels))
    fields = {"method": "NEAREST" if lite.attrs["method"] == "NEAREST" else "LINEAR", "coordinate_transform_mode": mode}
    forward = counterpart(r, Node("Resize", (x, r.ints([height, width])), lite.outputs, fields))
    gradient_of(r, "Resize", dict(forward.attrs), (x,), (dy,), lite.outputs)


@reads("LRN")
def _local_response_norm(r: Reading, lite: Node) -> None:
    size = 2 * lite.attrs["depth_radius"] + 1
    attrs = {"size": size, "alpha": lite.attrs["alpha"] * size, "beta": lite.attrs["beta"], "bias": lite.attrs["bias"]}
    finish(r, lite, "LRN", lite.inputs[0], **attrs)


def _size(r: Reading, x: str, axis: int) -> str:
    return r.add("Gather", r.add("Shape", x), r.ints([axis]))


def _reshape(r: Reading, x: str, *sizes: str | int, **options: Any) -> str:
    parts = (size if isinstance(size, str) else r.ints([size]) for size in sizes)
    return r.add("Reshape", x, shape=Ref(r.add("Concat", *parts, axis=0)), **options)


def _times(r: Reading, x: str, axis: int, op: str, factor: int) -> str:
    return r.add(op, _size(r, x, axis), r.ints(factor))


@reads("DepthToSpace")
def _depth_to_space(r: Reading, lite: Node) -> None:
    x, block = lite.inputs[0], lite.attrs["block_size"]
    channels, by_channel = r.shape(x)[3] // block**2, lite.attrs["mode"] == "CRD"
    parts = (channels, block, block) if by_channel else (block, block, channels)
    cells = r.add("Reshape", x, shape=(0, 0, 0, *parts), copy_zeros=True)
    cells = r.add("Transpose", cells, perm=(0, 1, 4, 2, 5, 3) if by_channel else (0, 1, 3, 2, 4, 5))
    _reshape(r, cells, -1, *(_times(r, x, axis, "Mul", block) for axis in (1, 2)), channels, output=lite.outputs[0])


@reads("SpaceToDepth", "SpaceToBatch", "SpaceToBatchND")
def _from_space(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    (down, across), pads = _blocks(r, lite, "paddings")
    x = r.add("Pad", x, pads=pads, axes=(1, 2)) if any(pads) else x
    height, width, channels = _times(r, x, 1, "Div", down), _times(r, x, 2, "Div", across), r.shape(x)[3]
    cells = _reshape(r, x, -1, height, down, width, across, channels)
    to_depth = lite.op == "SpaceToDepth"
    cells = r.add("Transpose", cells, perm=(0, 1, 3, 2, 4, 5) if to_depth else (2, 4, 0, 1, 3, 5))
    _reshape(r, cells, -1, height, width, channels * (down * across if to_depth else 1), output=lite.outputs[0])


@reads("BatchToSpace", "BatchToSpaceND")
def _batch_to_space(r: Reading, lite: Node) -> None:
    x, ((down, across), crops) = lite.inputs[0], _blocks(r, lite, "crops")
    cells = _reshape(r, x, down, across, -1, _size(r, x, 1), _size(r, x, 2), r.shape(x)[3])
    cells = r.add("Transpose", cells, perm=(2, 3, 0, 4, 1, 5))
    whole = _reshape(r, cells, -1, _times(r, x, 1, "Mul", down), _times(r, x, 2, "Mul", across), r.shape(x)[3])
    finish(r, lite, "Pad", whole, pads=tuple(-crop for crop in crops), axes=(1, 2))


def _blocks(r: Reading, lite: Node, field: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The block's two sizes, and the cells before and then after each space axis."""
    block = r.numbers(lite.inputs[1]) if lite.input(1) else lite.attrs.get("block_shape") or lite.attrs["block_size"]
    rows = (lite.attrs.get(field) or {}).get("data", ())
    edges = r.numbers(lite.inputs[2]) if lite.input(2) else [cells for row in rows for cells in row["data"]]
    top, bottom, left, right = edges or (0, 0, 0, 0)
    return (block, block) if isinstance(block, int) else block, (top, left, bottom, right)


@reads("Crop")
def _crop(r: Reading, lite: Node) -> None:
    x, like = lite.inputs
    axes = tuple(range(len(r.shape(x))))[lite.attrs["axis"] :]
    starts = lite.attrs["offsets"] * (len(axes) if len(lite.attrs["offsets"]) == 1 else 1)
    ends = r.add("Add", r.add("Gather", r.add("Shape", like), r.ints(axes)), r.ints(starts))
    finish(r, lite, "Slice", x, starts=starts, ends=Ref(ends), axes=axes)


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
        r.add("Range", start=0, limit=r.attribute(_size(r, x, axis), scalar=True), delta=1) for axis in (-2, -1)
    )
    above = r.add("Sub", columns, r.add("Unsqueeze", rows, axes=(1,)))
    kept = r.add(
        "GreaterEqual" if lite.op == "Triu" else "LessEqual", above, r.reshaped(lite.input(1) or r.ints(0), ())
    )
    finish(r, lite, "Where", kept, x, r.add("CastLike", r.scalar(0), x))


@reads("ArgMaxFusion", "ArgMinFusion")
def _arg_extreme(r: Reading, lite: Node) -> None:
    """With two outputs it gives indices and values; with `out_max_value`, values alone."""
    x, axis, count, largest = lite.inputs[0], lite.attrs["axis"], max(lite.attrs["top_k"], 1), lite.op == "ArgMaxFusion"
    if count == 1 and len(lite.outputs) == 1 and not lite.attrs["out_max_value"]:
        return r.append(counterpart(r, lite.replace(attrs={**lite.attrs, "top_k": 1})))
    values, indices = r.add_many("TopK", 2, x, count=count, axis=axis, largest=largest)
    results = (values,) if lite.attrs["out_max_value"] and len(lite.outputs) == 1 else (indices, values)
    for output, value in zip(lite.outputs, results):
        if count == 1 and not lite.attrs["keep_dims"]:
            r.add("Squeeze", value, output=output, axes=(axis,))
        else:
            r.add("Identity", value, output=output)


@reads("All")
def _all(r: Reading, lite: Node) -> None:
    axes = r.attribute(lite.inputs[1]) if lite.input(1) else ()
    finish(r, lite, "Reduce", lite.inputs[0], kind=Reduction.ALL, axes=axes, keepdims=bool(lite.attrs["keep_dims"]))
