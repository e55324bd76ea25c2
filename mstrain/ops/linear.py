"""Matrix products."""

import jax.numpy as jnp

from mstrain.ops.registry import Array, op


@op("MatMul", weights=(0, 1, 2))
def matmul(
    a: Array, b: Array, bias: Array | None = None, *, transpose_a: bool = False, transpose_b: bool = False
) -> Array:
    """NumPy's matmul, after swapping the last two axes of a transposed operand, plus a broadcast `bias`."""
    # GPUs round float32 operands to 10 bits unless told not to.
    product = jnp.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b, precision="highest")
    return product if bias is None else product + bias


@op("BiasAdd", weights=(1,), images=(0,), image_outputs=(0,))
def bias_add(x: Array, bias: Array) -> Array:
    """Add one offset to each channel."""
    return x + bias.reshape(x.shape[-1])


@op("Einsum", weights=(0, 1))
def einsum(*operands: Array, equation: str) -> Array:
    # The search for the best order of many operands takes exponential time.
    return jnp.einsum(equation, *operands, precision="highest", optimize="greedy")


def einsum_labels(equation: str, ranks: list[int], result_rank: int) -> tuple[list[list], list]:
    """The label of each axis of the operands and of the result: a letter, or in an ellipsis its place from the end."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(letter for letter in sorted(left) if letter.isalpha() and left.count(letter) == 1)

    def labels(term: str, rank: int) -> list:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    return [labels(term, rank) for term, rank in zip(left.split(","), ranks)], labels(result, result_rank)


@op("Det")
def determinant(x: Array) -> Array:
    return jnp.linalg.det(x)
