"""Convolution over any number of space axes, its two gradients, and its transpose."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from mstrain.graph.enums import FilterLayout, Padding
from mstrain.graph.symbolic import Constraints, SymbolicType
from mstrain.graph.windows import Ints, Pads, filter_perm, geometry, window_counts
from mstrain.ops.axes import Attributes, AxisMap, per_image
from mstrain.ops.registry import Array, op, shape_rule


def convolution_axes(*images: int, output_channels: int = -1) -> AxisMap:
    """For an op whose input 1 is a filter. `output_channels` is their axis in a filter of [*window, I, O]."""

    def weight_axis(attrs: Attributes, position: int, rank: int) -> int | None:
        return filter_perm(rank, attrs["filter_layout"], FilterLayout.SIO)[output_channels] if position == 1 else None

    return per_image(*images).replace(rank=lambda node: node.rank(0, 1), weight_axis=weight_axis)


@op("Conv", weights=(1, 2), images=(0,), filters=(1,), image_outputs=(0,), product=True, axes=convolution_axes(0))
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    strides: Ints = (),
    pads: Pads | str = Padding.VALID,
    dilations: Ints = (),
    groups: int = 1,
) -> Array:
    """Correlate `x` [N, *space, I] with `w` [*window, I / groups, O]."""
    if x.ndim != w.ndim or x.shape[-1] != w.shape[-2] * groups:
        raise ValueError(f"expected rank {w.ndim} and {w.shape[-2] * groups} channels, got {x.ndim} and {x.shape[-1]}")
    path = geometry(x.shape[1:-1], w.shape[:-2], strides, pads, dilations)
    space, pads = "DHWXYZ"[: x.ndim - 2], path.pads
    # XLA can read outside an array that it crops, as it would this one, or the gradient of one padded beyond reach.
    reaches = [(extent - 1) * dilation for extent, dilation in zip(path.window, path.dilations)]
    if not all(0 <= count <= reach for pair, reach in zip(pads, reaches) for count in pair):
        x = jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0), *((*pair, 0) for pair in pads), (0, 0, 0)])
        pads = ((0, 0),) * len(pads)
    y = jax.lax.conv_general_dilated(
        x,
        w,
        path.strides,
        pads,
        rhs_dilation=path.dilations,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=groups,
        precision="highest",
    )
    return y if bias is None else y + bias.reshape(w.shape[-1])


@shape_rule("Conv")
def _conv_type(
    constraints: Constraints, x: SymbolicType, w: SymbolicType, *_: Any, groups: int, **attrs: Any
) -> SymbolicType:
    constraints.require_equal(x.shape[-1], w.shape[-2] * groups, "counts of channels")
    counts = window_counts(constraints, x.shape[1:-1], w.shape[:-2], **attrs)
    return x.with_shape((x.shape[0], *counts, w.shape[-1]))


@op("ConvInputGrad", images=(0,), filters=(1,), image_outputs=(0,), axes=convolution_axes(0))
def conv_input_grad(
    dy: Array,
    w: Array,
    *,
    sizes: Ints,
    strides: Ints = (),
    pads: Pads | str = Padding.VALID,
    dilations: Ints = (),
    groups: int = 1,
) -> Array:
    """The gradient of Conv for an input whose space axes have the given `sizes`."""
    if math.prod(strides) > 1 and math.prod(dy.shape[1:-1]) < math.prod(w.shape[:-2]):
        # XLA would swap the operands, and can abort the process if it then has to insert the zeros of a stride.
        steps, pads = strides, geometry(sizes, w.shape[:-2], strides, pads, dilations).pads
        strides = (1,) * len(steps)
        counts = geometry(sizes, w.shape[:-2], strides, pads, dilations).out_sizes
        gaps = [
            (0, count - 1 - (given - 1) * step, step - 1) for count, given, step in zip(counts, dy.shape[1:], steps)
        ]
        dy = jax.lax.optimization_barrier(jax.lax.pad(dy, dy.dtype.type(0), [(0, 0, 0), *gaps, (0, 0, 0)]))
    x = jax.ShapeDtypeStruct((dy.shape[0], *sizes, w.shape[-2] * groups), dy.dtype)
    forward = functools.partial(conv, w=w, strides=strides, pads=pads, dilations=dilations, groups=groups)
    return jax.linear_transpose(forward, x)(dy)[0]


@op("ConvWeightGrad", images=(0, 1), filter_outputs=(0,))
def conv_weight_grad(
    dy: Array,
    x: Array,
    *,
    window: Ints,
    strides: Ints = (),
    pads: Pads | str = Padding.VALID,
    dilations: Ints = (),
    groups: int = 1,
) -> Array:
    """The gradient of Conv for a filter whose space axes have the sizes of `window`."""
    w = jax.ShapeDtypeStruct((*window, x.shape[-1] // groups, dy.shape[-1]), dy.dtype)
    forward = functools.partial(conv, x, strides=strides, pads=pads, dilations=dilations, groups=groups)
    return jax.linear_transpose(forward, w)(dy)[0]


@op(
    "ConvTranspose",
    weights=(1, 2),
    images=(0,),
    filters=(1,),
    image_outputs=(0,),
    product=True,
    axes=convolution_axes(0, output_channels=-2),
)
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    strides: Ints = (),
    pads: Pads | str = Padding.VALID,
    dilations: Ints = (),
    groups: int = 1,
    output_pads: Ints = (),
) -> Array:
    """The adjoint of the Conv that has the filter `w`: that filter's O axis meets the channels of `x`.

    `pads` crop the result and `output_pads` extend its far side. With SAME, each size is multiplied by its stride.
    """
    rank = x.ndim - 2
    strides, dilations, output_pads = strides or (1,) * rank, dilations or (1,) * rank, output_pads or (0,) * rank
    spans = [(extent - 1) * dilation + 1 for extent, dilation in zip(w.shape[:-2], dilations, strict=True)]
    full = [(size - 1) * stride + span for size, stride, span in zip(x.shape[1:-1], strides, spans, strict=True)]
    crops = transposed_pads(pads, x.shape[1:-1], strides, [size + extra for size, extra in zip(full, output_pads)])
    y = conv_input_grad(x, w, sizes=tuple(full), strides=strides, dilations=dilations, groups=groups)
    edges = [(-before, extra - after, 0) for (before, after), extra in zip(crops, output_pads, strict=True)]
    y = jax.lax.pad(y, y.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])
    return y if bias is None else y + bias.reshape(y.shape[-1])


@shape_rule("ConvTranspose")
def _conv_transpose_type(
    constraints: Constraints, x: SymbolicType, w: SymbolicType, *_: Any, pads: Pads | str, groups: int, **attrs: Ints
) -> SymbolicType:
    constraints.require_equal(x.shape[-1], w.shape[-1], "counts of channels")
    sizes, ones = x.shape[1:-1], (1,) * (x.ndim - 2)
    strides, dilations = attrs["strides"] or ones, attrs["dilations"] or ones
    axes = zip(sizes, strides, w.shape[:-2], dilations, attrs["output_pads"] or (0,) * len(sizes), strict=True)
    full = [(size - 1) * stride + (extent - 1) * dilation + 1 + extra for size, stride, extent, dilation, extra in axes]
    cropped = [size - sum(crops) for size, crops in zip(full, transposed_pads(pads, sizes, strides, full), strict=True)]
    return x.with_shape((x.shape[0], *cropped, w.shape[-2] * groups))


def transposed_pads(pads: Pads | str, sizes: Sequence[Any], strides: Ints, uncropped: Sequence[Any]) -> Pads:
    """The cells that a ConvTranspose crops from each side of its `uncropped` sizes."""
    if not isinstance(pads, str):
        return pads
    totals = [
        0 if pads == Padding.VALID else full - size * stride for size, stride, full in zip(sizes, strides, uncropped)
    ]
    halves = [(total // 2, total - total // 2) for total in totals]
    return tuple((more, less) if pads == Padding.SAME_LOWER else (less, more) for less, more in halves)
