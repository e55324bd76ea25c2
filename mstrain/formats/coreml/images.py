"""Layers for convolutions, pools and normalisations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mstrain.formats.coreml.float16.roots import scaled_root
from mstrain.formats.coreml.network import (
    HALF_MAX,
    HALF_TINY,
    LayerWriter,
    WeightParams,
    levels_and_gains,
    require,
    with_bias,
    writes,
)
from mstrain.formats.coreml.preparation import Shape
from mstrain.formats.coreml.shapes import border, sliced
from mstrain.formats.decompositions.windows import path_of
from mstrain.graph import Quantized, Stored
from mstrain.graph.enums import FilterLayout, Layout, Padding, Rounding
from mstrain.graph.windows import Geometry, filter_perm, image_perm, inverse
from mstrain.ops.images.convolution import transposed_pads

_NO_PADS: dict[str, Any] = {"valid": {"paddingAmounts": border([(0, 0)] * 2)}}


def _on_planes(writer: Callable[..., str]) -> Callable[..., str]:
    """Let a writer see its image as [N, C, H, W]. It also gets the sizes of the image's own one or two space axes."""

    @functools.wraps(writer)
    def write(net: LayerWriter, x: str, *others: str) -> str:
        shape = net.shape(x)
        require(len(shape) in (3, 4), "this window over more than two axes")
        perm = image_perm(len(shape), net.attrs["layout"], Layout.CHANNELS_FIRST)
        planes = net.transpose(x, perm)
        planes = planes if len(shape) == 4 else net.add("expandDims", planes, axes=[2])
        y = writer(net, planes, tuple(shape[axis] for axis in perm[2:]), *others)
        return net.transpose(y if len(shape) == 4 else net.add("squeeze", y, axes=[2]), inverse(perm))

    return write


def _two(values: Sequence[Any], filler: Any = 1) -> list[Any]:
    """One entry for the height and one for the width."""
    return [filler, filler, *values][-2:]


def _filter(net: LayerWriter, w: str) -> Stored:
    tensor = net.stored(w, "a filter")
    return tensor.transpose(filter_perm(tensor.ndim, net.attrs["filter_layout"], FilterLayout.OIS))


def _path(net: LayerWriter, sizes: Shape, window: Sequence[int]) -> Geometry:
    net.fixed("strides", "pads", "dilations")
    return path_of(sizes, window, net.attrs)


def _same(net: LayerWriter, sizes: Shape) -> dict[str, Any] | None:
    """The field for SAME padding, where the pads depend on a dynamic dimension."""
    if None not in sizes or net.attrs["pads"] not in (Padding.SAME, Padding.SAME_LOWER):
        return None
    return {"same": {"asymmetryMode": "BOTTOM_RIGHT_HEAVY" if net.attrs["pads"] == Padding.SAME else "TOP_LEFT_HEAVY"}}


def _padded(net: LayerWriter, x: str, pads: Sequence[Sequence[int]], *, repeats: bool = False) -> str:
    """`x` with zeros around it, or with `repeats` of its edges."""
    require(np.min(pads) >= 0, "negative pads")
    how: dict[str, Any] = {"replication": {}} if repeats else {"constant": {"value": 0.0}}
    return net.add("padding", x, suffix="_pad", paddingAmounts=border(_two(pads, (0, 0))), **how) if np.any(pads) else x


def _per_channel(net: LayerWriter, values: Any, trailing: int = 2) -> str:
    return net.constant(np.reshape(np.asarray(values, np.float32), (-1, *(1,) * trailing)))


@writes("Conv")
@_on_planes
def _conv(net: LayerWriter, x: str, sizes: Shape, w: str, bias: str = "") -> str:
    kernel = _filter(net, w)
    path, same = _path(net, sizes, kernel.shape[2:]), _same(net, sizes)
    return net.add(
        "convolution",
        x if same else _padded(net, x, path.pads),
        outputChannels=kernel.shape[0],
        kernelChannels=kernel.shape[1],
        nGroups=net.fixed("groups")[0],
        kernelSize=_two(path.window),
        stride=_two(path.strides),
        dilationFactor=_two(path.dilations),
        **(same or _NO_PADS),
        **with_bias(kernel, net.stored(bias, "a bias") if bias else None),
    )


@writes("ConvTranspose")
@_on_planes
def _conv_transpose(net: LayerWriter, x: str, sizes: Shape, w: str, bias: str = "") -> str:
    kernel, rank, gains = _filter(net, w), len(sizes), None
    strides, dilations, extra, pads, groups = net.fixed("strides", "dilations", "output_pads", "pads", "groups")
    strides, extra = strides or (1,) * rank, extra or (0,) * rank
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
    # The crops of SAME are the same at every size.
    crops = transposed_pads(pads, (1,) * rank, strides, [n + more for n, more in zip(kernel.shape[2:], extra)])
    edges = _two([(before, after - more) for (before, after), more in zip(crops, extra)], (0, 0))
    offsets = net.stored(bias, "a bias") if bias else None
    inside = gains is None and np.min(edges) >= 0
    y = net.add(
        "convolution",
        x,
        isDeconvolution=True,
        outputChannels=kernel.shape[1] * groups,
        kernelChannels=kernel.shape[0],
        nGroups=groups,
        kernelSize=_two(kernel.shape[2:]),
        stride=_two(strides),
        **_NO_PADS,
        **with_bias(kernel, offsets if inside else None),
    )
    y = _padded(net, y, np.maximum(np.negative(edges), 0).tolist())
    kept = [slice(before if before > 0 else None, -after if after > 0 else None) for before, after in edges]
    y = sliced(net, y, [slice(None), slice(None), *kept])
    y = y if gains is None else net.binary("multiply", y, _per_channel(net, gains))
    return y if inside or offsets is None else net.binary("add", y, _per_channel(net, offsets))


@writes("MaxPool", "AvgPool")
@_on_planes
def _pool(net: LayerWriter, x: str, sizes: Shape) -> str:
    path, padding = _path(net, sizes, net.fixed("window")[0]), _same(net, sizes)
    require(max(path.dilations) == 1, "this dilated pool")
    averages, counts_pads = net.node.op == "AvgPool", net.attrs.get("count_pads", False)
    if None in sizes and net.attrs["rounding"] != Rounding.FLOOR and not padding:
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
        x = _padded(net, x, outer, repeats=not averages)
        padding = {"valid": {"paddingAmounts": border(_two(own, (0, 0)))}}
    return net.add(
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
def _local_response(net: LayerWriter, x: str, sizes: Shape) -> str:
    size, alpha, beta, bias = net.fixed("size", "alpha", "beta", "bias")
    require(size % 2 and bias > 0, "an even window, or a bias that is not positive")
    return net.add("lrn", x, localSize=size, alpha=alpha, beta=beta, k=bias)


def _axes_after_channels(net: LayerWriter, x: str) -> int:
    return max(len(net.shape(x)) - 2, 0) if net.attrs["layout"] == Layout.CHANNELS_FIRST else 0


@writes("BiasAdd")
def _bias_add(net: LayerWriter, x: str, bias: str) -> str:
    return net.binary("add", x, net.reshape(bias, (None, *(1,) * _axes_after_channels(net, x))))


@writes("BatchNorm")
def _batch_norm(net: LayerWriter, x: str, scale: str, offset: str, mean: str, var: str) -> str:
    means, variances = (net.floats(name, "statistics").ravel() for name in (mean, var))
    gamma = net.floats(scale, "a scale").ravel() if scale else np.ones_like(means)
    beta = net.floats(offset, "an offset").ravel() if offset else np.zeros_like(means)
    epsilon, trailing = net.attrs["epsilon"], _axes_after_channels(net, x)
    if trailing == 2 and epsilon > 0:
        if variances.max() > HALF_MAX or variances.min() < HALF_TINY:
            # Float16 cannot hold such variances, but it holds the factors that follow from them.
            gamma, variances, epsilon = gamma / np.sqrt(variances + epsilon), np.full_like(variances, 0.5), 0.5
        fields: dict[str, Any] = dict(
            zip(("gamma", "beta", "mean", "variance"), map(WeightParams, (gamma, beta, means, variances)))
        )
        return net.add("batchnorm", x, channels=means.size, epsilon=epsilon, **fields)
    centred = net.binary("subtract", x, _per_channel(net, means, trailing))
    scaled = net.binary("multiply", centred, _per_channel(net, gamma / np.sqrt(variances + epsilon), trailing))
    return net.binary("add", scaled, _per_channel(net, beta, trailing))


def _standardized(net: LayerWriter, x: str, axes: Sequence[int]) -> str:
    centred = net.binary("subtract", x, net.add("reduceMean", x, axes=axes, keepDims=True))
    _, scaled, deviation = scaled_root(net, centred, "reduceMean", axes, net.attrs["epsilon"])
    return net.binary("divide", scaled, deviation)


@writes("LayerNorm")
def _layer_norm(net: LayerWriter, x: str, scale: str = "", offset: str = "") -> str:
    shape = net.shape(x)[net.attrs["axis"] :]
    if None not in shape and all(name in net.tensors and net.shape(name) == shape for name in (scale, offset)):
        gamma, beta = (WeightParams(net.floats(name, "a scale")) for name in (scale, offset))
        return net.add("layerNormalization", x, normalizedShape=shape, eps=net.attrs["epsilon"], gamma=gamma, beta=beta)
    y = _standardized(net, x, range(-len(shape), 0))
    y = net.binary("multiply", y, scale) if scale else y
    return net.binary("add", y, offset) if offset else y


@writes("GroupNorm")
def _group_norm(net: LayerWriter, x: str, scale: str = "", offset: str = "") -> str:
    rank = len(net.shape(x))
    perm = image_perm(rank, net.attrs["layout"], Layout.CHANNELS_FIRST)
    first, shape = net.transpose(x, perm), tuple(net.shape(x)[axis] for axis in perm)
    groups: int = net.fixed("groups")[0] or shape[1] or 0
    require(groups, "a dynamic number of channels")
    rows = net.add("expandDims", net.add("flattenTo2D", first, axis=1), axes=[1])
    y = _standardized(net, net.reshape_keeping(rows, [0, groups, -1]), [2])
    y = net.reshape(y, shape, like=first)
    for kind, name in (("multiply", scale), ("add", offset)):
        y = net.binary(kind, y, net.reshape(name, (None, *(1,) * (rank - 2)))) if name else y
    return net.transpose(y, inverse(perm))
