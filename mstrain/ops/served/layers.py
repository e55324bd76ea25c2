"""Convolution, matrix products, pooling and BatchNorm on the kernels."""

from collections.abc import Sequence
from typing import Any

from mstrain.graph.windows import Geometry, Ints
from mstrain.kernels import Target, convolution, matmul, normalization, pooling
from mstrain.kernels.axes import axes_of
from mstrain.kernels.steps import Source, Step
from mstrain.kernels.stream import stream
from mstrain.ops.registry import Array
from mstrain.ops.served.calls import served

served("ServedSteps", computed=(0,))(stream)
served("ServedConv", computed=(0,))(convolution.convolve)
served("ServedConvInputGrad", computed=(0,))(convolution.input_gradient)
served("ServedConvGrads", computed=(0, 1))(convolution.gradients)
served("ServedMatMul", computed=(0,))(matmul.matmul)
served("ServedBatchedMatMul")(matmul.batched_matmul)
served("ServedNormCoefficients")(normalization.coefficients)
served("ServedNormGradCoefficients")(normalization.gradient_coefficients)
served("ServedMovedStatistics")(normalization.moved_statistics)


@served("ServedConvWeightGrad", computed=(0, 1))
def _filter_gradient(target: Target, dy: Source, x: Source, **options: Any) -> list[Array]:
    return [convolution.filter_gradient(target, dy, x, **options)]


@served("ServedMatrixGrad", computed=(0, 1))
def _matrix_gradient(target: Target, x: Source, dy: Source) -> list[Array]:
    return [matmul.matrix_gradient(target, x, dy)]


@served("ServedPool", computed=(0,))
def _pool(target: Target, x: Source, *, steps: Sequence[Step], path: Geometry, divisors: Sequence[Ints]) -> list[Array]:
    """A max pool has no `divisors`."""
    shape = (x.shape[0], *path.out_sizes, x.shape[-1])
    return pooling.pool(target, x, shape, axes_of(x.shape[1:-1], path), divisors, steps)


@served("ServedMaxPoolGrad", computed=(0, 1))
def _max_pool_gradient(target: Target, dy: Source, x: Source, *, steps: Sequence[Step], path: Geometry) -> list[Array]:
    return pooling.max_pool_gradient(target, dy, x, axes_of(x.shape[1:-1], path), steps)


@served("ServedAvgPoolGrad")
def _average_pool_gradient(
    target: Target, dy: Array, *, steps: Sequence[Step], sizes: Ints, path: Geometry, divisors: Sequence[Ints]
) -> list[Array]:
    shape = (dy.shape[0], *sizes, dy.shape[-1])
    return pooling.average_pool_gradient(target, Source(dy), shape, axes_of(sizes, path), divisors, steps)
