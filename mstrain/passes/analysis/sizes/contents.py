"""The elements of small tensors that are computed from shapes.

An element is a number, a `SymbolicSize`, a `Ratio` in a float tensor, or None if it is not known. Comparisons allow for
empty inputs, so that a branch on whether a cache is empty stays a branch.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mstrain.graph import Node
from mstrain.graph.enums import Reduction
from mstrain.graph.symbolic import (
    Constraints,
    Dim,
    SymbolicSize,
    SymbolicType,
    UndecidedError,
    exact_quotient,
    is_static,
    maximum,
)
from mstrain.ops import OPS
from mstrain.ops.evaluate import apply

_MOST_ELEMENTS = 64
_LARGEST_INTEGER = 2**30
"""Adding a size to a larger number may overflow."""
_LARGEST_FLOAT = 2**16
_REDUCTIONS = {Reduction.SUM: "Add", Reduction.PROD: "Mul", Reduction.MAX: "Maximum", Reduction.MIN: "Minimum"}
_ORDERS = {"Less": (-1, 1), "LessEqual": (-1, 0), "Greater": (1, 1), "GreaterEqual": (1, 0)}
"""Each comparison holds if `sign * (a - b) >= least`."""


@dataclass(frozen=True)
class Ratio:
    """A float that is a size divided by a positive number, and then rounded to float32."""

    numerator: Dim
    denominator: int = 1

    @property
    def is_exact(self) -> bool:
        return self.denominator.bit_count() == 1


def mapped(function: Callable[[Any], Any], kind: SymbolicType) -> np.ndarray | None:
    """The contents of a value, with `function` applied to each size in them."""

    def element(value: Any) -> Any:
        if isinstance(value, Ratio):
            numerator = function(value.numerator)
            if isinstance(numerator, int):
                return float(np.float32(numerator) / np.float32(value.denominator))
            return None if numerator is None else Ratio(numerator, value.denominator)
        return function(value) if isinstance(value, SymbolicSize) else value

    if kind.contents is None or kind.constant is not None:
        return kind.contents
    return _array([element(value) for value in kind.contents.flat], kind)


def as_attribute(kind: SymbolicType) -> Any:
    """The contents of a value as a `Ref` to it gives them: one element, or a tuple."""

    def nested(value: Any) -> Any:
        if isinstance(value, Ratio):
            return value.numerator if value.denominator == 1 else None
        return tuple(map(nested, value)) if isinstance(value, list) else value

    if not _is_small(kind):
        raise UndecidedError("it is not known how many numbers an attribute holds")
    return nested(_elements(kind).tolist())


def with_contents(
    constraints: Constraints, node: Node, inputs: Sequence[SymbolicType | None], results: Sequence[SymbolicType]
) -> Sequence[SymbolicType]:
    """`results` with what is known of their elements."""
    given = [kind for kind in inputs if kind]
    has_sizes = any(kind.contents is not None and kind.constant is None for kind in given)
    if not all(map(_is_small, (*given, *results))) or any(kind.known_dtype is None for kind in (*given, *results)):
        return results
    # A target such as [unknown, -1, 64] still tells a Reshape's last size.
    if not has_sizes and not (node.op == "Concat" and results[0].dtype == np.int32):
        return results
    definition = OPS[node.op]
    if definition.host and definition.selects and not (definition.elementwise or definition.casts):
        found = _moved(node, given, results)
    elif definition.elementwise and definition.host and len(given) == len(inputs):
        found = [_elementwise(constraints, node, given, results[0])]
    elif node.op == "Reduce" and node.attrs["kind"] in _REDUCTIONS and results[0].size == 1 and not given[0].is_float:
        combine = functools.partial(_element, constraints, _REDUCTIONS[node.attrs["kind"]], results[0].dtype)
        found = [[functools.reduce(combine, _elements(given[0]).flat)]]
    else:
        found = []
    if not found:
        return results
    return [SymbolicType(kind.dims, kind.dtype, _array(values, kind)) for kind, values in zip(results, found)]


def _is_small(kind: Any) -> bool:
    return kind.dims is not None and is_static(*kind.dims) and kind.size <= _MOST_ELEMENTS


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _elements(kind: Any) -> np.ndarray:
    return np.full(kind.shape, None) if kind.contents is None else kind.contents.astype(object)


def _array(values: Sequence[Any], kind: Any) -> np.ndarray | None:
    if all(map(_is_number, values)):
        return np.array(values).astype(kind.dtype).reshape(kind.shape)
    if all(value is None for value in values):
        return None
    return np.array(values, object).reshape(kind.shape)


def _moved(node: Node, inputs: list[SymbolicType], results: Sequence[SymbolicType]) -> list[list[Any]]:
    """The op itself moves the elements' numbers."""
    data, indices = (inputs[:1], inputs[1:]) if node.op == "Gather" else (inputs, [])
    if any(kind.constant is None for kind in indices) or any(kind.dtype != results[0].dtype for kind in data):
        return []
    elements: list[Any] = []
    numbers = []
    for kind in map(_elements, data):
        numbers.append(np.arange(len(elements), len(elements) + kind.size, dtype=np.int32).reshape(kind.shape))
        elements += kind.flat
    moved = apply(node, [*numbers, *(kind.constant for kind in indices)])
    return [[elements[number] for number in np.ravel(result)] for result in moved]


def _elementwise(constraints: Constraints, node: Node, inputs: list[SymbolicType], result: SymbolicType) -> list[Any]:
    """Where all operands are numbers, the op itself gives the element."""
    values = []
    promotes = len({kind.dtype for kind in (inputs[1:] if node.op == "Where" else inputs)}) > 1
    for operands in zip(*(array.flat for array in np.broadcast_arrays(*map(_elements, inputs)))):
        if all(map(_is_number, operands)):
            values.append(apply(node, [np.array(x).astype(kind.dtype) for x, kind in zip(operands, inputs)])[0].item())
        elif promotes:
            values.append(None)
        else:
            values.append(_element(constraints, node.op, result.dtype, *operands))
    return values


def _element(constraints: Constraints, op: str, dtype: np.dtype, *operands: Any) -> Any:
    if op == "Where":
        return _chosen(constraints, *operands)
    if any(operand is None for operand in operands):
        return None
    try:
        if any(isinstance(operand, Ratio) for operand in operands):
            return _of_ratios(constraints, op, dtype, *map(_as_ratio, operands))
        return _of_integers(constraints, op, dtype, *operands)
    except UndecidedError:
        return None


def _chosen(constraints: Constraints, condition: Any, first: Any, second: Any) -> Any:
    if _is_number(condition):
        return first if condition else second
    if first == second:
        return first
    if not all(isinstance(option, Dim) and not isinstance(option, bool) for option in (first, second)):
        return None
    is_size = constraints.lower_bound(first, 0) >= 0 and constraints.lower_bound(second, 0) >= 0
    return constraints.unknown() if is_size else None


def _of_integers(constraints: Constraints, op: str, dtype: np.dtype, a: Any, b: Any = None, *others: Any) -> Any:
    lowest = functools.partial(constraints.lower_bound, least=0)
    if op == "Cast":
        if dtype.kind == "b":
            return _of_integers(constraints, "NotEqual", dtype, a, 0)
        if dtype.kind == "f":
            return Ratio(a)
        return a if dtype == np.int32 else None
    if others or b is None:
        unary = {"Neg": operator.neg, "Square": lambda x: x * x, "Abs": lambda x: maximum(x, -x, lowest=lowest)}
        return unary[op](a) if op in unary else None
    if op in _ORDERS:
        sign, least = _ORDERS[op]
        if lowest(sign * (a - b)) >= least:
            return True
        return False if lowest(sign * (b - a)) > -least else None
    if op in ("Equal", "NotEqual"):
        if a == b or lowest(a - b) > 0 or lowest(b - a) > 0:
            return (a == b) == (op == "Equal")
        return None
    if op in ("Maximum", "Minimum"):
        return maximum(a, b, lowest=lowest) if op == "Maximum" else -maximum(-a, -b, lowest=lowest)
    if any(isinstance(operand, int) and abs(operand) > _LARGEST_INTEGER for operand in (a, b)):
        return None
    if op in ("Add", "Sub", "Mul"):
        return getattr(operator, op.lower())(a, b)
    if op in ("FloorDiv", "FloorMod", "Div", "Mod") and constraints.lower_bound(b) > 0:
        quotient = a // b if op.startswith("Floor") else _truncated(constraints, a, b)
        return quotient if op.endswith("Div") else a - b * quotient
    return None


def _truncated(constraints: Constraints, dividend: Dim, divisor: Dim) -> Dim:
    """The quotient by a positive number, rounded toward zero."""
    if (exact := exact_quotient(dividend, divisor)) is not None:
        return exact
    return constraints.maximum(dividend, 0) // divisor - constraints.maximum(-dividend, 0) // divisor


def _as_ratio(value: Any) -> Ratio:
    if isinstance(value, Ratio):
        return value
    if not _is_number(value) or not math.isfinite(value) or max(map(abs, value.as_integer_ratio())) > _LARGEST_FLOAT:
        raise UndecidedError("its products with a size are rounded")
    return Ratio(*value.as_integer_ratio())


def _of_ratios(
    constraints: Constraints, op: str, dtype: np.dtype, a: Ratio, b: Ratio | None = None, *others: Any
) -> Any:
    """Below 2 ** 24, rounding a quotient of integers to float32 does not take it past a whole number."""
    if op == "Cast":
        if dtype == np.int32:
            return _truncated(constraints, a.numerator, a.denominator)
        return a if dtype.kind == "f" else None
    if op in ("Floor", "Ceil"):
        return Ratio(a.numerator // a.denominator if op == "Floor" else -(-a.numerator // a.denominator))
    if op == "Neg":
        return Ratio(-a.numerator, a.denominator)
    if others or b is None or not (a.is_exact and b.is_exact) or a.denominator * b.denominator > _LARGEST_FLOAT:
        return None
    if op == "Mul":
        return Ratio(a.numerator * b.numerator, a.denominator * b.denominator)
    if op == "Div":
        if not isinstance(b.numerator, int) or b.numerator <= 0:
            return None
        return Ratio(a.numerator * b.denominator, a.denominator * b.numerator)
    result = _of_integers(constraints, op, dtype, a.numerator * b.denominator, b.numerator * a.denominator)
    if op in ("Add", "Sub", "Maximum", "Minimum"):
        return None if result is None else Ratio(result, a.denominator * b.denominator)
    return result if dtype.kind == "b" else None
