"""Layers for convolutions, pools and normalisations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mstrain.formats.coreml.float16.roots import scaled_root
from mstrain.formats.coreml.network import HALF_MAX, HALF_TINY, CoreMLBuilder, WeightParams, levels_and_gains, with_bias
from mstrain.formats.coreml.preparation import Shape
from mstrain.formats.coreml.shapes import border
from mstrain.formats.coreml.table import require, writes
from mstrain.formats.decompositions.windows import path_of, transposed_crops
from mstrain.graph import Node, Quantized, Stored
from mstrain.graph.enums import FilterLayout, Layout, Padding, Rounding
from mstrain.graph.windows import Geometry, filter_perm, image_perm, inverse
from mstrain.ops import attributes
from mstrain.ops.registry import image_channel_axis
from mstrain.passes.analysis.sizes import Sizes

_NO_PADS: dict[str, Any] = {"valid": {"paddingAmounts": border([(0, 0)] * 2)}}


def _on_planes(writer: Callable[..., str]) -> Callable[..., str]:
    """Let a writer see its image as [N, C, H, W]. It also gets the sizes of the image's own one or two space axes."""

    @functools.wraps(writer)
    def write(builder: CoreMLBuilder, x: str, *others: str) -> str:
        shape = builder.shape(x)
        require(len(shape) in (3, 4), "this window over more than two axes")
        perm = image_perm(len(shape), builder.attrs["layout"], Layout.CHANNELS_FIRST)
        planes = builder.transpose(x, perm)
        planes = planes if len(shape) == 4 else builder.add("expandDims", planes, axes=[2])
        y = writer(builder, planes, tuple(shape[axis] for axis in perm[2:]), *others)
        return builder.transpose(y if len(shape) == 4 else builder.add("squeeze", y, axes=[2]), inverse(perm))

    return write


def _two(values: Sequence[Any], filler: Any = 1) -> list[Any]:
    """One entry for the height and one for the width."""
    return [filler, filler, *values][-2:]


def _filter(builder: CoreMLBuilder, w: str) -> Stored:
    tensor = builder.stored(w, "a filter")
    return tensor.transpose(filter_perm(tensor.ndim, builder.attrs["filter_layout"], FilterLayout.OIS))


def _path(builder: CoreMLBuilder, sizes: Shape, window: Sequence[int]) -> Geometry:
    builder.fixed("strides", "pads", "dilations")
    return path_of(sizes, window, builder.attrs)


def _same(builder: CoreMLBuilder, sizes: Shape) -> dict[str, Any] | None:
    """The field for SAME padding, where the pads depend on a dynamic dimension."""
    if None not in sizes or builder.attrs["pads"] not in (Padding.SAME, Padding.SAME_LOWER):
        return None
    return {
        "same": {"asymmetryMode": "BOTTOM_RIGHT_HEAVY" if builder.attrs["pads"] == Padding.SAME else "TOP_LEFT_HEAVY"}
    }


def _padded(builder: CoreMLBuilder, x: str, pads: Sequence[Sequence[int]], *, repeats: bool = False) -> str:
    """`x` with zeros around it, or with `repeats` of its edges."""
    require(np.min(pads) >= 0, "negative pads")
    how: dict[str, Any] = {"replication": {}} if repeats else {"constant": {"value": 0.0}}
    return (
        builder.add("padding", x, suffix="_pad", paddingAmounts=border(_two(pads, (0, 0))), **how)
        if np.any(pads)
        else x
    )


def _has_layer(node: Node, sizes: Sizes) -> bool:
    """Core ML has no windows over three axes, dilated pools, negative pads, or deconvolutions that crop."""
    attrs = attributes(node)
    if sizes[node.inputs[0]].ndim > 4:
        return False
    if node.refs:
        return True  # The writer says which attribute must be fixed.
    if node.op == "ConvTranspose":
        return not np.any(transposed_crops(node, sizes)) and not any(attrs["output_pads"])
    if node.op == "Conv":
        return isinstance(attrs["pads"], str) or np.min(attrs["pads"]) >= 0
    return max(attrs["dilations"], default=1) == 1


@writes("Conv", when=_has_layer)
@_on_planes
def _conv(builder: CoreMLBuilder, x: str, sizes: Shape, w: str, bias: str = "") -> str:
    kernel = _filter(builder, w)
    path, same = _path(builder, sizes, kernel.shape[2:]), _same(builder, sizes)
    return builder.add(
        "convolution",
        x if same else _padded(builder, x, path.pads),
        outputChannels=kernel.shape[0],
        kernelChannels=kernel.shape[1],
        nGroups=builder.fixed("groups")[0],
        kernelSize=_two(path.window),
        stride=_two(path.strides),
        dilationFactor=_two(path.dilations),
        **(same or _NO_PADS),
        **with_bias(kernel, builder.stored(bias, "a bias") if bias else None),
    )


@writes("ConvTranspose", when=_has_layer)
@_on_planes
def _conv_transpose(builder: CoreMLBuilder, x: str, sizes: Shape, w: str, bias: str = "") -> str:
    kernel, gains = _filter(builder, w), None
    strides, dilations, groups, *_ = builder.fixed("strides", "dilations", "groups", "output_pads", "pads")
    if max(dilations, default=1) > 1:
        # Core ML ignores a deconvolution's dilation.
        dense = np.zeros(
            (*kernel.shape[:2], *((n - 1) * d + 1 for n, d in zip(kernel.shape[2:], dilations))), kernel.dtype
        )
        dense[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = kernel
        kernel = dense
    if isinstance(kernel, Quantized) and kernel.scale.size > 1:
        symmetric = kernel.scale.size == kernel.scale.shape[1] and not (kernel.zero_point.any() or kernel.offset.any())
        if symmetric:
            kernel, factors, _ = levels_and_gains(kernel)
            gains = np.tile(factors.ravel(), groups)
        else:
            kernel = np.asarray(kernel)
    offsets = builder.stored(bias, "a bias") if bias else None
    y = builder.add(
        "convolution",
        x,
        isDeconvolution=True,
        outputChannels=kernel.shape[1] * groups,
        kernelChannels=kernel.shape[0],
        nGroups=groups,
        kernelSize=_two(kernel.shape[2:]),
        stride=_two(strides),
        **_NO_PADS,
        **with_bias(kernel, offsets if gains is None else None),
    )
    if gains is None:
        return y
    y = builder.binary("multiply", y, builder.constant(gains.reshape(-1, 1, 1)))
    return y if offsets is None else builder.binary("add", y, builder.constant(np.reshape(offsets, (-1, 1, 1))))


@writes("MaxPool", "AvgPool", when=_has_layer)
@_on_planes
def _pool(builder: CoreMLBuilder, x: str, sizes: Shape) -> str:
    path, padding = _path(builder, sizes, builder.fixed("window")[0]), _same(builder, sizes)
    averages, counts_pads = builder.node.op == "AvgPool", builder.attrs.get("count_pads", False)
    if None in sizes and builder.attrs["rounding"] != Rounding.FLOOR and not padding:
        # With room for all but one cell of a stride, rounding down is rounding up.
        path = path._replace(overhang=tuple(stride - 1 for stride in path.strides))
        require(
            all(after < n for (_, after), n in zip(path.reach, path.window)), "this rounding of a dynamic dimension"
        )
    if not padding:
        # Pads that count are a layer; the pool's own are left out of its average. A repeated edge changes no maximum.
        none, beyond = [(0, 0)] * len(sizes), [(0, cells) for cells in path.overhang]
        outer, own = (path.reach, none) if not averages else (path.pads, beyond) if counts_pads else (none, path.reach)
        require(averages or all(max(pair) < n for pair, n in zip(outer, path.window)), "a window that holds only pads")
        x = _padded(builder, x, outer, repeats=not averages)
        padding = {"valid": {"paddingAmounts": border(_two(own, (0, 0)))}}
    return builder.add(
        "pooling",
        x,
        type="AVERAGE" if averages else "MAX",
        kernelSize=_two(path.window),
        stride=_two(path.strides),
        avgPoolExcludePadding=not (counts_pads and "same" in padding),
        **padding,
    )


@writes("LRN")
@_on_planes
def _local_response(builder: CoreMLBuilder, x: str, sizes: Shape) -> str:
    size, alpha, beta, bias = builder.fixed("size", "alpha", "beta", "bias")
    require(size % 2 and bias > 0, "an even window, or a bias that is not positive")
    return builder.add("lrn", x, localSize=size, alpha=alpha, beta=beta, k=bias)


def _normalizes_planes(node: Node, sizes: Sizes) -> bool:
    return sizes[node.inputs[0]].ndim == 4 and image_channel_axis(node) == 1 and node.attrs["epsilon"] > 0


@writes("BatchNorm", when=_normalizes_planes)
def _batch_norm(builder: CoreMLBuilder, x: str, scale: str, offset: str, mean: str, var: str) -> str:
    means, variances = (builder.floats(name, "statistics").ravel() for name in (mean, var))
    gamma = builder.floats(scale, "a scale").ravel() if scale else np.ones_like(means)
    beta = builder.floats(offset, "an offset").ravel() if offset else np.zeros_like(means)
    epsilon = builder.attrs["epsilon"]
    if variances.max() > HALF_MAX or variances.min() < HALF_TINY:
        # Float16 cannot hold such variances, but it holds the factors that follow from them.
        gamma, variances, epsilon = gamma / np.sqrt(variances + epsilon), np.full_like(variances, 0.5), 0.5
    vectors = {"gamma": gamma, "beta": beta, "mean": means, "variance": variances}
    fields: dict[str, Any] = {key: WeightParams(vector) for key, vector in vectors.items()}
    return builder.add("batchnorm", x, channels=means.size, epsilon=epsilon, **fields)


@writes("LayerNorm")
def _layer_norm(builder: CoreMLBuilder, x: str, scale: str = "", offset: str = "") -> str:
    shape = builder.shape(x)[builder.attrs["axis"] :]
    if None not in shape and all(name in builder.tensors and builder.shape(name) == shape for name in (scale, offset)):
        gamma, beta = (WeightParams(builder.floats(name, "a scale")) for name in (scale, offset))
        return builder.add(
            "layerNormalization", x, normalizedShape=shape, eps=builder.attrs["epsilon"], gamma=gamma, beta=beta
        )
    axes = range(-len(shape), 0)
    centred = builder.binary("subtract", x, builder.add("reduceMean", x, axes=axes, keepDims=True))
    _, scaled, deviation = scaled_root(builder, centred, "reduceMean", axes, builder.attrs["epsilon"])
    y = builder.binary("divide", scaled, deviation)
    y = builder.binary("multiply", y, scale) if scale else y
    return builder.binary("add", y, offset) if offset else y
