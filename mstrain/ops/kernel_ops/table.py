"""Which kernel each kernel op calls."""

from collections.abc import Sequence
from typing import Any

from mstrain.graph import Quantized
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
from mstrain.kernels.operators.dequantize import dequantize
from mstrain.kernels.operators.stream import stream
from mstrain.kernels.parts.axes import axes_of
from mstrain.kernels.steps import Source, Step
from mstrain.kernels.tensor import Tensor
from mstrain.ops.kernel_ops.calls import kernel_op, kernel_target
from mstrain.ops.registry import op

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
def _filter_gradient(target: Target, dy: Source, x: Source, **options: Any) -> list[Tensor]:
    return [convolution.filter_gradient(target, dy, x, **options)]


@kernel_op("KernelDequantize")
def _dequantize(target: Target, weight: Quantized) -> list[Tensor]:
    return [dequantize(target, weight)]


@kernel_op("KernelMatrixGrad", computed=(0, 1))
def _matrix_gradient(target: Target, x: Source, dy: Source) -> list[Tensor]:
    return [matmul.matrix_gradient(target, x, dy)]


@kernel_op("KernelPool", computed=(0,))
def _pool(
    target: Target, x: Source, *, steps: Sequence[Step], path: Geometry, divisors: Sequence[Ints]
) -> list[Tensor]:
    """A max pool has no `divisors`."""
    shape = (x.shape[0], *path.out_sizes, x.shape[-1])
    return pooling.pool(target, x, shape, axes_of(x.shape[1:-1], path), divisors, steps)


@kernel_op("KernelMaxPoolGrad", computed=(0, 1))
def _max_pool_gradient(target: Target, dy: Source, x: Source, *, steps: Sequence[Step], path: Geometry) -> list[Tensor]:
    return pooling.max_pool_gradient(target, dy, x, axes_of(x.shape[1:-1], path), steps)


@kernel_op("KernelAvgPoolGrad")
def _average_pool_gradient(
    target: Target, dy: Tensor, *, steps: Sequence[Step], sizes: Ints, path: Geometry, divisors: Sequence[Ints]
) -> list[Tensor]:
    shape = (dy.shape[0], *sizes, dy.shape[-1])
    return pooling.average_pool_gradient(target, Source(dy), shape, axes_of(sizes, path), divisors, steps)


@op("KernelRecurrence")
def recur(*operands: Tensor, kind: str, reverse: bool, saves: bool) -> list[Tensor]:
    return recurrence.recur(kernel_target(), *operands, kind=kind, reverse=reverse, saves=saves)


@op("KernelRecurrenceGrads")
def recur_gradients(*operands: Tensor, kind: str, reverse: bool) -> list[Tensor]:
    return recurrence.recur_gradients(kernel_target(), *operands, kind=kind, reverse=reverse)


@op("KernelUpdate")
def update(accepted: Tensor, *operands: Tensor, rule: updates.UpdateRule, sizes: Ints) -> list[Tensor]:
    """The next values of the variables of several updates by one rule. `operands` are those of each in turn."""
    return updates.update(kernel_target(), rule, accepted, operands, sizes)


@op("KernelTableUpdate")
def update_table(
    accepted: Tensor, places: Tensor, *operands: Tensor, rule: updates.UpdateRule, sums: int
) -> list[Tensor]:
    """The same for one update, whose operand number `sums` is a gradient as KernelSumRows gives it."""
    return updates.update_table(kernel_target(), rule, accepted, places, operands, sums)


@op("KernelPack")
def pack(x: Tensor, *, dtype: str) -> list[Tensor]:
    return half_precision.pack(kernel_target(), x, dtype=dtype)


@op("KernelUnpack")
def unpack(*parts: Tensor) -> list[Tensor]:
    return half_precision.unpack(kernel_target(), *parts)
