"""Layers for convolutions, pools and normalisations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mstrain.formats.coreml.float16.roots import scaled_root
from mstrain.formats.coreml.network import HALF_MAX, HALF_TINY, CoreMLBuilder, WeightParams, levels_and_gains, with_bias
from mstrain.formats.coreml.shapes import border
from mstrain.formats.coreml.table import require, writes
from mstrain.formats.decompositions.windows import path_of, transposed_crops
from mstrain.graph import Node, Quantized
from mstrain.graph.enums import Padding, Rounding
from mstrain.graph.windows import Geometry
from mstrain.ops import attributes
from mstrain.ops.registry import image_channel_axis
from mstrain.passes.analysis.sizes import Sizes

_NO_PADS: dict[str, Any] = {"valid": {"paddingAmounts": border([(0, 0)] * 2)}}


def _path(builder: CoreMLBuilder, x: str, window: Sequence[int]) -> Geometry:
    builder.fixed("strides", "pads", "dilations")
    return path_of(builder.shape(x)[2:], window, builder.attrs)


def _same(builder: CoreMLBuilder, x: str) -> dict[str, Any] | None:
    """The field for SAME padding, where the pads depend on a dynamic dimension."""
    if None not in builder.shape(x)[2:] or builder.attrs["pads"] not in (Padding.SAME, Padding.SAME_LOWER):
        return None
    heavy = "BOTTOM_RIGHT_HEAVY" if builder.attrs["pads"] == Padding.SAME else "TOP_LEFT_HEAVY"
    return {"same": {"asymmetryMode": heavy}}


def _padded(builder: CoreMLBuilder, x: str, pads: Sequence[Sequence[int]], *, repeats: bool = False) -> str:
    """`x` with zeros around it, or with `repeats` of its edges."""
    how: dict[str, Any] = {"replication": {}} if repeats else {"constant": {"value": 0.0}}
    return builder.add("padding", x, suffix="_pad", paddingAmounts=border(pads), **how) if np.any(pads) else x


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
def _conv(builder: CoreMLBuilder, x: str, w: str, bias: str = "") -> str:
    kernel = builder.stored(w, "a filter")
    path, same = _path(builder, x, kernel.shape[2:]), _same(builder, x)
    return builder.add(
        "convolution",
        x if same else _padded(builder, x, path.pads),
        outputChannels=kernel.shape[0],
        kernelChannels=kernel.shape[1],
        nGroups=builder.fixed("groups")[0],
        kernelSize=path.window,
        stride=path.strides,
        dilationFactor=path.dilations,
        **(same or _NO_PADS),
        **with_bias(kernel, builder.stored(bias, "a bias") if bias else None),
    )


@writes("ConvTranspose", when=_has_layer)
def _conv_transpose(builder: CoreMLBuilder, x: str, w: str, bias: str = "") -> str:
    kernel, gains = builder.stored(w, "a filter"), None
    strides, dilations, groups, *_ = builder.fixed("strides", "dilations", "groups", "output_pads", "pads")
    if max(dilations, default=1) > 1:
        # Core ML ignores a deconvolution's dilation.
        spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel.shape[2:], dilations)]
        dense = np.zeros((*kernel.shape[:2], *spans), kernel.dtype)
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
        kernelSize=kernel.shape[2:],
        stride=strides or (1, 1),
        **_NO_PADS,
        **with_bias(kernel, offsets if gains is None else None),
    )
    if gains is None:
        return y
    y = builder.binary("multiply", y, builder.constant(gains.reshape(-1, 1, 1)))
    return y if offsets is None else builder.binary("add", y, builder.constant(np.reshape(offsets, (-1, 1, 1))))


@writes("MaxPool", "AvgPool", when=_has_layer)
def _pool(builder: CoreMLBuilder, x: str) -> str:
    path, padding = _path(builder, x, builder.fixed("window")[0]), _same(builder, x)
    averages, counts_pads = builder.node.op == "AvgPool", builder.attrs.get("count_pads", False)
    if None in builder.shape(x)[2:] and builder.attrs["rounding"] != Rounding.FLOOR and not padding:
        # With room for all but one cell of a stride, rounding down is rounding up.
        path = path._replace(overhang=tuple(stride - 1 for stride in path.strides))
        fits = all(after < cells for (_, after), cells in zip(path.reach, path.window))
        require(fits, "this rounding of a dynamic dimension")
    if not padding:
        # Pads that count are a layer; the pool's own are left out of its average. A repeated edge changes no maximum.
        none, beyond = tuple((0, 0) for _ in path.window), tuple((0, cells) for cells in path.overhang)
        if not averages:
            outer, own = path.reach, none
        else:
            outer, own = (path.pads, beyond) if counts_pads else (none, path.reach)
        require(averages or all(max(pair) < n for pair, n in zip(outer, path.window)), "a window that holds only pads")
        x = _padded(builder, x, outer, repeats=not averages)
        padding = {"valid": {"paddingAmounts": border(own)}}
    return builder.add(
        "pooling",
        x,
        type="AVERAGE" if averages else "MAX",
        kernelSize=path.window,
        stride=path.strides,
        avgPoolExcludePadding=not (counts_pads and "same" in padding),
        **padding,
    )


@writes("LRN")
def _local_response(builder: CoreMLBuilder, x: str) -> str:
    size, alpha, beta, bias = builder.fixed("size", "alpha", "beta", "bias")
    require(len(builder.shape(x)) == 4, "an LRN over more than two space axes")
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
        fields = {"normalizedShape": shape, "eps": builder.attrs["epsilon"], "gamma": gamma, "beta": beta}
        return builder.add("layerNormalization", x, **fields)
    axes = range(-len(shape), 0)
    centred = builder.binary("subtract", x, builder.add("reduceMean", x, axes=axes, keepDims=True))
    _, scaled, deviation = scaled_root(builder, centred, "reduceMean", axes, builder.attrs["epsilon"])
    y = builder.binary("divide", scaled, deviation)
    y = builder.binary("multiply", y, scale) if scale else y
    return builder.binary("add", y, offset) if offset else y
