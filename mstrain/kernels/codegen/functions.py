"""Transcendental functions on vectors, good to about 2e-7. NaN passes through each."""

import math
from collections.abc import Sequence

from mstrain.kernels.codegen.code import Vector

_LN2_HIGH = 0.693359375  # has few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOWEST, _HIGHEST = -88.0, 88.3  # the exponents round to -127, which stands for zero, and to 127
# Abramowitz and Stegun 7.1.26: erfc(z) = t * P(t) * exp(-z * z), where t = 1 / (1 + p * z).
_ERFC_P, _ERFC = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Horner's rule; the constant term comes first."""
    result = x.code.vector(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = x.code.fma(result, x, coefficient)
    return result


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """Return a power of two s and a small q for which exp(x) = s * q + s. `x` is in range, or NaN."""
    c = x.code
    exponent = c.math("roundeven", x * (1 / math.log(2)))
    rest = c.fma(exponent, -_LN2_LOW, c.fma(exponent, -_LN2_HIGH, x))
    return c.power_of_two(exponent), rest * _polynomial(rest, [1 / math.factorial(n) for n in range(1, 8)])


def decay(x: Vector) -> Vector:
    """Return exp(x) for an `x` that is not positive. Results below the normal floats are zero."""
    scale, q = _exp_parts(x.at_least(_LOWEST))
    return x.code.fma(scale, q, scale)


def exp(x: Vector) -> Vector:
    """Return exp(x), which overflows to infinity."""
    clipped = x.at_most(_HIGHEST)
    return decay(clipped) * _polynomial((x - clipped).where(x > _HIGHEST), [1 / math.factorial(n) for n in range(9)])


def log_of_sum(x: Vector) -> Vector:
    """Return the natural logarithm of a normal, positive `x` below 1e38, or NaN for NaN."""
    c, integers = x.code, f"<{x.code.width} x i32>"
    bits = c.assign(f"bitcast {x * math.sqrt(2)} to {integers}")
    exponent = x.like(f"sitofp {integers} {c.assign(f'lshr {integers} {bits}, splat (i32 23)')} to {x.type}") - 127.0
    mantissa = x * c.power_of_two(-exponent)  # within a factor of sqrt(2) of 1
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return c.fma(exponent, math.log(2), ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)]))


def log(x: Vector) -> Vector:
    """Return the natural logarithm. Floats below the normal ones count as zero, as they do in XLA."""
    is_huge = x > 2.0**64
    result = log_of_sum((x * 2.0**-64).where(is_huge, x)) + x.code.vector(64 * math.log(2)).where(is_huge)
    result = x.code.vector(-math.inf).where(x.code.math("fabs", x) < 2.0**-126, result.where(x > 0.0, math.nan))
    return x.where(x.equals(math.inf), result)


def log_one_plus(x: Vector) -> Vector:
    """Return log(1 + x) for an `x` from 0 to 1e38, accurate near zero too: the ratio makes up for the sum's rounding."""
    total = x + 1.0
    return x.where(total.equals(1.0), log_of_sum(total) * (x / (total - 1.0)))


def sigmoid(x: Vector) -> Vector:
    small = decay(-x.code.math("fabs", x))
    return small.where(x < 0.0, 1.0) / (small + 1.0)


def exp_less_one(x: Vector) -> Vector:
    """Return exp(x) - 1, accurate near zero too, for an `x` of at most 88."""
    scale, q = _exp_parts(x.at_least(_LOWEST))
    return x.code.fma(scale, q, scale - 1.0)


def softplus(x: Vector) -> Vector:
    small = decay(-x.code.math("fabs", x))
    ratio = small / (small + 2.0)
    return x.code.fma(ratio, _polynomial(ratio * ratio, [2 / n for n in range(1, 14, 2)]), x.at_least(0.0))


def tanh(x: Vector) -> Vector:
    c = x.code
    less_one = exp_less_one((c.math("fabs", x) * 2.0).at_most(20.0))
    return c.math("copysign", less_one / (less_one + 2.0), x)


def _tail(x: Vector, scale: float) -> tuple[Vector, Vector]:
    """Return erfc(z) / 2 and exp(-z * z) for z = |x| * scale."""
    c = x.code
    t, bell = 1.0 / c.fma(c.math("fabs", x), _ERFC_P * scale, 1.0), decay(x * x * -(scale**2))
    return t * _polynomial(t, [term / 2 for term in _ERFC]) * bell, bell


def erf(x: Vector) -> Vector:
    c = x.code
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    far = c.math("copysign", c.fma(_tail(x, 1.0)[0], -2.0, 1.0), x)
    return (x * _polynomial(x * x, series)).where(c.math("fabs", x) < 0.5, far)


def _normal_distribution(x: Vector) -> tuple[Vector, Vector]:
    """Return the probability below `x`, and exp(-x * x / 2)."""
    tail, bell = _tail(x, math.sqrt(0.5))
    return tail.where(x < 0.0, 1.0 - tail), bell


def gelu(x: Vector) -> Vector:
    return x * _normal_distribution(x)[0]


def gelu_slope(x: Vector) -> Vector:
    below, bell = _normal_distribution(x)
    return x.code.fma(x * (2 * math.pi) ** -0.5, bell, below)


def gelu_tanh(x: Vector) -> Vector:
    return x * sigmoid(x * x.code.fma(x * x, _GELU_CUBIC, _GELU_LINEAR))


def gelu_tanh_slope(x: Vector) -> Vector:
    c = x.code
    gate = sigmoid(x * c.fma(x * x, _GELU_CUBIC, _GELU_LINEAR))
    return c.fma(x * gate * (1.0 - gate), c.fma(x * x, 3 * _GELU_CUBIC, _GELU_LINEAR), gate)


def swish(x: Vector) -> Vector:
    return x * sigmoid(x)


def swish_slope(x: Vector) -> Vector:
    gate = sigmoid(x)
    return x.code.fma(x * gate, 1.0 - gate, gate)
