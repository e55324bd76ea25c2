"""Matrix products."""

import jax.numpy as jnp

from mstrain.graph.symbolic import Constraints, Dim, SymbolicType, promoted_dtype
from mstrain.ops.registry import Array, op, shape_rule


@op("MatMul", weights=(0, 1, 2))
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
    *rows, inner = a.shape[-2:][:: -1 if transpose_a else 1]
    other, *columns = b.shape[-2:][:: -1 if transpose_b else 1]
    constraints.require_equal(inner, other, "sizes to contract")
    shape = (*constraints.broadcast(a.shape[:-2], b.shape[:-2]), *rows, *columns)
    return a.with_shape(constraints.broadcast(shape, bias.shape if bias else ()), promoted_dtype(a, b, bias))


@op("BiasAdd", weights=(1,), images=(0,), image_outputs=(0,))
def bias_add(x: Array, bias: Array) -> Array:
    """Add one offset to each channel."""
    return x + bias.reshape(x.shape[-1])


@op("Einsum", weights=(0, 1))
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


@op("Det")
def determinant(x: Array) -> Array:
    return jnp.linalg.det(x)
