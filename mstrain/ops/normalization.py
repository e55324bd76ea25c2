"""Normalisations, and the gradients of those that training graphs store."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from mstrain.ops.axes import ALL_MIXED, AxisKind, MappedAxis, NodeShapes, aligned, per_image
from mstrain.ops.registry import Array, op


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    # XLA adds the rows of an outer axis one after another. Over a whole batch that rounds ten times as much as PyTorch.
    return x.mean(axes[1:], keepdims=True).mean(axes[:1], keepdims=True)


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = _mean(x, axes)
    return mean, _mean(jnp.square(x - mean), axes)


def _normalize(x: Array, mean: Array, var: Array, scale: Array | None, offset: Array | None, epsilon: float) -> Array:
    y = (x - mean) * jax.lax.rsqrt(var + epsilon)
    y = y if scale is None else y * scale
    return y if offset is None else y + offset


@op("BatchNorm", weights=(1, 2), statistics=(3, 4), images=(0,), image_outputs=(0,), normalizes=True, axes=per_image(0))
def batch_norm(
    x: Array,
    scale: Array | None,
    offset: Array | None,
    mean: Array,
    var: Array,
    *,
    epsilon: float,
    momentum: float = 0.1,
) -> Array:
    """Normalise each channel by its stored statistics. A training step moves them by the share `momentum`."""
    return _normalize(x, mean, var, scale, offset, epsilon)


@op("BatchNormTraining", weights=(1, 2), statistics=(3, 4), images=(0,), image_outputs=(0,), axes=ALL_MIXED)
def batch_norm_training(
    x: Array,
    scale: Array,
    offset: Array,
    running_mean: Array,
    running_var: Array,
    *,
    epsilon: float,
    momentum: float = 0.1,
    unbiased: bool = True,
) -> tuple[Array, ...]:
    """Normalise each channel over the batch.

    Returns:
        The result, the batch's mean and biased variance, and the next running mean and variance.
    """
    mean, var = (moment.reshape(-1) for moment in _moments(x, tuple(range(x.ndim - 1))))
    count = x.size // x.shape[-1]
    estimate = var * (count / max(count - 1, 1)) if unbiased else var
    moved = [(1 - momentum) * old + momentum * new for old, new in ((running_mean, mean), (running_var, estimate))]
    return _normalize(x, mean, var, scale, offset, epsilon), mean, var, *moved


@op("BatchNormGrad", images=(0, 1), image_outputs=(0,), axes=ALL_MIXED)
def batch_norm_grad(
    dy: Array, x: Array, scale: Array, mean: Array, var: Array, *, epsilon: float, training: bool
) -> tuple[Array, Array, Array]:
    """The gradients of input, scale and offset. With `training`, `mean` and `var` are those of the batch."""
    axes = tuple(range(x.ndim - 1))
    normalized = _normalize(x, mean, var, None, None, epsilon)
    dscale, doffset = (dy * normalized).sum(axes), dy.sum(axes)
    if training:
        dy = dy - (doffset + normalized * dscale) / (x.size // x.shape[-1])
    return dy * (scale * jax.lax.rsqrt(var + epsilon)), dscale, doffset


def _layer_norm_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    for axis in range(node.rank):
        kind = AxisKind.INDEPENDENT if axis < node.axes("axis")[0] else AxisKind.MIXED
        yield MappedAxis(aligned(node.inputs, node.rank - axis), [axis] * len(node.outputs), kind, broadcasts=True)


@op("LayerNorm", weights=(1, 2), normalizes=True, axes=ALL_MIXED.replace(follow=_layer_norm_axes))
def layer_norm(
    x: Array, scale: Array | None = None, offset: Array | None = None, *, axis: int = -1, epsilon: float
) -> tuple[Array, Array, Array]:
    """Normalise over the axes from `axis` on. Also gives the mean and variance, with those axes kept."""
    mean, var = _moments(x, tuple(range(x.ndim))[axis:])
    return _normalize(x, mean, var, scale, offset, epsilon), mean, var


@op("LayerNormGrad")
def layer_norm_grad(
    dy: Array, x: Array, scale: Array, mean: Array, var: Array, *, axis: int = -1, epsilon: float
) -> tuple[Array, Array, Array]:
    """The gradients of input, scale and offset, for a scale that has the shape of the last axes of `x`."""
    axes, leading = tuple(range(x.ndim))[axis:], tuple(range(x.ndim - scale.ndim))
    normalized, scaled = _normalize(x, mean, var, None, None, epsilon), dy * scale
    centred = scaled - scaled.mean(axes, keepdims=True) - normalized * (scaled * normalized).mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt(var + epsilon), (dy * normalized).sum(leading), dy.sum(leading)


def _rms_norm_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    return _layer_norm_axes(node._replace(attrs={"axis": -1}))


@op("RMSNorm", weights=(1,), normalizes=True, axes=ALL_MIXED.replace(follow=_rms_norm_axes))
def rms_norm(x: Array, scale: Array | None = None, *, epsilon: float) -> Array:
    """Divide by the root of the mean square over the last axis."""
    y = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
    return y if scale is None else y * scale


@op("RMSNormGrad")
def rms_norm_grad(dy: Array, x: Array, scale: Array, *, epsilon: float) -> tuple[Array, Array]:
    """The gradients of input and scale, for a scale with one value for each channel."""
    inverse = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
    normalized, scaled = x * inverse, dy * scale
    dx = (scaled - normalized * (scaled * normalized).mean(-1, keepdims=True)) * inverse
    return dx, (dy * normalized).sum(tuple(range(x.ndim - 1)))


@op("GroupNorm", weights=(1, 2), images=(0,), image_outputs=(0,), normalizes=True, axes=per_image(0))
def group_norm(x: Array, scale: Array | None, offset: Array | None, *, groups: int = 0, epsilon: float) -> Array:
    """Normalise each example over space and each of `groups` runs of channels; 0 gives every channel its own."""
    groups = groups or x.shape[-1]
    grouped = x.reshape(x.shape[0], -1, groups, x.shape[-1] // groups)
    y = _normalize(grouped, *_moments(grouped, (1, 3)), None, None, epsilon).reshape(x.shape)
    y = y if scale is None else y * scale
    return y if offset is None else y + offset


@op("LRN", images=(0,), image_outputs=(0,), axes=per_image(0))
def local_response(x: Array, *, size: int, alpha: float, beta: float, bias: float) -> Array:
    """Divide by `(bias + alpha * mean(x ** 2)) ** beta`, with the mean over `size` neighbouring channels."""
    others = x.ndim - 1
    pads = [(0, 0)] * others + [((size - 1) // 2, size // 2)]
    sums = jax.lax.reduce_window(jnp.square(x), 0.0, jax.lax.add, (1,) * others + (size,), (1,) * x.ndim, pads)
    return x * (bias + alpha / size * sums) ** -beta
