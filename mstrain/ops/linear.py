"""Matrix products."""

from collections.abc import Iterator

import jax.numpy as jnp

from mstrain.graph.symbolic import Constraints, Dim, SymbolicType, promoted_dtype
from mstrain.ops.axes import (
    ELEMENTWISE,
    Attributes,
    AxisKind,
    AxisMap,
    MappedAxis,
    NodeRanks,
    NodeShapes,
    aligned,
    per_image,
)
from mstrain.ops.registry import Array, op, shape_rule


def _matmul_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    (a, b, *bias), rank = node.inputs, len(node.outputs[0])
    has_rows, has_columns = len(a) > 1, len(b) > 1
    stacked = rank - has_rows - has_columns
    factors = [aligned([a[:-2], b[:-2]], stacked - axis) for axis in range(stacked)]
    if has_rows:
        factors.append([_free_axis(node.attrs, 0, len(a)), None])
    if has_columns:
        factors.append([None, _free_axis(node.attrs, 1, len(b))])
    for axis, inputs in enumerate(factors):
        yield MappedAxis([*inputs, *aligned(bias, rank - axis)], [axis], broadcasts=True)


def _free_axis(attrs: Attributes, position: int, rank: int) -> int | None:
    """The one of a factor's last two axes that the product does not contract."""
    if position > 1:
        return None
    is_last = attrs["transpose_a"] if position == 0 else not attrs["transpose_b"]
    return rank - 1 if is_last else rank - 2


def _matmul_rank(node: NodeRanks) -> int | None:
    return ELEMENTWISE.rank(node) if min(node.rank(0), node.rank(1)) > 1 else None


@op("MatMul", weights=(0, 1, 2), product=True, axes=AxisMap(_matmul_axes, _matmul_rank, weight_axis=_free_axis))
def matmul(
    a: Array, b: Array, bias: Array | None = None, *, transpose_a: bool = False, transpose_b: bool = False
) -> Array:
    """NumPy's matmul, after swapping the last two axes of a transposed operand, plus a broadcast `bias`."""
    # GPUs round float32 operands to 10 bits unless told not to.
    product = jnp.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b, precision="highest")
    return product if bias is None else product + bias


@shape_rule("MatMul")
def _matmul_type(
    constraints: Constraints,
    a: SymbolicType,
    b: SymbolicType,
    bias: SymbolicType | None = None,
    *,
    transpose_a: bool,
    transpose_b: bool,
) -> SymbolicType:
    *rows, inner = reversed(a.shape[-2:]) if transpose_a else a.shape[-2:]
    other, *columns = reversed(b.shape[-2:]) if transpose_b else b.shape[-2:]
    constraints.require_equal(inner, other, "sizes to contract")
    shape = (*constraints.broadcast(a.shape[:-2], b.shape[:-2]), *rows, *columns)
    return a.with_shape(constraints.broadcast(shape, bias.shape if bias else ()), promoted_dtype(a, b, bias))


@op("BiasAdd", weights=(1,), images=(0,), image_outputs=(0,), axes=per_image(0))
def bias_add(x: Array, bias: Array) -> Array:
    """Add one offset to each channel."""
    return x + bias.reshape(x.shape[-1])


def _einsum_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    terms, result = einsum_labels(node.attrs["equation"], list(map(len, node.inputs)), len(node.outputs[0]))
    for axis, label in enumerate(result):
        is_diagonal = any(term.count(label) > 1 for term in terms)
        inputs = [term.index(label) if label in term else None for term in terms]
        yield MappedAxis(inputs, [axis], AxisKind.MIXED if is_diagonal else AxisKind.INDEPENDENT, broadcasts=True)


def _einsum_weight_axis(attrs: Attributes, position: int, rank: int) -> int | None:
    terms, result = einsum_labels(attrs["equation"], [rank] * (position + 1), 0)
    return max((axis for axis, label in enumerate(terms[position]) if label in result), default=None)


@op("Einsum", weights=(0, 1), product=True, axes=AxisMap(_einsum_axes, weight_axis=_einsum_weight_axis))
def einsum(*operands: Array, equation: str) -> Array:
    # The search for the best order of many operands takes exponential time.
    return jnp.einsum(equation, *operands, precision="highest", optimize="greedy")


@shape_rule("Einsum")
def _einsum_type(constraints: Constraints, *operands: SymbolicType, equation: str) -> SymbolicType:
    terms, result = einsum_labels(equation, [x.ndim for x in operands])
    sizes: dict[str | int, Dim] = {}
    for term, x in zip(terms, operands, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            (sizes[label],) = constraints.broadcast([sizes.get(label, 1)], [size])
    return operands[0].with_shape((sizes[label] for label in result), promoted_dtype(*operands))


def einsum_labels(equation: str, ranks: list[int], result_rank: int | None = None) -> tuple[list[list], list]:
    """The label of each axis of the operands and of the result: a letter, or in an ellipsis its place from the end."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(letter for letter in sorted(left) if letter.isalpha() and left.count(letter) == 1)

    def labels(term: str, rank: int) -> list:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    terms = [labels(term, rank) for term, rank in zip(left.split(","), ranks)]
    if result_rank is None:
        elided = {label for term in terms for label in term if isinstance(label, int) and "..." in result}
        result_rank = len(result.replace("...", "")) + len(elided)
    return terms, labels(result, result_rank)


def _stack_axes(node: NodeShapes) -> Iterator[MappedAxis]:
    return (MappedAxis([axis], [axis]) for axis in range(node.rank - 2))


@op("Det", axes=AxisMap(_stack_axes, rank=lambda node: node.rank(0) - 2))
def determinant(x: Array) -> Array:
    return jnp.linalg.det(x)
