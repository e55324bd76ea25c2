"""Products of vectors, and Einsum."""

import itertools
from typing import NamedTuple

from mstrain.formats.decompositions.builder import SymbolicBuilder, Values, decomposes
from mstrain.graph import Node, Ref
from mstrain.graph.enums import Reduction
from mstrain.ops.linear import einsum_labels


@decomposes("MatMul")
def _vector_product(builder: SymbolicBuilder, node: Node) -> Values:
    """A vector counts as one row on the left, and as one column on the right."""
    a, b, bias = map(node.input, range(3))
    if builder.rank(b) == 1:
        y = builder("Squeeze", builder.again(node, a, builder("Unsqueeze", b, axes=(1,)))[0], axes=(-1,))
    elif builder.rank(a) == 1:
        y = builder("Squeeze", builder.again(node, builder("Unsqueeze", a, axes=(0,)), b)[0], axes=(-2,))
    else:
        return None
    return builder("Add", y, bias) if bias else y


class _EinsumOperand(NamedTuple):
    """A value, and the label of each of its axes."""

    name: str
    labels: list


@decomposes("Einsum")
def _einsum(builder: SymbolicBuilder, node: Node) -> Values:
    """The operands are multiplied from left to right, unless one of them repeats a label."""
    ranks = list(map(builder.rank, node.inputs))
    terms, result = einsum_labels(node.attrs["equation"], ranks, builder.rank(node.outputs[0]))
    if any(len(set(term)) < len(term) for term in terms):
        return None
    product = _EinsumOperand(node.inputs[0], terms[0])
    for index in range(1, len(terms)):
        needed = [*result, *itertools.chain(*terms[index + 1 :])]
        right = _summed(builder, _EinsumOperand(node.inputs[index], terms[index]), needed + product.labels)
        product = _contracted(builder, _summed(builder, product, needed + right.labels), right, needed)
    return _arranged(builder, _summed(builder, product, result), result)


def _summed(builder: SymbolicBuilder, x: _EinsumOperand, kept: list) -> _EinsumOperand:
    axes = tuple(axis for axis, label in enumerate(x.labels) if label not in kept)
    name = builder("Reduce", x.name, kind=Reduction.SUM, axes=axes) if axes else x.name
    return _EinsumOperand(name, [label for label in x.labels if label in kept])


def _arranged(builder: SymbolicBuilder, x: _EinsumOperand, order: list) -> str:
    """`x` with its axes in `order`, and an axis of size 1 for each label that it lacks."""
    y = builder.transpose(x.name, tuple(x.labels.index(label) for label in order if label in x.labels))
    missing = tuple(axis for axis, label in enumerate(order) if label not in x.labels)
    return builder("Unsqueeze", y, axes=missing) if missing else y


def _contracted(builder: SymbolicBuilder, left: _EinsumOperand, right: _EinsumOperand, needed: list) -> _EinsumOperand:
    """The product of two operands, summed over their shared labels that are not `needed`."""
    stack = [label for label in left.labels if label in right.labels and label in needed]
    inner = [label for label in left.labels if label in right.labels and label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    labels = stack + rows + columns
    if not (rows and inner and columns):
        factors = (_arranged(builder, side, labels + inner) for side in (left, right))
        return _summed(builder, _EinsumOperand(builder("Mul", *factors), labels + inner), labels)
    a, b = _arranged(builder, left, stack + rows + inner), _arranged(builder, right, stack + inner + columns)
    if len(inner) == len(columns) == 1 and (len(rows) == 1 or not stack):
        return _EinsumOperand(builder("MatMul", a, b), labels)

    def sizes(name: str, start: int, count: int) -> str:
        return builder.lengths(name, range(start, start + count))

    def as_matrices(name: str, heights: str) -> str:
        leading = [sizes(name, 0, len(stack))] if stack else []
        height = builder("Reduce", heights, kind=Reduction.PROD, keepdims=True)
        return builder("Reshape", name, shape=Ref(builder.joined(*leading, height, -1)))

    heights, widths = sizes(a, len(stack), len(rows)), sizes(b, len(stack) + len(inner), len(columns))
    product = builder("MatMul", as_matrices(a, heights), as_matrices(b, sizes(b, len(stack), len(inner))))
    leading = [sizes(product, 0, len(stack))] if stack else []
    return _EinsumOperand(builder("Reshape", product, shape=Ref(builder.joined(*leading, heights, widths))), labels)
