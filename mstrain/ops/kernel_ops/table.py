"""Which kernel each kernel op calls."""

from collections.abc import Sequence
from typing import Any

from mstrain.graph.windows import Geometry, Ints
from mstrain.kernels import Target
from mstrain.kernels.operators import (
    convolution,
    cross_entropy,
    dropout,
    embedding,
    finite,
    half_precision,
    layer_norm,
    matmul,
    normalization,
    pooling,
    recurrence,
    resample,
    strided,
    updates,
    view_product,
)
from mstrain.kernels.operators.stream import stream
from mstrain.kernels.parts.axes import axes_of
from mstrain.kernels.steps import Source, Step
from mstrain.ops.kernel_ops.calls import kernel_op, kernel_target
from mstrain.ops.registry import Array, op

kernel_op("KernelSteps", computed=(0,))(stream)
kernel_op("KernelConv", computed=(0,))(convolution.convolve)
kernel_op("KernelConvInputGrad", computed=(0,))(convolution.input_gradient)
kernel_op("KernelConvGrads", computed=(0, 1))(convolution.gradients)
kernel_op("KernelMatMul", computed=(0,))(matmul.matmul)
kernel_op("KernelBatchedMatMul")(matmul.batched_matmul)
kernel_op("KernelNormCoefficients")(normalization.coefficients)
kernel_op("KernelNormGradCoefficients")(normalization.gradient_coefficients)
kernel_op("KernelMovedStatistics")(normalization.moved_statistics)
kernel_op("KernelLayerNorm")(layer_norm.layer_norm)
kernel_op("KernelLayerNormGrads")(layer_norm.layer_norm_gradients)
kernel_op("KernelCrossEntropy")(cross_entropy.cross_entropy)
kernel_op("KernelViewProduct")(view_product.view_product)
kernel_op("KernelFormula")(strided.compute)
kernel_op("KernelDropoutMask")(dropout.draw_mask)
kernel_op("KernelResample")(resample.resample)
kernel_op("KernelLookUp")(embedding.look_up)
kernel_op("KernelSegmentSum")(embedding.segment_sum)
kernel_op("KernelSumRows")(embedding.sum_rows)
kernel_op("KernelCheckFinite")(finite.check_finite)


@kernel_op("KernelConvWeightGrad", computed=(0, 1))
def _filter_gradient(target: Target, dy: Source, x: Source, **options: Any) -> list[Array]:
    return [convolution.filter_gradient(target, dy, x, **options)]


@kernel_op("KernelMatrixGrad", computed=(0, 1))
def _matrix_gradient(target: Target, x: Source, dy: Source) -> list[Array]:
    return [matmul.matrix_gradient(target, x, dy)]


@kernel_op("KernelPool", computed=(0,))
def _pool(target: Target, x: Source, *, steps: Sequence[Step], path: Geometry, divisors: Sequence[Ints]) -> list[Array]:
    """A max pool has no `divisors`."""
    shape = (x.shape[0], *path.out_sizes, x.shape[-1])
    return pooling.pool(target, x, shape, axes_of(x.shape[1:-1], path), divisors, steps)


@kernel_op("KernelMaxPoolGrad", computed=(0, 1))
def _max_pool_gradient(target: Target, dy: Source, x: Source, *, steps: Sequence[Step], path: Geometry) -> list[Array]:
    return pooling.max_pool_gradient(target, dy, x, axes_of(x.shape[1:-1], path), steps)


@kernel_op("KernelAvgPoolGrad")
def _average_pool_gradient(
    target: Target, dy: Array, *, steps: Sequence[Step], sizes: Ints, path: Geometry, divisors: Sequence[Ints]
) -> list[Array]:
    shape = (dy.shape[0], *sizes, dy.shape[-1])
    return pooling.average_pool_gradient(target, Source(dy), shape, axes_of(sizes, path), divisors, steps)


@op("KernelRecurrence")
def recur(*operands: Array, kind: str, reverse: bool, saves: bool) -> list[Array]:
    return recurrence.recur(kernel_target(), *operands, kind=kind, reverse=reverse, saves=saves)


@op("KernelRecurrenceGrads")
def recur_gradients(*operands: Array, kind: str, reverse: bool) -> list[Array]:
    return recurrence.recur_gradients(kernel_target(), *operands, kind=kind, reverse=reverse)


@op("KernelUpdate")
def update(accepted: Array, *operands: Array, rule: updates.UpdateRule, sizes: Ints) -> list[Array]:
    """The next values of the variables of several updates by one rule. `operands` are those of each in turn."""
    return updates.update(kernel_target(), rule, accepted, operands, sizes)


@op("KernelTableUpdate")
def update_table(accepted: Array, places: Array, *operands: Array, rule: updates.UpdateRule, sums: int) -> list[Array]:
    """The same for one update, whose operand number `sums` is a gradient as KernelSumRows gives it."""
    return updates.update_table(kernel_target(), rule, accepted, places, operands, sums)


@op("KernelPack")
def pack(x: Array, *, dtype: str) -> Array:
    return half_precision.pack(kernel_target(), x, dtype)


@op("KernelUnpack")
def unpack(words: Array, *, shape: Ints, dtype: str) -> Array:
    return half_precision.unpack(kernel_target(), words, shape, dtype)
