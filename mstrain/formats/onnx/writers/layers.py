"""Convolutions, pools, normalisations, recurrent layers and resampling."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mstrain.formats.decompositions.windows import Shape, crops_of, flat_pads, path_of, transposed_crops
from mstrain.formats.onnx import names
from mstrain.formats.onnx.emitter import OnnxBuilder, fixed, type_code, writer
from mstrain.formats.onnx.hints import FLOAT, INT
from mstrain.graph import Node, Ref
from mstrain.graph.enums import Padding, Rounding
from mstrain.graph.windows import Ints
from mstrain.ops import OPS, attributes
from mstrain.ops.recurrent import Gates
from mstrain.passes.analysis.sizes import Sizes

_AUTO_PADS = {ours: theirs for theirs, ours in names.AUTO_PADS.items()}
_GATES = {form.kind: (op_type, form) for op_type, form in names.GATES.items()}


def _path(sizes: Shape, window: Any, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """ONNX's attributes for the path of a window over an image of these `sizes`."""
    strides, pads, dilations = attrs["strides"], fixed(attrs["pads"]), attrs["dilations"]
    path = {"strides": strides, "dilations": dilations if max(dilations, default=1) > 1 else ()}
    if pads == Padding.VALID:
        return path
    if isinstance(pads, str):
        if not path["dilations"]:
            return path | {"auto_pad": _AUTO_PADS[Padding(pads)]}
        # ONNX Runtime has no automatic pads for a dilated window. At stride 1 they are the same for every size.
        sizes = _fixed_sizes(sizes) if max(strides, default=1) > 1 else window
        pads = path_of(sizes, window, {"strides": strides, "pads": pads, "dilations": dilations}).pads
    return path | {"pads": flat_pads(pads)}


def _space(builder: OnnxBuilder, x: str) -> Shape:
    return (None,) if builder.known_rank(x) is None else builder.shape(x)[2:]


def _fixed_sizes(sizes: Shape) -> Any:
    if None in sizes:
        raise ValueError("ONNX can express its padding only for an image of fixed size")
    return sizes


def _vector(builder: OnnxBuilder, name: str) -> str:
    return name if not name or builder.known_rank(name) == 1 else builder.add("Reshape", name, builder.vector(-1))


def _has_usual_pads(node: Node, sizes: Sizes) -> bool:
    """Whether no pad is negative, and no output pad as long as a stride."""
    attrs = attributes(node)
    if node.refs:
        return True  # The writer says that they must be fixed.
    if node.op == "Conv":
        return isinstance(attrs["pads"], str) or min(flat_pads(attrs["pads"]), default=0) >= 0
    extras = np.array(attrs["output_pads"] or 0)
    within_stride = np.all((extras >= 0) & (extras < (attrs["strides"] or 1)))
    return bool(within_stride and np.min(transposed_crops(node, sizes)) >= 0)


@writer("Conv", when=_has_usual_pads)
def conv(builder: OnnxBuilder, x: str, w: str, bias: str = "", *, groups: int, **attrs: Any) -> str:
    path = _path(_space(builder, x), _space(builder, w), attrs)
    inputs = builder.cast(x, FLOAT), builder.cast(w, FLOAT), _vector(builder, bias)
    y = builder.add("Conv", *inputs, **path, group=groups)
    return y if builder.dtype(w) == FLOAT else builder.add("Cast", builder.add("Round", y), to=type_code(np.int64))


@writer("ConvTranspose", when=_has_usual_pads)
def conv_transpose(builder: OnnxBuilder, x: str, w: str, bias: str = "", **attrs: Any) -> str:
    fixed(attrs["pads"])
    pads = flat_pads(crops_of(attrs, builder.shape(w)[2:]))
    path = {"strides": attrs["strides"], "dilations": attrs["dilations"], "output_padding": attrs["output_pads"]}
    return builder.add("ConvTranspose", x, w, _vector(builder, bias), **path, pads=pads, group=attrs["groups"])


@writer("DeformConv")
def deform_conv(builder: OnnxBuilder, *inputs: str, groups: int, offset_groups: int, **attrs: Any) -> str:
    path = _path(_space(builder, inputs[0]), _space(builder, inputs[1]), attrs)
    return builder.add("DeformConv", *inputs, **path, group=groups, offset_group=offset_groups)


@writer("MaxPool", "AvgPool", "LpPool", "MaxPoolIndices")
def pool(builder: OnnxBuilder, x: str, *, window: Ints, **given: Any) -> str:
    attrs, op, sizes = OPS["MaxPool"].defaults | given, builder.node.op, _space(builder, x)
    rounding, skips_cells = attrs["rounding"], np.greater(attrs["strides"] or 1, window).any()
    if rounding == Rounding.CEIL_ALL or (attrs["pads"] in (Padding.SAME, Padding.SAME_LOWER) and skips_cells):
        exact = path_of(_fixed_sizes(sizes), window, attrs)
        if rounding == Rounding.CEIL_ALL and exact != path_of(sizes, window, attrs | {"rounding": Rounding.CEIL}):
            raise ValueError("its last window starts in the padding, and ONNX drops such a window")
        attrs["pads"] = exact.pads
    path = _path(sizes, window, attrs) | {"kernel_shape": window}
    if rounding != Rounding.FLOOR and "auto_pad" not in path:
        path["ceil_mode"] = 1
        # Only from this opset on does shape inference drop a window that starts in the padding.
        builder.need(22)
    if op == "MaxPoolIndices":
        return builder.add_many("MaxPool", 2, x, **path, storage_order=int(attrs["column_major"]))[1]
    if op == "AvgPool":
        return builder.add("AveragePool", x, **path, count_include_pad=int(attrs["count_pads"]))
    return builder.add(op, x, **path, p=attrs.get("order"))


def _affine(builder: OnnxBuilder, scale: str, offset: str, shape: str) -> tuple[str, str]:
    """The scale and offset, with ones and zeros of `shape` for any that is absent."""
    scale = scale or builder.add("Expand", builder.constant(1.0), shape)
    return scale, offset or builder.add("Expand", builder.constant(0.0), shape)


@writer("BatchNorm")
def batch_norm(builder: OnnxBuilder, x: str, *vectors: str, epsilon: float, momentum: float) -> str:
    scale, offset, mean, var = (_vector(builder, name) for name in vectors)
    inputs = x, *_affine(builder, scale, offset, builder.add("Shape", mean)), mean, var
    return builder.add("BatchNormalization", *inputs, epsilon=float(epsilon), momentum=float(1 - momentum))


@writer("GroupNorm")
def group_norm(builder: OnnxBuilder, x: str, scale: str = "", offset: str = "", *, groups: int, epsilon: float) -> str:
    channels = builder.add("Shape", x, start=1, end=2)
    weights = _affine(builder, _vector(builder, scale), _vector(builder, offset), channels)
    if not groups:
        return builder.add("InstanceNormalization", x, *weights, epsilon=float(epsilon))
    # GroupNormalization's function takes the variance as a difference of squares, which loses precision.
    neutral = (builder.constant(np.full(groups, fill, FLOAT)) for fill in (1, 0))
    y = builder.add("Reshape", x, builder.vector((0, groups, -1)))
    y = builder.add("InstanceNormalization", y, *neutral, epsilon=float(epsilon))
    rows = builder.add("Concat", builder.add("Shape", x, end=2), builder.vector(-1), axis=0)
    scale, offset = (builder.add("Unsqueeze", name, builder.vector(1)) for name in weights)
    y = builder.add("Add", builder.add("Mul", builder.add("Reshape", y, rows), scale), offset)
    return builder.add("Reshape", y, builder.add("Shape", x))


@writer("LayerNorm")
def layer_norm(
    builder: OnnxBuilder, x: str, scale: str = "", offset: str = "", *, axis: int, epsilon: float
) -> tuple[str, ...]:
    inputs = x, _affine(builder, scale, offset, builder.add("Shape", x, start=axis))[0], offset
    y = builder.add("LayerNormalization", *inputs, axis=axis, epsilon=float(epsilon))
    if not any(builder.node.outputs[1:]):
        return (y,)
    axes = builder.vector(tuple(range(axis, 0) if axis < 0 else range(axis, builder.rank(x))))
    mean = builder.add("ReduceMean", x, axes)
    centred = builder.add("Sub", x, mean)
    return y, mean, builder.add("ReduceMean", builder.add("Mul", centred, centred), axes)


@writer("LRN")
def local_response(builder: OnnxBuilder, x: str, *, size: int, **factors: float) -> str:
    return builder.add("LRN", x, size=size, **{key: float(value) for key, value in factors.items()})


@writer("RNN", "GRU", "LSTM")
def recurrent(
    builder: OnnxBuilder, x: str, w: str, r: str, bias: str = "", lengths: str = "", *states: str,
    direction: str, activations: Gates, clip: float | None, **flags: bool,
) -> tuple[str, ...]:  # fmt: skip
    forms = [(_GATES[kind], (alpha, beta)) for kind, alpha, beta in activations]
    attrs: dict[str, Any] = {key: int(value) for key, value in flags.items()}
    for index, key in enumerate(("activation_alpha", "activation_beta")):
        attrs[key] = tuple(float(values[index]) for (_, form), values in forms if len(form.parameters) > index)
    attrs |= {"activations": tuple(op_type for (op_type, _), _ in forms), "direction": str(direction), "clip": clip}
    lengths = lengths and builder.add("Cast", lengths, to=type_code(INT))
    count = 3 if builder.node.op == "LSTM" else 2
    attrs["hidden_size"] = builder.shape(r)[-1]
    return builder.add_many(builder.node.op, count, x, w, r, bias, lengths, *states, **attrs)


@writer("Resize")
def resize(builder: OnnxBuilder, x: str, *, sizes: Any, scales: Any, axes: Ints, roi: Any, **attrs: Any) -> str:
    defaults = OPS["Resize"].defaults
    given = {names.RESIZE[key]: value for key, value in attrs.items() if value != defaults[key]}
    given = {key: str(value) if isinstance(value, str) else value for key, value in given.items()}
    rank = builder.rank(x) if axes else 0
    axes = tuple(axis % rank for axis in axes)
    # Runtimes interpolate only the last axes.
    is_last = rank > 2 and axes == tuple(range(1, rank - 1))
    if is_last:
        x, axes = builder.channels_first(x, rank), tuple(range(2, rank))
    factors, targets = builder.optional(scales, FLOAT) if sizes == () else "", builder.optional(sizes)
    # ONNX Runtime's optimiser breaks a Resize that names its axes, so the first ones are spelt out.
    if axes and axes == tuple(range(axes[0], rank)) and roi == () and attrs["aspect"] == defaults["aspect"]:
        factors = factors and builder.add("Concat", builder.vector((1,) * axes[0], FLOAT), factors, axis=0)
        targets = targets and builder.add("Concat", builder.add("Shape", x, end=axes[0]), targets, axis=0)
        axes = ()
    y = builder.add("Resize", x, builder.optional(roi, FLOAT), factors, targets, axes=axes, **given)
    return builder.channels_last(y, rank) if is_last else y


@writer("GridSample")
def grid_sample(builder: OnnxBuilder, x: str, grid: str, *, mode: str, border: str, align_corners: bool) -> str:
    builder.need(20)
    return builder.add("GridSample", x, grid, mode=str(mode), padding_mode=border, align_corners=int(align_corners))


@writer("RoiAlign")
def roi_align(builder: OnnxBuilder, *inputs: str, sizes: Ints, samples: int, scale: float, **flags: bool) -> str:
    grid = {"output_height": sizes[0], "output_width": sizes[1], "sampling_ratio": samples}
    placing = "half_pixel" if flags["half_pixel"] else "output_half_pixel"
    modes = {"mode": "max" if flags["maximum"] else "avg", "coordinate_transformation_mode": placing}
    return builder.add("RoiAlign", *inputs, **grid, **modes, spatial_scale=float(scale))


@writer("Col2Im")
def col_to_image(builder: OnnxBuilder, columns: str, *, sizes: Any, window: Any, **attrs: Any) -> str:
    return builder.add("Col2Im", columns, builder.vector(sizes), builder.vector(window), **_path(sizes, window, attrs))


@writer("DFT")
def dft(builder: OnnxBuilder, x: str, *, axis: Any, length: Any, inverse: bool, onesided: bool) -> str:
    builder.need(20)
    inputs = x, builder.scalar(length), builder.scalar(axis)
    return builder.add("DFT", *inputs, inverse=int(inverse), onesided=int(onesided))


@writer("STFT")
def stft(builder: OnnxBuilder, x: str, window: str = "", *, step: Any, length: Any, onesided: bool) -> str:
    # PyTorch leaves out the last axis of a real signal, which ONNX's checker demands.
    x = builder.add("Unsqueeze", x, builder.vector(-1)) if builder.rank(x) == 2 else x
    return builder.add("STFT", x, builder.scalar(step), window, builder.scalar(length), onesided=int(onesided))


@writer("MelWeightMatrix")
def mel_weight_matrix(
    builder: OnnxBuilder, *, bins: Any, length: Any, sample_rate: Any, low: float | Ref, high: float | Ref
) -> str:
    counts = (builder.scalar(count) for count in (bins, length, sample_rate))
    return builder.add("MelWeightMatrix", *counts, builder.scalar(low, FLOAT), builder.scalar(high, FLOAT))
