"""Sizes that are expressions in a graph's dynamic dimensions, and the types that are made of them."""

# ruff: noqa: F401

from mstrain.graph.symbolic.constraints import Constraints
from mstrain.graph.symbolic.expressions import (
    Dim,
    Dims,
    SymbolicSize,
    UndecidedError,
    ceil_div,
    exact_quotient,
    is_static,
    is_unknown,
    lower_bound,
    maximum,
    minimum,
    symbol,
    value_at,
)
from mstrain.graph.symbolic.types import SymbolicType, promoted_dtype
