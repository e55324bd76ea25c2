"""Lite's forward ops that take more than a row of the table to read."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mstrain.formats.ms import wire
from mstrain.formats.ms.reading import Reading
from mstrain.formats.ms.table import MOST_POOL_PADS, PAD_MODES, counterpart
from mstrain.formats.ms.tensors import dtype_of
from mstrain.graph import RANDOM_KEY, Node, narrow_dtype
from mstrain.graph.enums import Activation, Layout, Reduction

Expansion = Callable[[Reading, Node], object]
EXPANSIONS: dict[str, Expansion] = {}

_END = 2**31 - 1


def reads(*primitives: str) -> Callable[[Expansion], Expansion]:
    """Register a function that appends our nodes for a node of one of Lite's `primitives`."""

    def register(function: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(primitives, function))
        return function

    return register


def translate(r: Reading, lite: Node) -> None:
    """Append our nodes for `lite`. A fused activation becomes a node of its own."""
    fused = lite.attrs.get("activation_type", "NO_ACTIVATION")
    if fused != "NO_ACTIVATION" and not lite.op.startswith(("Activation", "Conv2DBackprop")):
        if "Pool" in lite.op and fused not in ("RELU", "RELU6"):
            raise ValueError(f"it has a fused {fused}, which Lite would silently drop")
        plain = r.fresh(f"{lite.outputs[0]}/linear")
        translate(r, lite.replace(outputs=(plain,), attrs={**lite.attrs, "activation_type": "NO_ACTIVATION"}))
        fields = wire.defaults("Activation") | {"activation_type": fused}
        translate(r, Node("Activation", (plain,), lite.outputs, fields, f"{lite.name}/activation"))
    elif lite.op in EXPANSIONS:
        EXPANSIONS[lite.op](r, lite)
    else:
        r.append(counterpart(r, lite))


def finish(r: Reading, lite: Node, op: str, /, *inputs: str, **attrs: Any) -> None:
    """Append the node that gives the first output of `lite`."""
    r.add(op, *inputs, output=lite.outputs[0], **attrs)


def affine(r: Reading, x: str, scale: float, shift: float) -> str:
    x = x if scale == 1 else r.add("Mul", x, r.scalar(scale))
    return x if shift == 0 else r.add("Add", x, r.scalar(shift))


@reads("Depend", "QuantDTypeCast", "DynamicQuant")
def _same_value(r: Reading, lite: Node) -> None:
    """Quantised values stay floats. The reader rounds those whose tensor has a fixed scale."""
    finish(r, lite, "Identity", lite.inputs[0])


@reads("Cast")
def _cast(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    if narrow_dtype(node.attrs["dtype"]) == r.types[lite.inputs[0]].dtype:
        finish(r, lite, "Identity", lite.inputs[0])
    else:
        r.append(node)


@reads("Activation")
def _activation(r: Reading, lite: Node) -> None:
    x, kind = lite.inputs[0], lite.attrs["activation_type"]
    if kind == "HARD_TANH":
        finish(r, lite, "Clip", x, r.scalar(lite.attrs["min_val"]), r.scalar(lite.attrs["max_val"]))
    elif kind == "FAST_GELU":
        finish(r, lite, "Mul", x, r.add("Activation", affine(r, x, 1.702, 0), kind=Activation.SIGMOID))
    elif kind == "SOFTSIGN":
        finish(r, lite, "Activation", x, kind=Activation.SOFTSIGN)
    elif kind in ("ABS", "SIGN"):
        finish(r, lite, kind.title(), x)
    else:
        r.append(counterpart(r, lite))


@reads("Clip")
def _clip(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    stored = (lite.input(1), lite.input(2))
    limits = (lite.attrs["min"], lite.attrs["max"])
    bounds = (name or r.folded("Cast", r.scalar(limit), dtype=r.types[x].dtype) for name, limit in zip(stored, limits))
    finish(r, lite, "Clip", x, *bounds)


@reads("ExpFusion")
def _exp(r: Reading, lite: Node) -> None:
    rate = 1 if lite.attrs["base"] == -1 else math.log(lite.attrs["base"])
    finish(r, lite, "Exp", affine(r, lite.inputs[0], rate * lite.attrs["scale"], rate * lite.attrs["shift"]))


@reads("PowFusion")
def _pow(r: Reading, lite: Node) -> None:
    finish(r, lite, "Pow", affine(r, lite.inputs[0], lite.attrs["scale"], lite.attrs["shift"]), lite.inputs[1])


@reads("FloorDiv")
def _floor_div(r: Reading, lite: Node) -> None:
    """Lite's integer form rounds toward zero."""
    finish(r, lite, "FloorDiv" if r.types[lite.inputs[0]].is_float else "Div", *lite.inputs)


@reads("SquaredDifference")
def _squared_difference(r: Reading, lite: Node) -> None:
    finish(r, lite, "Square", r.add("Sub", *lite.inputs))


@reads("Eltwise")
def _eltwise(r: Reading, lite: Node) -> None:
    op, result = {"PROD": "Mul", "SUM": "Add", "MAXIMUM": "Maximum"}[lite.attrs["mode"]], lite.inputs[0]
    for term in lite.inputs[1:-1]:
        result = r.add(op, result, term)
    finish(r, lite, op, result, lite.inputs[1:][-1])


@reads("ScaleFusion")
def _scale(r: Reading, lite: Node) -> None:
    x, scale, *offset = lite.inputs
    rank = len(r.shape(x))
    shape = r.shape(scale) + (1,) * (rank - lite.attrs["axis"] % rank - len(r.shape(scale)))
    if offset:
        finish(r, lite, "Add", r.add("Mul", x, r.reshaped(scale, shape)), r.reshaped(offset[0], shape))
    else:
        finish(r, lite, "Mul", x, r.reshaped(scale, shape))


@reads("PReLUFusion")
def _prelu(r: Reading, lite: Node) -> None:
    """The slopes belong to the last axis, whatever their own shape says."""
    x, slope = lite.inputs
    finish(r, lite, "PRelu", x, r.reshaped(slope, (r.types[slope].size,)))


@reads("GLU")
def _glu(r: Reading, lite: Node) -> None:
    values, gates = r.add_many("Split", 2, lite.inputs[0], axis=lite.attrs["axis"], count=2)
    finish(r, lite, "Mul", values, r.add("Activation", gates, kind=Activation.SIGMOID))


@reads("Dropout")
def _dropout(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    if not 0 <= node.attrs["rate"] <= 1:
        raise ValueError(f"keep_prob: expected a number from 0 to 1, got {lite.attrs['keep_prob']}")
    if r.training:
        attrs = {**node.attrs, "stream": len(r.readers(RANDOM_KEY))}
        node = Node("DropoutTraining", (lite.inputs[0], RANDOM_KEY), lite.outputs, attrs, lite.name)
    r.append(node)


@reads("Conv2DFusion", "Conv2dTransposeFusion")
def _conv(r: Reading, lite: Node) -> None:
    shape = r.shape(lite.inputs[1])
    if len(shape) != 4 or lite.attrs["kernel_size"] not in ((), shape[1:3]):
        raise ValueError(f"its kernel_size {lite.attrs['kernel_size'][:8]} does not match its weight of shape {shape}")
    node = counterpart(r, lite, groups=lite.attrs["group"] or shape[0])
    if node.op == "ConvTranspose" and lite.attrs["pad_mode"] == "SAME":
        axes = zip(
            shape[1:3],
            *(node.attrs[key] or (one, one) for key, one in (("strides", 1), ("dilations", 1), ("output_pads", 0))),
        )
        excess = [((size - 1) * dilation + 1 - stride, extra) for size, stride, dilation, extra in axes]
        pads = tuple((before := int((cells - extra) / 2), cells - before) for cells, extra in excess)
        node = node.replace(attrs={**node.attrs, "pads": pads})
    r.append(node)


@reads("MaxPoolFusion", "AvgPoolFusion")
def _pool(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    if len(r.shape(x)) != 4:
        raise ValueError(f"expected an image of rank 4, got shape {r.shape(x)}")
    if lite.attrs["global"]:
        kind = Reduction.MAX if lite.op == "MaxPoolFusion" else Reduction.MEAN
        return finish(r, lite, "Reduce", x, kind=kind, axes=(1, 2), keepdims=True)
    node = counterpart(r, lite)
    if not isinstance(node.attrs["pads"], str):
        if max(lite.attrs["pad"], default=0) > MOST_POOL_PADS:
            raise ValueError(f"its pads {lite.attrs['pad']} are past Lite's limit of {MOST_POOL_PADS}")
        # Lite gives one result even where the window is larger than the input.
        axes = zip(node.attrs["pads"], node.attrs["window"], r.shape(x)[1:3], strict=True)
        pads = tuple((before, max(after, window - size - before)) for (before, after), window, size in axes)
        r.stretch += sum(map(sum, pads)) - sum(lite.attrs["pad"])
        node = node.replace(attrs={**node.attrs, "pads": pads})
    r.append(node)


@reads("FullConnection")
def _full_connection(r: Reading, lite: Node) -> None:
    x, w, *bias = lite.inputs
    if lite.attrs["use_axis"]:
        leading = (0,) * (lite.attrs["axis"] % len(r.shape(x)))
        shape = (*leading, r.shape(w)[1])
    else:
        shape = (-1, r.shape(w)[1])
    if len(shape) != len(r.shape(x)) or r.shape(x)[-1] != shape[-1]:
        x = r.add("Reshape", x, shape=shape, copy_zeros=True)
    finish(r, lite, "MatMul", x, w, *bias, transpose_b=True)


@reads("FusedBatchNorm")
def _fused_batch_norm(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    x, scale, offset, *statistics = node.inputs
    if r.training and lite.attrs["mode"]:
        # A layer that runs twice in a step moves its statistics twice.
        current = [r.updates.pop(name, name) for name in statistics]
        moved = [r.fresh(f"{name}/next") for name in statistics]
        outputs = (lite.outputs[0], lite.output(3), lite.output(4), *moved)
        attrs = {**node.attrs, "unbiased": len(r.shape(x)) != 2}
        r.append(Node("BatchNormTraining", (x, scale, offset, *current), outputs, attrs, lite.name))
        for name, value in zip(statistics, moved):
            r.update(name, value)
        statistics = []
    else:
        # The converter copies another framework's momentum, which weights the old value, as it is.
        r.append(counterpart(r, lite, momentum=1 - lite.attrs["momentum"]) if r.foreign else node)
    for output, value in zip(lite.outputs[1:], (scale, offset, *statistics)):
        r.add("Identity", value, output=output)


@reads("BatchNorm")
def _batch_norm(r: Reading, lite: Node) -> None:
    x, mean, var = lite.inputs
    finish(r, lite, "BatchNorm", x, "", "", mean, var, epsilon=lite.attrs["epsilon"])


@reads("LayerNormFusion")
def _layer_norm(r: Reading, lite: Node) -> None:
    x, *parameters = lite.inputs
    shape = r.shape(x)[lite.attrs["begin_params_axis"] :]
    parameters = [
        r.reshaped(name, shape)
        if r.types[name].size == math.prod(shape) and len(r.shape(name)) == 1 and len(shape) < len(r.shape(x))
        else name
        for name in parameters
    ]
    r.append(counterpart(r, lite.replace(inputs=(x, *parameters))))


@reads("InstanceNorm")
def _instance_norm(r: Reading, lite: Node) -> None:
    """This op goes by its input's label, which a Transpose before it sets. The channel count settles most cases."""
    x, scale, offset = lite.inputs
    shape, channels, before = r.shape(x), r.types[scale].size, r.producers.get(x)
    first = shape[1] == channels
    if first and shape[-1] == channels and len(shape) == 4:
        if before and before.op == "Transpose":
            first = before.attrs["perm"] == (0, 3, 1, 2)
        else:
            first = r.records.get(x, {}).get("format") == "NCHW"
    layout = Layout.CHANNELS_FIRST if first else Layout.CHANNELS_LAST
    finish(r, lite, "GroupNorm", x, scale, offset, epsilon=lite.attrs["epsilon"], layout=layout)


@reads("GroupNormFusion")
def _group_norm(r: Reading, lite: Node) -> None:
    attrs = {"groups": lite.attrs["num_groups"], "epsilon": lite.attrs["epsilon"], "layout": Layout.CHANNELS_FIRST}
    finish(r, lite, "GroupNorm", *lite.inputs, **attrs)


@reads("Squeeze", "Unsqueeze")
def _unit_axes(r: Reading, lite: Node) -> None:
    axes = r.numbers(lite.inputs[1]) if lite.input(1) else lite.attrs["axis"]
    r.append(counterpart(r, lite.replace(inputs=lite.inputs[:1]), axes=axes))


@reads("L2NormalizeFusion")
def _l2_normalize(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    total = r.add("Reduce", r.add("Square", x), kind=Reduction.SUM, axes=lite.attrs["axis"], keepdims=True)
    floor = r.scalar(max(lite.attrs["epsilon"], 1e-6))
    finish(r, lite, "Mul", x, r.add("Rsqrt", r.add("Maximum", total, floor)))


@reads("ReduceFusion")
def _reduce(r: Reading, lite: Node) -> None:
    x, mode, coefficient = lite.inputs[0], lite.attrs["mode"], 1.0
    axes = lite.inputs[1:2]
    if lite.attrs["reduce_to_end"]:
        axes = (r.ints(range(len(r.shape(x)))[r.numbers(lite.inputs[1])[0] :]),)
        coefficient = lite.attrs["coeff"] or 1.0
    if mode in ("ReduceSumSquare", "ReduceL2", "ReduceASum"):
        x = r.add("Abs" if mode == "ReduceASum" else "Square", x)
        lite = lite.replace(attrs={**lite.attrs, "mode": "ReduceSum"})
    node = counterpart(r, lite.replace(inputs=(x, *axes)))
    if mode != "ReduceL2" and coefficient == 1:
        return r.append(node)
    total = r.add("Reduce", x, **node.attrs)
    finish(r, lite, "Identity", affine(r, r.add("Sqrt", total) if mode == "ReduceL2" else total, coefficient, 0))


@reads("Reshape")
def _reshape(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    shape = node.attrs["shape"]
    r.append(node.replace(attrs={"shape": shape}) if isinstance(shape, tuple) and 0 not in shape else node)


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
    sizes = r.numbers(lite.inputs[1]) if lite.input(1) else lite.attrs["size_splits"]
    sizes = sizes if any(sizes) else ()
    if -1 in sizes:
        rest = r.shape(lite.inputs[0])[lite.attrs["axis"]] - sum(sizes) - 1
        sizes = tuple(rest if size == -1 else size for size in sizes)
    r.append(counterpart(r, lite.replace(inputs=lite.inputs[:1]), sizes=sizes, count=len(lite.outputs)))


@reads("TileFusion")
def _tile(r: Reading, lite: Node) -> None:
    x, axes = lite.inputs[0], lite.attrs["dims"] or tuple(range(r.types[lite.inputs[1]].size))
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


@reads("SliceFusion")
def _slice(r: Reading, lite: Node) -> None:
    x, starts, sizes = lite.inputs
    ends = r.folded("Where", r.folded("Less", sizes, r.ints(0)), r.ints(_END), r.folded("Add", starts, sizes))
    finish(r, lite, "Slice", x, starts=r.attribute(starts), ends=r.attribute(ends), axes=lite.attrs["axes"])


@reads("StridedSlice")
def _strided_slice(r: Reading, lite: Node) -> None:
    x, starts, ends = lite.inputs[:3]
    if len(lite.inputs) == 5:  # As ONNX has it, with axes and without masks.
        axes, steps = map(r.attribute, lite.inputs[3:])
        return finish(r, lite, "Slice", x, starts=r.attribute(starts), ends=r.attribute(ends), axes=axes, steps=steps)
    attrs, shrunk, added = sliced_axes(r, lite, len(r.shape(x)), starts, ends, lite.input(3))
    steps = [("Slice", attrs)] * bool(attrs["axes"])
    steps += [("Squeeze", {"axes": shrunk})] * bool(shrunk) + [("Unsqueeze", {"axes": added})] * bool(added)
    for op, attrs in steps[:-1]:
        x = r.add(op, x, **attrs)
    op, attrs = steps[-1] if steps else ("Identity", {})
    finish(r, lite, op, x, **attrs)


def sliced_axes(
    r: Reading, lite: Node, rank: int, starts: str, ends: str, strides: str
) -> tuple[dict[str, Any], tuple[int, ...], tuple[int, ...]]:
    """Apply the masks of a strided slice.

    Returns:
        The attributes of a Slice, the axes to squeeze after it, and the axes to add after that.
    """
    count = r.types[starts].size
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
        ends = masked(shrink, r.folded("Where", is_last, r.ints(_END), r.folded("Add", starts, r.ints(1))), ends)
    starts = masked(whole_start & ~shrink, r.ints(np.where(steps > 0, 0, _END)), starts)
    ends = masked(whole_end & ~shrink, r.ints(np.where(steps > 0, _END, -_END)), ends)
    if len(entries) < count:
        starts, ends = (r.folded("Gather", bound, r.ints(entries)) for bound in (starts, ends))
    attrs = {
        "starts": r.attribute(starts),
        "ends": r.attribute(ends),
        "axes": tuple(axes[entries].tolist()),
        "steps": tuple(steps[entries].tolist()),
    }
    return attrs, tuple(axes[entries][shrink[entries]].tolist()), tuple(added.tolist())


@reads("PadFusion")
def _pad(r: Reading, lite: Node) -> None:
    x = lite.inputs[0]
    pairs = lite.input(1) or r.ints([row["data"] for row in lite.attrs["paddings"]["data"]])
    pads = r.folded("Transpose", r.folded("Reshape", pairs, shape=(-1, 2)))
    value = lite.input(2) or (r.scalar(lite.attrs["constant_value"]) if lite.attrs["constant_value"] else "")
    axes = tuple(range(len(r.shape(x))))[-r.shape(pads)[1] :]
    finish(r, lite, "Pad", x, value, pads=r.attribute(pads), axes=axes, mode=PAD_MODES[lite.attrs["padding_mode"]])


@reads("Fill", "FillV2", "ConstantOfShape", "ZerosLike", "OnesLike")
def _fill(r: Reading, lite: Node) -> None:
    if lite.op.endswith("Like"):
        value = r.constant(np.array(lite.op == "OnesLike", r.types[lite.inputs[0]].dtype), f"{lite.name}/value")
        shape = r.add("Shape", lite.inputs[0])
    elif lite.op == "ConstantOfShape":
        number = np.array(lite.attrs["value"][0]).astype(dtype_of(lite.attrs["data_type"] or 43))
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


@reads("ReverseV2")
def _reverse(r: Reading, lite: Node) -> None:
    axes = lite.attrs["axis"]
    count = len(axes)
    finish(
        r, lite, "Slice", lite.inputs[0], starts=(-1,) * count, ends=(-_END,) * count, axes=axes, steps=(-1,) * count
    )
