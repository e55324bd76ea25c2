"""Fourier transforms. A complex tensor has a last axis of 2; a real one, of 1."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.graph import limits
from mstrain.graph.symbolic import Constraints, Dim, SymbolicType
from mstrain.ops.axes import PER_EXAMPLE, AxisMap, MappedAxis, NodeShapes, of_rank
from mstrain.ops.registry import Array, op, shape_rule


def _dft_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    return (MappedAxis([axis], [axis]) for axis in range(node.rank - 1) if axis not in node.axes("axis"))


@op("DFT", axes=AxisMap(_dft_axes, rank=lambda node: node.rank(0)))
def dft(x: Array, *, axis: int = -2, length: int | None = None, inverse: bool = False, onesided: bool = False) -> Array:
    """Pad or cut `axis` to `length` and transform it. `onesided` keeps, or for an inverse takes, half the spectrum."""
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"expected a last axis of 1 or 2, got {x.shape[-1]}")
    axis = range(x.ndim)[axis]
    signal = x[..., 0] if x.shape[-1] == 1 else jax.lax.complex(x[..., 0], x[..., 1])
    if inverse and onesided:
        return jnp.fft.irfft(signal, length, axis)[..., None]
    y = (jnp.fft.ifft if inverse else jnp.fft.fft)(signal, length, axis)
    # The first and middle bins of a real signal are real, but for rounding.
    is_real = (2 * jax.lax.broadcasted_iota(jnp.int32, y.shape, axis) % y.shape[axis] == 0) & (x.shape[-1] == 1)
    parts = jnp.stack([y.real, jnp.where(is_real, 0, y.imag)], -1)
    return jax.lax.slice_in_dim(parts, 0, y.shape[axis] // 2 + 1, axis=axis) if onesided else parts


def dft_matrix(samples: int, parts: int, **attrs: Any) -> np.ndarray:
    """A DFT is linear, so its matrix [samples * parts, results, 1 or 2] is what it makes of the identity."""
    return np.asarray(dft(jnp.eye(samples * parts, dtype=np.float32).reshape(-1, samples, parts), **attrs))


@shape_rule("DFT")
def _dft_type(
    _: Constraints, x: SymbolicType, *, axis: int, length: Dim | None, inverse: bool, onesided: bool
) -> SymbolicType:
    shape = list(x.shape)
    if length is None:
        length = 2 * (shape[axis] - 1) if inverse and onesided else shape[axis]
    shape[axis] = length // 2 + 1 if onesided and not inverse else length
    return x.with_shape((*shape[:-1], 1 if inverse and onesided else 2), np.float32)


@op("STFT", axes=PER_EXAMPLE)
def stft(
    x: Array, window: Array | None = None, *, step: int, length: int | None = None, onesided: bool = True
) -> Array:
    """The DFT of each frame of `x` [N, samples, 1 or 2], as [N, frames, bins, 2]."""
    x = x[..., None] if x.ndim == 2 else x
    length = length or (x.shape[1] if window is None else len(window))
    frames = x[:, step * jnp.arange((x.shape[1] - length) // step + 1)[:, None] + jnp.arange(length)]
    return dft(frames if window is None else frames * window[:, None], onesided=onesided)


@shape_rule("STFT")
def _stft_type(
    constraints: Constraints,
    x: SymbolicType,
    window: SymbolicType | None = None,
    *,
    step: Dim | None,
    length: Dim | None,
    onesided: bool,
) -> SymbolicType:
    length = length or (x.shape[1] if window is None else window.shape[0])
    step = constraints.unknown() if step is None else step
    frames = constraints.maximum((x.shape[1] - length) // step + 1, 0)
    return x.with_shape((x.shape[0], frames, length // 2 + 1 if onesided else length, 2), np.float32)


@op("MelWeightMatrix", host=True, axes=of_rank(2), dtypes=(np.float32,))
def mel_weight_matrix(*, bins: int, length: int, sample_rate: int, low: float, high: float) -> np.ndarray:
    """ONNX's triangular filters from the bins of a one-sided DFT of `length` to `bins` mel bands."""
    if not 0 < bins * length <= 256 * limits.FOLDED_ELEMENTS:
        raise ValueError(f"expected up to {256 * limits.FOLDED_ELEMENTS} weights, got {bins} bands of {length}")
    first, last = (2595 * np.log10(1 + hertz / 700) for hertz in (low, high))
    hertz = 700 * (10 ** (np.linspace(first, last, bins + 2, endpoint=False) / 2595) - 1)
    edges, cells = (length + 1) * hertz // sample_rate, np.arange(length // 2 + 1)[:, None]
    start, peak, end = edges[:-2], edges[1:-1], edges[2:]
    rising, falling = (cells - start) / np.maximum(peak - start, 1), (end - cells) / np.maximum(end - peak, 1)
    return np.where(cells == peak, 1, np.maximum(np.minimum(rising, falling), 0)).astype(np.float32)
