"""Functions with PyTorch's gradient at the points where JAX's is not finite.

Exporters spell norms, distances and deviations as roots of sums. PyTorch gives those the gradient 0 at zero, where the
root's infinite slope would meet the sum's slope of 0 and make NaN. So here a root has the slope 0 at zero.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from mstrain.ops.registry import Array, op


@jax.custom_jvp
def _sqrt(x: Array) -> Array:
    return jnp.sqrt(x)


@_sqrt.defjvp
def _sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = jnp.sqrt(primals[0])
    return root, tangents[0] * jnp.where(root == 0, 0, 0.5 / root)


@jax.custom_jvp
def _power(base: Array, exponent: Array) -> Array:
    return jnp.power(base, exponent)


@functools.partial(_power.defjvp, symbolic_zeros=True)
def _power_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    base, exponent = primals
    result, at_zero = jnp.power(base, exponent), (base == 0) & (exponent >= 0)
    by_base = jnp.where(at_zero & (exponent < 1), 0, exponent * jnp.power(base, exponent - 1))
    by_exponent = jnp.where(at_zero, 0, result * jnp.log(base))
    # The latter is NaN for a negative base, and must not count if the exponent is constant.
    terms = [t * slope for t, slope in zip(tangents, (by_base, by_exponent)) if not isinstance(t, SymbolicZero)]
    return result, sum(terms[1:], terms[0])


def _choosing(choose: Callable[[Array, Array], Array], wins: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """A maximum or a minimum. JAX multiplies the loser's gradient by 0, which makes NaN of an infinite one."""

    @jax.custom_jvp
    def chosen(a: Array, b: Array) -> Array:
        return choose(a, b)

    @chosen.defjvp
    def chosen_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        (a, b), (da, db) = primals, tangents
        return choose(a, b), jnp.where(wins(a, b), da, jnp.where(wins(b, a), db, (da + db) / 2))  # a tie is shared

    return chosen


_maximum, _minimum = _choosing(jnp.maximum, jnp.greater), _choosing(jnp.minimum, jnp.less)
_OURS: dict[str, Any] = {"sqrt": _sqrt, "power": _power, "maximum": _maximum, "minimum": _minimum}


def call(library: Any, name: str, *operands: Array) -> Array:
    """The function `name` of NumPy or `jax.numpy` on `operands`; for JAX's floats, with the gradient defined here."""
    if name in _OURS and library is jnp and all(jnp.issubdtype(each.dtype, jnp.floating) for each in operands):
        return _OURS[name](*operands)
    return getattr(library, name)(*operands)


@op("LogAddExp", elementwise=True)
def log_add_exp(a: Array, b: Array) -> Array:
    return jnp.logaddexp(a, b)


@op("AtanOfRatio", elementwise=True)
def atan_of_ratio(y: Array, x: Array) -> Array:
    """`atan(y / x)`, with a gradient also where `x` is 0. At the origin that is 0."""
    return _atan_of_ratio(y, x)


@jax.custom_jvp
def _atan_of_ratio(y: Array, x: Array) -> Array:
    return jnp.arctan(y / x)


@_atan_of_ratio.defjvp
def _atan_of_ratio_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (y, x), (dy, dx) = primals, tangents
    radius = jnp.hypot(x, y)
    radius = jnp.where(radius == 0, 1, radius)
    return jnp.arctan(y / x), dy * (x / radius / radius) - dx * (y / radius / radius)
