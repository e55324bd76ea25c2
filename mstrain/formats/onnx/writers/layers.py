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
        def in_layouts(out: OnnxBuilder, *inputs: str, layout: str, filter_layout: str = "", **attrs: Any) -> str:
            definition, arguments, is_last = OPS[out.node.op], list(inputs), layout == Layout.CHANNELS_LAST
            for position in definition.filters:
                rank = out.rank(inputs[position])
                arguments[position] = out.transpose(
                    inputs[position], filter_perm(rank, filter_layout, FilterLayout.OIS)
                )
            rank = (
                (len(attrs["window"]) + 2 if "window" in attrs else out.rank(inputs[len(definition.filters)]))
                if is_last
                else 0
            )
            for position in definition.images if is_last else ():
                if position < len(inputs) and inputs[position]:
                    arguments[position] = out.channels_first(inputs[position], rank)

            def space() -> Ints:
                sizes = out.shape(inputs[0])[1:-1] if is_last else out.shape(inputs[0])[2:]
                if None in sizes:
                    raise ValueError("ONNX can express its padding only for an image of fixed size")
                return sizes

            if definition.filters:
                shape = functools.partial(out.shape, inputs[1])
                attrs["window"] = lambda: tuple(
                    np.take(shape(), filter_perm(len(shape()), filter_layout, "ois"))[2:].tolist()
                )
            y = write(out, space, *arguments, **attrs)
            return out.channels_last(y, rank) if is_last else y

        writer(*ops)(in_layouts)
        return write

    return register


Sizes = Callable[[], Ints]


def _flat(pads: Pads) -> Ints:
    return tuple(int(pair[side]) for side in (0, 1) for pair in pads)


def _path(space: Sizes, window: Sizes, strides: Ints, pads: Pads | str, dilations: Ints) -> dict[str, Any]:
    attrs = {"strides": strides, "dilations": dilations if max(dilations, default=1) > 1 else ()}
    if pads == Padding.VALID:
        return attrs
    if isinstance(pads, str):
        if not attrs["dilations"]:
            return attrs | {"auto_pad": _AUTO_PADS[Padding(pads)]}
        # ONNX Runtime has no automatic pads for a dilated window. At stride 1 they are the same for every size.
        pads = geometry(space() if max(strides, default=1) > 1 else window(), window(), strides, pads, dilations).pads
    return attrs | {"pads": _flat(pads)}


def _padded(out: OnnxBuilder, x: str, pads: Pads) -> str:
    return out.add("Pad", x, out.vector(_flat(((0, 0), (0, 0), *pads))))


def _vector(out: OnnxBuilder, name: str) -> str:
    return name if not name or out.hints[name].rank == 1 else out.add("Reshape", name, out.vector(-1))


def _per_channel(out: OnnxBuilder, name: str, rank: int) -> str:
    return (
        name
        if rank == 2 and out.hints[name].rank == 1
        else out.add("Reshape", name, out.vector((-1, *(1,) * (rank - 2))))
    )


@image_writer("Conv")
def conv(
    out: OnnxBuilder, space: Sizes, x: str, w: str, bias: str = "", *, window: Sizes, strides: Ints, pads: Pads | str,
    dilations: Ints, groups: int,
) -> str:  # fmt: skip
    dtype = out.hints[w].dtype
    x, w = out.cast(x, FLOAT), out.cast(w, FLOAT)
    if not isinstance(pads, str) and min(_flat(pads), default=0) < 0:
        x, pads = _padded(out, x, pads), Padding.VALID
    y = out.add("Conv", x, w, _vector(out, bias), **_path(space, window, strides, pads, dilations), group=groups)
    return y if dtype == FLOAT else out.add("Cast", out.add("Round", y), to=type_code(np.int64))


@image_writer("ConvTranspose")
def conv_transpose(
    out: OnnxBuilder, space: Sizes, x: str, w: str, bias: str = "", *, window: Sizes, strides: Ints, pads: Any,
    dilations: Ints, groups: int, output_pads: Ints,
) -> str:  # fmt: skip
    rank = out.rank(w) - 2
    strides, dilations, extras = strides or (1,) * rank, dilations or (1,) * rank, output_pads or (0,) * rank
    if isinstance(pads := out.settled(pads), str):
        spans = [(extent - 1) * dilation + 1 + extra for extent, dilation, extra in zip(window(), dilations, extras)]
        pads = transposed_pads(pads, (1,) * rank, strides, spans)
    attrs = {"strides": strides, "dilations": dilations, "group": groups}
    if min(_flat(pads)) >= 0 and all(0 <= extra < stride for extra, stride in zip(extras, strides)):
        return out.add("ConvTranspose", x, w, _vector(out, bias), **attrs, pads=_flat(pads), output_padding=extras)
    edges = tuple((-before, extra - after) for (before, after), extra in zip(pads, extras))
    y = _padded(out, out.add("ConvTranspose", x, w, **attrs), edges)
    return out.add("Add", y, _per_channel(out, bias, rank + 2)) if bias else y


@image_writer("DeformConv")
def deform_conv(
    out: OnnxBuilder, space: Sizes, *inputs: str, window: Sizes, strides: Ints, pads: Pads | str, dilations: Ints,
    groups: int, offset_groups: int,
) -> str:  # fmt: skip
    path = _path(space, window, strides, pads, dilations)
    return out.add("DeformConv", *inputs, **path, group=groups, offset_group=offset_groups)


@image_writer("MaxPool", "AvgPool", "LpPool", "MaxPoolIndices")
def pool(
    out: OnnxBuilder, space: Sizes, x: str, *, window: Ints, strides: Ints = (), pads: Pads | str = Padding.VALID,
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
        out.need(22)
    if out.node.op == "MaxPoolIndices":
        return out.add_many("MaxPool", 2, x, **attrs, storage_order=int(column_major))[1]
    if out.node.op == "AvgPool":
        return out.add("AveragePool", x, **attrs, count_include_pad=int(count_pads))
    return out.add(out.node.op, x, **attrs, p=order or None)


@writer("BiasAdd")
def bias_add(out: OnnxBuilder, x: str, bias: str, *, layout: str) -> str:
    if layout == Layout.CHANNELS_LAST and not out.has_channels_first(x):
        return out.add("Add", x, _vector(out, bias))
    rank = out.rank(x)
    y = out.add(
        "Add", out.channels_first(x, rank) if layout == Layout.CHANNELS_LAST else x, _per_channel(out, bias, rank)
    )
    return out.channels_last(y, rank) if layout == Layout.CHANNELS_LAST else y


def _affine(out: OnnxBuilder, scale: str, offset: str, shape: str) -> list[str]:
    """The scale and offset, with ones and zeros of `shape` for any that is absent."""
    return [name or out.add("Expand", out.constant(fill), shape) for name, fill in ((scale, 1.0), (offset, 0.0))]


@image_writer("BatchNorm")
def batch_norm(
    out: OnnxBuilder,
    space: Sizes,
    x: str,
    scale: str,
    offset: str,
    mean: str,
    var: str,
    *,
    epsilon: float,
    momentum: float,
) -> str:
    scale, offset, mean, var = (_vector(out, name) for name in (scale, offset, mean, var))
    weights = _affine(out, scale, offset, out.add("Shape", mean))
    return out.add("BatchNormalization", x, *weights, mean, var, epsilon=float(epsilon), momentum=float(1 - momentum))


@image_writer("GroupNorm")
def group_norm(
    out: OnnxBuilder, space: Sizes, x: str, scale: str = "", offset: str = "", *, groups: int, epsilon: float
) -> str:
    weights = _affine(out, _vector(out, scale), _vector(out, offset), out.add("Shape", x, start=1, end=2))
    if not groups:
        return out.add("InstanceNormalization", x, *weights, epsilon=float(epsilon))
    # GroupNormalization's function takes the variance as a difference of squares, which loses precision.
    ones = (out.constant(np.full(groups, fill, FLOAT)) for fill in (1, 0))
    grouped = out.add(
        "InstanceNormalization", out.add("Reshape", x, out.vector((0, groups, -1))), *ones, epsilon=float(epsilon)
    )
    y = out.add("Reshape", grouped, out.add("Concat", out.add("Shape", x, end=2), out.vector(-1), axis=0))
    columns = (out.add("Unsqueeze", name, out.vector(1)) for name in weights)
    return out.add("Reshape", out.add("Add", out.add("Mul", y, next(columns)), next(columns)), out.add("Shape", x))


@writer("LayerNorm")
def layer_norm(
    out: OnnxBuilder, x: str, scale: str = "", offset: str = "", *, axis: int, epsilon: float
) -> tuple[str, ...]:
    inputs = x, _affine(out, scale, offset, out.add("Shape", x, start=axis))[0], offset
    y = out.add("LayerNormalization", *inputs, axis=axis, epsilon=float(epsilon))
    if not any(out.node.outputs[1:]):
        return (y,)
    axes = out.vector(tuple(range(axis, 0) if axis < 0 else range(axis, out.rank(x))))
    mean = out.add("ReduceMean", x, axes)
    centred = out.add("Sub", x, mean)
    return y, mean, out.add("ReduceMean", out.add("Mul", centred, centred), axes)


@image_writer("LRN")
def local_response(out: OnnxBuilder, space: Sizes, x: str, *, size: int, **factors: float) -> str:
    return out.add("LRN", x, size=size, **{key: float(value) for key, value in factors.items()})


@writer("RNN", "GRU", "LSTM")
def recurrent(
    out: OnnxBuilder, x: str, w: str, r: str, bias: str = "", lengths: str = "", *states: str,
    direction: str, activations: Gates, clip: float | None, **flags: bool,
) -> tuple[str, ...]:  # fmt: skip
    forms = [(_GATES[kind], (alpha, beta)) for kind, alpha, beta in activations]
    attrs: dict[str, Any] = {key: int(value) for key, value in flags.items()}
    for index, key in enumerate(("activation_alpha", "activation_beta")):
        attrs[key] = tuple(float(values[index]) for (_, form), values in forms if len(form.parameters) > index)
    attrs |= {"activations": tuple(op_type for (op_type, _), _ in forms), "direction": str(direction), "clip": clip}
    lengths = lengths and out.add("Cast", lengths, to=type_code(INT))
    count = 3 if out.node.op == "LSTM" else 2
    results = out.add_many(out.node.op, count, x, w, r, bias, lengths, *states, hidden_size=out.shape(r)[-1], **attrs)
    out.hints.update(zip(results, [Hint(FLOAT, 4), Hint(FLOAT, 3), Hint(FLOAT, 3)]))
    return results


@writer("Resize")
def resize(out: OnnxBuilder, x: str, *, sizes: Any, scales: Any, axes: Ints, roi: Any, **attrs: Any) -> str:
    defaults = OPS["Resize"].defaults
    given = {names.RESIZE[key]: value for key, value in attrs.items() if value != defaults[key]}
    given = {key: str(value) if isinstance(value, str) else value for key, value in given.items()}
    rank = out.rank(x) if axes else 0
    axes = tuple(axis % rank for axis in axes)
    # Runtimes interpolate only the last axes.
    is_last = rank > 2 and axes == tuple(range(1, rank - 1))
    if is_last:
        x, axes = out.channels_first(x, rank), tuple(range(2, rank))
    factors, targets = out.optional(scales, FLOAT) if sizes == () else "", out.optional(sizes)
    # ONNX Runtime's optimiser breaks a Resize that names its axes, so the first ones are spelt out.
    if axes and axes == tuple(range(axes[0], rank)) and roi == () and attrs["aspect"] == defaults["aspect"]:
        factors = factors and out.add("Concat", out.vector((1,) * axes[0], FLOAT), factors, axis=0)
        targets = targets and out.add("Concat", out.add("Shape", x, end=axes[0]), targets, axis=0)
        axes = ()
    y = out.add("Resize", x, out.optional(roi, FLOAT), factors, targets, axes=axes, **given)
    return out.channels_last(y, rank) if is_last else y


@image_writer("GridSample")
def grid_sample(
    out: OnnxBuilder, space: Sizes, x: str, grid: str, *, mode: str, border: str, align_corners: bool
) -> str:
    out.need(20)
    return out.add("GridSample", x, grid, mode=str(mode), padding_mode=border, align_corners=int(align_corners))


@image_writer("RoiAlign")
def roi_align(
    out: OnnxBuilder,
    space: Sizes,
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
    return out.add(
        "RoiAlign", *inputs, **attrs, coordinate_transformation_mode=placing, mode="max" if maximum else "avg"
    )


@writer("Col2Im")
def col_to_image(
    out: OnnxBuilder, columns: str, *, sizes: Any, window: Any, strides: Ints, pads: Pads | str, dilations: Ints
) -> str:
    path = _path(lambda: sizes, lambda: window, strides, pads, dilations)
    return out.add("Col2Im", columns, out.vector(sizes), out.vector(window), **path)


@writer("DFT")
def dft(out: OnnxBuilder, x: str, *, axis: Any, length: Any, inverse: bool, onesided: bool) -> str:
    out.need(20)
    return out.add("DFT", x, out.scalar(length), out.scalar(axis), inverse=int(inverse), onesided=int(onesided))


@writer("STFT")
def stft(out: OnnxBuilder, x: str, window: str = "", *, step: Any, length: Any, onesided: bool) -> str:
    # PyTorch leaves out the last axis of a real signal, which ONNX's checker demands.
    x = out.add("Unsqueeze", x, out.vector(-1)) if out.rank(x) == 2 else x
    return out.add("STFT", x, out.scalar(step), window, out.scalar(length), onesided=int(onesided))


@writer("MelWeightMatrix")
def mel_weight_matrix(
    out: OnnxBuilder, *, bins: Any, length: Any, sample_rate: Any, low: float | Ref, high: float | Ref
) -> str:
    counts = (out.scalar(count) for count in (bins, length, sample_rate))
    return out.add("MelWeightMatrix", *counts, out.scalar(low, FLOAT), out.scalar(high, FLOAT))
