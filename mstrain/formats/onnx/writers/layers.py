"""Convolutions, pools, normalisations, recurrent layers and resampling."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mstrain.formats.onnx import names
from mstrain.formats.onnx.emitter import OnnxBuilder, type_code, writer
from mstrain.formats.onnx.hints import FLOAT, INT, Hint
from mstrain.graph import Ref
from mstrain.graph.enums import FilterLayout, Layout, Padding, Rounding
from mstrain.graph.windows import Ints, Pads, filter_perm, geometry
from mstrain.ops import OPS
from mstrain.ops.images.convolution import transposed_pads
from mstrain.ops.recurrent import Gates

_AUTO_PADS = {ours: theirs for theirs, ours in names.AUTO_PADS.items()}
_GATES = {form.kind: (op_type, form) for op_type, form in names.GATES.items()}


def image_writer(*ops: str) -> Callable[[Callable], Callable]:
    """Register a writer that sees images and filters in ONNX's layouts.

    It also gets `space`, which tells the input's sizes on the space axes if it is called.
    """

    def register(write: Callable) -> Callable:
        def in_layouts(builder: OnnxBuilder, *inputs: str, layout: str, filter_layout: str = "", **attrs: Any) -> str:
            definition, arguments, is_last = OPS[builder.node.op], list(inputs), layout == Layout.CHANNELS_LAST
            for position in definition.filters:
                rank = builder.rank(inputs[position])
                arguments[position] = builder.transpose(
                    inputs[position], filter_perm(rank, filter_layout, FilterLayout.OIS)
                )
            rank = (
                (len(attrs["window"]) + 2 if "window" in attrs else builder.rank(inputs[len(definition.filters)]))
                if is_last
                else 0
            )
            for position in definition.images if is_last else ():
                if position < len(inputs) and inputs[position]:
                    arguments[position] = builder.channels_first(inputs[position], rank)

            def space() -> Ints:
                sizes = builder.shape(inputs[0])[1:-1] if is_last else builder.shape(inputs[0])[2:]
                if None in sizes:
                    raise ValueError("ONNX can express its padding only for an image of fixed size")
                return sizes

            if definition.filters:
                shape = functools.partial(builder.shape, inputs[1])
                attrs["window"] = lambda: tuple(
                    np.take(shape(), filter_perm(len(shape()), filter_layout, "ois"))[2:].tolist()
                )
            y = write(builder, space, *arguments, **attrs)
            return builder.channels_last(y, rank) if is_last else y

        writer(*ops)(in_layouts)
        return write

    return register


LazySizes = Callable[[], Ints]


def _flat(pads: Pads) -> Ints:
    return tuple(int(pair[side]) for side in (0, 1) for pair in pads)


def _path(space: LazySizes, window: LazySizes, strides: Ints, pads: Pads | str, dilations: Ints) -> dict[str, Any]:
    attrs = {"strides": strides, "dilations": dilations if max(dilations, default=1) > 1 else ()}
    if pads == Padding.VALID:
        return attrs
    if isinstance(pads, str):
        if not attrs["dilations"]:
            return attrs | {"auto_pad": _AUTO_PADS[Padding(pads)]}
        # ONNX Runtime has no automatic pads for a dilated window. At stride 1 they are the same for every size.
        pads = geometry(space() if max(strides, default=1) > 1 else window(), window(), strides, pads, dilations).pads
    return attrs | {"pads": _flat(pads)}


def _padded(builder: OnnxBuilder, x: str, pads: Pads) -> str:
    return builder.add("Pad", x, builder.vector(_flat(((0, 0), (0, 0), *pads))))


def _vector(builder: OnnxBuilder, name: str) -> str:
    return name if not name or builder.hints[name].rank == 1 else builder.add("Reshape", name, builder.vector(-1))


def _per_channel(builder: OnnxBuilder, name: str, rank: int) -> str:
    return (
        name
        if rank == 2 and builder.hints[name].rank == 1
        else builder.add("Reshape", name, builder.vector((-1, *(1,) * (rank - 2))))
    )


@image_writer("Conv")
def conv(
    builder: OnnxBuilder, space: LazySizes, x: str, w: str, bias: str = "", *, window: LazySizes, strides: Ints,
    pads: Pads | str, dilations: Ints, groups: int,
) -> str:  # fmt: skip
    dtype = builder.hints[w].dtype
    x, w = builder.cast(x, FLOAT), builder.cast(w, FLOAT)
    if not isinstance(pads, str) and min(_flat(pads), default=0) < 0:
        x, pads = _padded(builder, x, pads), Padding.VALID
    y = builder.add(
        "Conv", x, w, _vector(builder, bias), **_path(space, window, strides, pads, dilations), group=groups
    )
    return y if dtype == FLOAT else builder.add("Cast", builder.add("Round", y), to=type_code(np.int64))


@image_writer("ConvTranspose")
def conv_transpose(
    builder: OnnxBuilder, space: LazySizes, x: str, w: str, bias: str = "", *, window: LazySizes, strides: Ints,
    pads: Any, dilations: Ints, groups: int, output_pads: Ints,
) -> str:  # fmt: skip
    rank = builder.rank(w) - 2
    strides, dilations, extras = strides or (1,) * rank, dilations or (1,) * rank, output_pads or (0,) * rank
    if isinstance(pads := builder.settled(pads), str):
        spans = [(extent - 1) * dilation + 1 + extra for extent, dilation, extra in zip(window(), dilations, extras)]
        pads = transposed_pads(pads, (1,) * rank, strides, spans)
    attrs = {"strides": strides, "dilations": dilations, "group": groups}
    if min(_flat(pads)) >= 0 and all(0 <= extra < stride for extra, stride in zip(extras, strides)):
        return builder.add(
            "ConvTranspose", x, w, _vector(builder, bias), **attrs, pads=_flat(pads), output_padding=extras
        )
    edges = tuple((-before, extra - after) for (before, after), extra in zip(pads, extras))
    y = _padded(builder, builder.add("ConvTranspose", x, w, **attrs), edges)
    return builder.add("Add", y, _per_channel(builder, bias, rank + 2)) if bias else y


@image_writer("DeformConv")
def deform_conv(
    builder: OnnxBuilder, space: LazySizes, *inputs: str, window: LazySizes, strides: Ints, pads: Pads | str,
    dilations: Ints, groups: int, offset_groups: int,
) -> str:  # fmt: skip
    path = _path(space, window, strides, pads, dilations)
    return builder.add("DeformConv", *inputs, **path, group=groups, offset_group=offset_groups)


@image_writer("MaxPool", "AvgPool", "LpPool", "MaxPoolIndices")
def pool(
    builder: OnnxBuilder, space: LazySizes, x: str, *, window: Ints, strides: Ints = (), pads: Pads | str = Padding.VALID,
    dilations: Ints = (), rounding: str = Rounding.FLOOR, count_pads: bool = False, order: int = 0,
    column_major: bool = False,
) -> str:  # fmt: skip
    if rounding == Rounding.CEIL_ALL or (
        isinstance(pads, str) and pads != Padding.VALID and np.greater(strides or 1, window).any()
    ):
        path, usual = (geometry(space(), window, strides, pads, dilations, mode) for mode in (rounding, Rounding.CEIL))
        if rounding == Rounding.CEIL_ALL and path != usual:
            raise ValueError("its last window starts in the padding, and ONNX drops such a window")
        pads = path.pads
    attrs = _path(space, lambda: window, strides, pads, dilations) | {"kernel_shape": window}
    attrs["ceil_mode"] = None if rounding == Rounding.FLOOR or "auto_pad" in attrs else 1
    if attrs["ceil_mode"]:
        # Only from this opset on does shape inference drop a window that starts in the padding.
        builder.need(22)
    if builder.node.op == "MaxPoolIndices":
        return builder.add_many("MaxPool", 2, x, **attrs, storage_order=int(column_major))[1]
    if builder.node.op == "AvgPool":
        return builder.add("AveragePool", x, **attrs, count_include_pad=int(count_pads))
    return builder.add(builder.node.op, x, **attrs, p=order or None)


@writer("BiasAdd")
def bias_add(builder: OnnxBuilder, x: str, bias: str, *, layout: str) -> str:
    if layout == Layout.CHANNELS_LAST and not builder.has_channels_first(x):
        return builder.add("Add", x, _vector(builder, bias))
    rank = builder.rank(x)
    y = builder.add(
        "Add",
        builder.channels_first(x, rank) if layout == Layout.CHANNELS_LAST else x,
        _per_channel(builder, bias, rank),
    )
    return builder.channels_last(y, rank) if layout == Layout.CHANNELS_LAST else y


def _affine(builder: OnnxBuilder, scale: str, offset: str, shape: str) -> list[str]:
    """The scale and offset, with ones and zeros of `shape` for any that is absent."""
    return [
        name or builder.add("Expand", builder.constant(fill), shape) for name, fill in ((scale, 1.0), (offset, 0.0))
    ]


@image_writer("BatchNorm")
def batch_norm(
    builder: OnnxBuilder,
    space: LazySizes,
    x: str,
    scale: str,
    offset: str,
    mean: str,
    var: str,
    *,
    epsilon: float,
    momentum: float,
) -> str:
    scale, offset, mean, var = (_vector(builder, name) for name in (scale, offset, mean, var))
    weights = _affine(builder, scale, offset, builder.add("Shape", mean))
    return builder.add(
        "BatchNormalization", x, *weights, mean, var, epsilon=float(epsilon), momentum=float(1 - momentum)
    )


@image_writer("GroupNorm")
def group_norm(
    builder: OnnxBuilder, space: LazySizes, x: str, scale: str = "", offset: str = "", *, groups: int, epsilon: float
) -> str:
    weights = _affine(
        builder, _vector(builder, scale), _vector(builder, offset), builder.add("Shape", x, start=1, end=2)
    )
    if not groups:
        return builder.add("InstanceNormalization", x, *weights, epsilon=float(epsilon))
    # GroupNormalization's function takes the variance as a difference of squares, which loses precision.
    ones = (builder.constant(np.full(groups, fill, FLOAT)) for fill in (1, 0))
    grouped = builder.add(
        "InstanceNormalization",
        builder.add("Reshape", x, builder.vector((0, groups, -1))),
        *ones,
        epsilon=float(epsilon),
    )
    y = builder.add(
        "Reshape", grouped, builder.add("Concat", builder.add("Shape", x, end=2), builder.vector(-1), axis=0)
    )
    columns = (builder.add("Unsqueeze", name, builder.vector(1)) for name in weights)
    return builder.add(
        "Reshape", builder.add("Add", builder.add("Mul", y, next(columns)), next(columns)), builder.add("Shape", x)
    )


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


@image_writer("LRN")
def local_response(builder: OnnxBuilder, space: LazySizes, x: str, *, size: int, **factors: float) -> str:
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
    results = builder.add_many(
        builder.node.op, count, x, w, r, bias, lengths, *states, hidden_size=builder.shape(r)[-1], **attrs
    )
    builder.hints.update(zip(results, [Hint(FLOAT, 4), Hint(FLOAT, 3), Hint(FLOAT, 3)]))
    return results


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


@image_writer("GridSample")
def grid_sample(
    builder: OnnxBuilder, space: LazySizes, x: str, grid: str, *, mode: str, border: str, align_corners: bool
) -> str:
    builder.need(20)
    return builder.add("GridSample", x, grid, mode=str(mode), padding_mode=border, align_corners=int(align_corners))


@image_writer("RoiAlign")
def roi_align(
    builder: OnnxBuilder,
    space: LazySizes,
    *inputs: str,
    sizes: Ints,
    samples: int,
    scale: float,
    half_pixel: bool,
    maximum: bool,
) -> str:
    attrs = {
        "output_height": sizes[0],
        "output_width": sizes[1],
        "sampling_ratio": samples,
        "spatial_scale": float(scale),
    }
    placing = "half_pixel" if half_pixel else "output_half_pixel"
    return builder.add(
        "RoiAlign", *inputs, **attrs, coordinate_transformation_mode=placing, mode="max" if maximum else "avg"
    )


@writer("Col2Im")
def col_to_image(
    builder: OnnxBuilder, columns: str, *, sizes: Any, window: Any, strides: Ints, pads: Pads | str, dilations: Ints
) -> str:
    path = _path(lambda: sizes, lambda: window, strides, pads, dilations)
    return builder.add("Col2Im", columns, builder.vector(sizes), builder.vector(window), **path)


@writer("DFT")
def dft(builder: OnnxBuilder, x: str, *, axis: Any, length: Any, inverse: bool, onesided: bool) -> str:
    builder.need(20)
    return builder.add(
        "DFT", x, builder.scalar(length), builder.scalar(axis), inverse=int(inverse), onesided=int(onesided)
    )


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
