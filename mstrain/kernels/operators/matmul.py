"""Matrix products, and both gradients of a dense layer in one pass."""

import math
from collections.abc import Sequence

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import Chain, SourceReader
from mstrain.kernels.parts.decoding import Weight
from mstrain.kernels.parts.partials import Partials
from mstrain.kernels.parts.patches import MatrixRows
from mstrain.kernels.parts.prefetching import MemoryRange
from mstrain.kernels.parts.staging import stage_each
from mstrain.kernels.parts.weights import PackedWeight, matrices
from mstrain.kernels.products import dots
from mstrain.kernels.products.direct import Product
from mstrain.kernels.products.weight_gradient import WeightGradient
from mstrain.kernels.steps import STORE, Source, Step
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor


def matmul(
    target: Target, a: Source, b: Weight | PackedWeight, steps: Sequence[Step] = STORE, *, transpose_b: bool = False
) -> list[Tensor]:
    """Multiply `a` [..., depth] by one matrix, and return the results of `steps`."""
    k = Kernel("matmul", target)
    right = matrices(k, b, transpose_b)
    result = Chain(k, steps, (*a.shape[:-1], right.columns))
    left = MatrixRows(target, SourceReader(k, a), result.rows)
    matrix = right.storage.tensor if isinstance(right.storage, PackedWeight) else right.storage
    if transpose_b and dots.suits_dots(target, result.rows, right):
        dots.add_phases(k, left, matrix, result)
    else:
        Product(k, left, right, result).add_phases()
    return k.run()


def batched_matmul(
    target: Target,
    a: Tensor,
    b: Tensor,
    steps: Sequence[Step] = STORE,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> list[Tensor]:
    """Multiply stacks of matrices that have the same leading axes, and return the results of `steps`."""
    k = Kernel("batched_matmul", target)
    right, rows = matrices(k, b, transpose_b), a.shape[-1 if transpose_a else -2]
    left = MatrixRows(target, SourceReader(k, Source(a)), rows, transposed=transpose_a)
    result = Chain(k, steps, (*a.shape[:-2], rows, right.columns))
    Product(k, left, right, result, rows * right.depth, rows).add_phases()
    return k.run()


def _matrix_gradient(k: Kernel, x: Source, dy: SourceReader, shape: Sequence[int]) -> WeightGradient:
    rows = MatrixRows(k.target, SourceReader(k, x), math.prod(x.shape[:-1]))
    return WeightGradient(k, rows, dy, k.output(shape or (x.shape[-1], dy.channels)))


def matrix_gradient(target: Target, x: Source, dy: Source, shape: Sequence[int] = ()) -> list[Tensor]:
    """Return the transpose of `x` [..., I] times `dy` [..., O], summed over all leading axes, as [I, O] or `shape`."""
    k = Kernel("matrix_gradient", target)
    _matrix_gradient(k, x, SourceReader(k, dy), shape).add_phases()
    return k.run()


def dense_gradients(target: Target, dy: Source, x: Source, w: Tensor, steps: Sequence[Step] = STORE) -> list[Tensor]:
    """Return the gradient of `w` [..., I, O], then the results of `steps` on the gradient of `x`.

    Where `w` is small, both come from one pass over `dy` and `x`.
    """
    k = Kernel("dense_gradients", target)
    gradient = SourceReader(k, dy)
    outer = _matrix_gradient(k, x, gradient, w.shape)
    result = Chain(k, steps, x.shape)
    inner = Product(k, MatrixRows(target, gradient, result.rows), matrices(k, w, transposed=True), result)
    if not (inner.by_rows and outer.by_rows):
        outer.add_phases()
        inner.add_phases()
        return k.run()

    left, tasks, per_word = inner.left, outer.row_tasks(inner.work + outer.work), 2 if outer.paired else 1
    assert isinstance(left, MatrixRows) and isinstance(outer.left, MatrixRows)
    left.cut(inner.tile, tasks, per_word * max(96, target.l1 // (6 * (dy.shape[-1] + x.shape[-1]))), per_word)
    outer.left.cut_into(inner.tile, left.unit_rows // per_word)
    tasks = min(tasks, left.units)
    partials = Partials(k, tasks, outer.size, outer.result)
    fetch = stage_each(k, outer.left)
    # In bfloat16 the two products pair off different axes of `dy`, so they cannot share its staged rows.
    fetch_gradient, pitch = outer.stage_gradient() if inner.paired or outer.paired else (None, left.pitch)

    def accumulate(c: Code, unit: Int, dy_rows: Pointer) -> list[MemoryRange]:
        address, dy_rows = fetch(c, unit), fetch_gradient(c, unit) if fetch_gradient else dy_rows
        continues = unit > c.share(c.task, tasks, left.units)[0]
        upcoming = [*left.memory_ranges(c, unit + 1)[1:], *outer.left.memory_ranges(c, unit + 1)]
        outer.accumulate(c, unit, continues, address, dy_rows, pitch, partials.of(c, c.task), upcoming)
        return upcoming

    inner.add_unit_phases(tasks, accumulate)
    partials.add_total_phase()
    return k.run()
