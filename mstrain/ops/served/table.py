"""Which kernel each served op calls."""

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
    halves,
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
from mstrain.ops.registry import Array, op
from mstrain.ops.served.calls import kernel_target, served

served("ServedSteps", computed=(0,))(stream)
served("ServedConv", computed=(0,))(convolution.convolve)
served("ServedConvInputGrad", computed=(0,))(convolution.input_gradient)
served("ServedConvGrads", computed=(0, 1))(convolution.gradients)
served("ServedMatMul", computed=(0,))(matmul.matmul)
served("ServedBatchedMatMul")(matmul.batched_matmul)
served("ServedNormCoefficients")(normalization.coefficients)
served("ServedNormGradCoefficients")(normalization.gradient_coefficients)
served("ServedMovedStatistics")(normalization.moved_statistics)
served("ServedLayerNorm")(layer_norm.layer_norm)
served("ServedLayerNormGrads")(layer_norm.layer_norm_gradients)
served("ServedCrossEntropy")(cross_entropy.cross_entropy)
served("ServedViewProduct")(view_product.view_product)
served("ServedFormula")(strided.compute)
served("ServedDropoutMask")(dropout.draw_mask)
served("ServedResample")(resample.resample)
served("ServedLookUp")(embedding.look_up)
served("ServedSegmentSum")(embedding.segment_sum)
served("ServedSumRows")(embedding.sum_rows)
served("ServedCheckFinite")(finite.check_finite)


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


@op("ServedRecurrence")
def recur(*operands: Array, kind: str, reverse: bool, saves: bool) -> list[Array]:
    return recurrence.recur(kernel_target(), *operands, kind=kind, reverse=reverse, saves=saves)


@op("ServedRecurrenceGrads")
def recur_gradients(*operands: Array, kind: str, reverse: bool) -> list[Array]:
    return recurrence.recur_gradients(kernel_target(), *operands, kind=kind, reverse=reverse)


@op("ServedUpdate")
def update(accepted: Array, *inputs: Any, rule: str, arity: int, attrs: tuple) -> list[Array]:
    """The committed state of several nodes of one op, which have `arity` inputs each."""
    nodes = [inputs[start : start + arity] for start in range(0, len(inputs), arity)]
    return updates.update(kernel_target(), rule, accepted, nodes, dict(attrs))


@op("ServedTableUpdate")
def update_table(accepted: Array, places: Array, *inputs: Any, rule: str, attrs: tuple) -> list[Array]:
    """The same for one node, whose gradient is the sums of a ServedSumRows."""
    return updates.update_table(kernel_target(), rule, accepted, places, inputs, dict(attrs))


@op("ServedPack")
def pack(x: Array, *, dtype: str) -> Array:
    return halves.pack(kernel_target(), x, dtype)


@op("ServedUnpack")
def unpack(words: Array, *, shape: Ints, dtype: str) -> Array:
    return halves.unpack(kernel_target(), words, shape, dtype)
