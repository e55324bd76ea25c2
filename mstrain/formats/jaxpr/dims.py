"""Dimensions that are numbers, or JAX's symbolic expressions in the batch size."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from mstrain.graph.symbolic import Dims, maximum, minimum, symbol
from mstrain.passes.rebatch import BATCH

Dim = Any
Shape = tuple[Dim, ...]
T = TypeVar("T")

_OPS: dict[str, tuple[str, Callable]] = {
    "Add": ("Add", operator.add),
    "Sub": ("Sub", operator.sub),
    "Mult": ("Mul", operator.mul),
    "Pow": ("Pow", lambda base, count: math.prod([base] * count)),
    "floordiv": ("FloorDiv", operator.floordiv),
    "mod": ("FloorMod", operator.mod),
    "max": ("Maximum", maximum),
    "min": ("Minimum", minimum),
}


def is_static(*dims: Dim) -> bool:
    return not any(map(jax.export.is_symbolic_dim, dims))


def is_batch(dim: Dim) -> bool:
    return str(dim) == BATCH


def normalized(dims: Sequence[Dim]) -> Shape:
    return tuple(int(dim) if is_static(dim) else dim for dim in dims)


def declared(shape: Shape) -> tuple[int | str | None, ...]:
    """A shape as a `TensorSpec` gives it."""
    named = (BATCH if is_batch(dim) else dim for dim in shape)
    return tuple(dim if is_static(dim) else None for dim in named)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*(padded(shape, rank) for shape in shapes))
    return tuple(next((dim for dim in column if dim != 1), 1) for column in columns)


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def compute(dim: Dim, batch: T, number: Callable[[int], T], combine: Callable[[str, Callable, T, T], T]) -> T:
    """Work out an expression. `combine` gets the name of an op, the same as a function of sizes, and two operands."""

    def walk(term: Any) -> T:
        if isinstance(term, ast.Name):
            return batch
        if isinstance(term, ast.Constant):
            return number(ast.literal_eval(term))
        if isinstance(term, ast.UnaryOp):
            return combine(*_OPS["Sub"], number(0), walk(term.operand))
        if isinstance(term, ast.BinOp):
            return combine(*_OPS[type(term.op).__name__], walk(term.left), walk(term.right))
        return combine(*_OPS[term.func.id], *map(walk, term.args))

    # The text is JAX's only public view of an expression's terms.
    return walk(ast.parse(str(dim).replace("^", "**"), mode="eval").body)


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> Any:
    batch: Any = symbol(BATCH)
    return compute(text, batch, int, lambda _, function, a, b: function(a, b))


def symbolic(shape: Shape) -> Dims:
    """A shape as the analysis of sizes gives it."""
    return tuple(dim if isinstance(dim, int) else _parsed(str(dim)) for dim in shape)
