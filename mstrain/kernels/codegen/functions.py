"""Transcendental functions on vectors, good to about 2e-7. NaN passes through each."""

import math
from collections.abc import Sequence

from mstrain.kernels.codegen.code import Vector

_LN2_HIGH = 0.693359375  # has few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOWEST, _HIGHEST = -88.0, 88.3  # the exponents round to -127, which stands for zero, and to 127
# Abramowitz and Stegun 7.1.26: erfc(z) = t * P(t) * exp(-z * z), where t = 1 / (1 + p * z).
_ERFC_P, _ERFC = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _polynomial(x: Vector, coefficients: Sequence[Vector | float]) -> Vector:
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


def exp_of_non_positive(x: Vector) -> Vector:
    """Return exp(x) for an `x` that is not positive. Results below the normal floats are zero."""
    scale, q = _exp_parts(x.at_least(_LOWEST))
    return x.code.fma(scale, q, scale)


def exp(x: Vector) -> Vector:
    """Return exp(x), which overflows to infinity."""
    clipped = x.at_most(_HIGHEST)
    excess = (x - clipped).where(x > _HIGHEST)
    return exp_of_non_positive(clipped) * _polynomial(excess, [1 / math.factorial(n) for n in range(9)])


def log_of_normal(x: Vector) -> Vector:
    """Return the natural logarithm of a normal, positive `x` below 1e38, or NaN for NaN."""
    c = x.code
    exponent = ((x * math.sqrt(2)).bits() >> 23).to_floats() - 127.0
    mantissa = x * c.power_of_two(-exponent)  # within a factor of sqrt(2) of 1
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    return c.fma(exponent, math.log(2), ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)]))


def log(x: Vector) -> Vector:
    """Return the natural logarithm. Floats below the normal ones count as zero, as they do in XLA."""
    is_huge = x > 2.0**64
    result = log_of_normal((x * 2.0**-64).where(is_huge, x)) + x.code.vector(64 * math.log(2)).where(is_huge)
    result = x.code.vector(-math.inf).where(x.code.math("fabs", x) < 2.0**-126, result.where(x > 0.0, math.nan))
    return x.where(x.equals(math.inf), result)


def log1p(x: Vector) -> Vector:
    """Return log(1 + x), accurate near zero too: the ratio makes up for the sum's rounding."""
    total = x + 1.0
    return x.where(total.equals(1.0) | x.equals(math.inf), log(total) * (x / (total - 1.0)))


def log1p_of_fraction(x: Vector) -> Vector:
    """Return log(1 + x) for an `x` from 0 to 1."""
    ratio = x / (x + 2.0)
    return ratio * _polynomial(ratio * ratio, [2 / n for n in range(1, 14, 2)])


def sigmoid(x: Vector) -> Vector:
    small = exp_of_non_positive(-x.code.math("fabs", x))
    return small.where(x < 0.0, 1.0) / (small + 1.0)


def expm1_of_non_positive(x: Vector) -> Vector:
    """Return exp(x) - 1, accurate near zero too. It also holds for a positive `x` of at most 88."""
    scale, q = _exp_parts(x.at_least(_LOWEST))
    return x.code.fma(scale, q, scale - 1.0)


def expm1(x: Vector) -> Vector:
    return exp(x).where(x > 20.0, expm1_of_non_positive(x.at_most(20.0)))


def tanh(x: Vector) -> Vector:
    c = x.code
    less_one = expm1_of_non_positive((c.math("fabs", x) * 2.0).at_most(20.0))
    return c.math("copysign", less_one / (less_one + 2.0), x)


def _erfc_of_magnitude(x: Vector, gaussian: Vector, scale: Vector | float, gain: Vector | float) -> Vector:
    """Return gain * erfc(|z|) for z = scale * x, given exp(-z * z). LLVM folds both factors into the coefficients."""
    t = 1.0 / x.code.fma(x.code.math("fabs", x), scale * _ERFC_P, 1.0)
    return t * _polynomial(t, [gain * coefficient for coefficient in _ERFC]) * gaussian


def erf(x: Vector) -> Vector:
    c = x.code
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    far = c.math("copysign", 1.0 - _erfc_of_magnitude(x, exp_of_non_positive(-(x * x)), 1.0, 1.0), x)
    return (x * _polynomial(x * x, series)).where(c.math("fabs", x) < 0.5, far)


def one_plus_erf(x: Vector, gaussian: Vector, scale: Vector, gain: Vector) -> Vector:
    """Return gain * (1 + erf(z)) for z = scale * x, given exp(-z * z). `scale` is positive."""
    tail = _erfc_of_magnitude(x, gaussian, scale, gain)
    return tail.where(x < 0.0, gain * 2.0 - tail)
