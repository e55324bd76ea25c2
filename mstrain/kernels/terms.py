"""Formulas over views, and their values on vectors. Softmax and its gradient are formulas too."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Union

from mstrain.kernels.codegen import functions
from mstrain.kernels.codegen.activations import ACTIVATIONS
from mstrain.kernels.codegen.code import Vector
from mstrain.kernels.views import View

Formula = Union["Term", View, float]


class Term(NamedTuple):
    """An operation of `OPERATIONS` or `ROW_REDUCTIONS`. `options` follow its operands in the call."""

    op: str
    operands: tuple[Formula, ...]
    options: tuple[Any, ...] = ()


OPERATIONS: dict[str, Callable[..., Vector]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Neg": operator.neg,
    "Sqrt": lambda x: x.code.math("sqrt", x),
    "Exp": functions.exp,
    "Erf": functions.erf,
    "Decay": functions.decay,
    "Log": functions.log,
    "LogOnePlus": functions.log_one_plus,
    "Where": lambda condition, a, b: a.where(condition > 0.0, b),
    "Activation": lambda x, kind, alpha, beta: ACTIVATIONS[kind].forward(x, alpha, beta),
    "ActivationGrad": lambda dy, x, kind, alpha, beta: ACTIVATIONS[kind].gradient(dy, x, alpha, beta),
}
ROW_REDUCTIONS = ("RowSum", "RowMax")
"""Taken over the last axis, and the same all along it."""
_COSTS = {"Div": 6, "Sqrt": 8, "Exp": 24, "Log": 24, "Erf": 32, "Decay": 16, "Activation": 16, "ActivationGrad": 16}


def term(op: str, *operands: Formula) -> Term:
    return Term(op, operands)


def parts(formula: Formula, seen: set[Formula] | None = None) -> Iterator[Formula]:
    """Yield each distinct part of a formula, operands first."""
    seen = set() if seen is None else seen
    if formula not in seen:
        seen.add(formula)
        for operand in formula.operands if isinstance(formula, Term) else ():
            yield from parts(operand, seen)
        yield formula


def views_in(formula: Formula) -> list[View]:
    return [part for part in parts(formula) if isinstance(part, View)]


def row_reductions(formula: Formula) -> list[Term]:
    return [part for part in parts(formula) if isinstance(part, Term) and part.op in ROW_REDUCTIONS]


def cost(formula: Formula) -> int:
    """Return the vector operations for each vector, roughly."""
    return 1 + sum(_COSTS.get(part.op, 1) if isinstance(part, Term) else 1 for part in parts(formula))


def length(formula: Formula) -> int:
    """Return the number of parts when the formula is written out, with shared ones repeated."""
    return 1 + sum(map(length, formula.operands)) if isinstance(formula, Term) else 1


def with_views(formula: Formula, change: Callable[[View], View]) -> Formula:
    """Return the formula with `change` applied to each view."""
    if isinstance(formula, Term):
        return formula._replace(operands=tuple(with_views(operand, change) for operand in formula.operands))
    return change(formula) if isinstance(formula, View) else formula


def softmax(x: Formula) -> Term:
    powers = term("Decay", term("Sub", x, term("RowMax", x)))
    return term("Mul", powers, term("Div", 1.0, term("RowSum", powers)))


def log_softmax(x: Formula) -> Term:
    shifted = term("Sub", x, term("RowMax", x))
    # A largest term is 1. It stays out of the sum, which would round away the logarithm of a probability near 1.
    largest = term("Where", term("Neg", shifted), 0.0, 1.0)
    smaller = term("RowSum", term("Sub", term("Decay", shifted), largest))
    return term("Sub", shifted, term("LogOnePlus", term("Add", smaller, term("Sub", term("RowSum", largest), 1.0))))


def softmax_gradient(dy: Formula, y: Formula) -> Term:
    return term("Mul", y, term("Sub", dy, term("RowSum", term("Mul", dy, y))))
