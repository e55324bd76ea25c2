"""Arithmetic, comparison and logic, with NumPy's broadcasting."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.graph import narrow_dtype
from mstrain.ops.registry import Array, namespace, op

_UNARY = {
    "Abs": "abs",
    "Neg": "negative",
    "Sign": "sign",
    "Floor": "floor",
    "Ceil": "ceil",
    "Round": "round",
    "Square": "square",
    "Sqrt": "sqrt",
    "Reciprocal": "reciprocal",
    "Exp": "exp",
    "Log": "log",
    "Log1p": "log1p",
    "Sin": "sin",
    "Cos": "cos",
    "Not": "logical_not",
    "IsFinite": "isfinite",
}
_BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "FloorDiv": "floor_divide",
    "FloorMod": "remainder",
    "Mod": "fmod",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Equal": "equal",
    "NotEqual": "not_equal",
    "Less": "less",
    "LessEqual": "less_equal",
    "Greater": "greater",
    "GreaterEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
}


def _register_numpy_functions(name: str, function: str) -> None:
    def unary(x: Array) -> Array:
        return getattr(namespace(x), function)(x)

    def binary(a: Array, b: Array) -> Array:
        return getattr(namespace(a, b), function)(a, b)

    op(name, host=True, elementwise=True)(unary if name in _UNARY else binary)


for _name, _function in (_UNARY | _BINARY).items():
    _register_numpy_functions(_name, _function)


@op("Identity", host=True, elementwise=True)
def identity(x: Array) -> Array:
    return x


@op("StopGradient", elementwise=True)
def stop_gradient(x: Array) -> Array:
    return jax.lax.stop_gradient(x)


@op("Div", host=True, elementwise=True)
def divide(a: Array, b: Array) -> Array:
    """True division for floats; integers round toward zero."""
    if np.issubdtype(a.dtype, np.integer) and np.issubdtype(b.dtype, np.integer):
        return (a - namespace(a, b).fmod(a, b)) // b
    return namespace(a, b).divide(a, b)


@op("Pow", host=True, elementwise=True)
def power(base: Array, exponent: Array) -> Array:
    return namespace(base, exponent).power(base, exponent).astype(base.dtype)


@op("Rsqrt", elementwise=True)
def rsqrt(x: Array) -> Array:
    return jax.lax.rsqrt(x)


@op("Erf", elementwise=True)
def erf(x: Array) -> Array:
    return jax.lax.erf(x)


@op("AddN", host=True, elementwise=True)
def add_n(*terms: Array) -> Array:
    return functools.reduce(namespace(*terms).add, terms)


@op("Where", host=True, elementwise=True)
def where(condition: Array, a: Array, b: Array) -> Array:
    return namespace(condition, a, b).where(condition, a, b)


@op("Clip", elementwise=True)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    # Unlike `maximum`, `where` does not halve the gradient at a bound.
    x = x if low is None else jnp.where(x < low, low, x)
    return x if high is None else jnp.where(x > high, high, x)


@op("Cast", host=True, elementwise=True)
def cast(x: Array, *, dtype: Any) -> Array:
    """Convert to the 32-bit type that stands for `dtype`."""
    return x.astype(narrow_dtype(dtype))


@op("CastLike", host=True)
def cast_like(x: Array, like: Array) -> Array:
    return x.astype(like.dtype)
