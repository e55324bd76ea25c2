"""Functions of one number in a normal form, by which two spellings are proven equal.

Between two kinks each comparison has one outcome. There a function is a polynomial in its argument and in atoms, which
are exponentials, logarithms, error functions and reciprocals of other such polynomials.
"""

import itertools
import math
from collections.abc import Callable, Iterable

from mstrain.graph.symbolic import UndecidedError

_TOLERANCE = 1e-5
"""Coefficients are equal within this share, since sources round theirs."""
_MOST_TERMS, _HIGHEST_DEGREE = 16, 6


def _sum(a: float, b: float) -> float:
    return 0.0 if math.isclose(a, -b, rel_tol=_TOLERANCE) else a + b


class Polynomial:
    """`terms` has the coefficient of each product of atoms, which are known by their numbers."""

    def __init__(self, terms: Iterable[tuple[tuple[int, ...], float]]) -> None:
        sums: dict[tuple[int, ...], float] = {}
        for atoms, coefficient in terms:
            sums[atoms] = _sum(sums.get(atoms, 0.0), coefficient)
        self.terms = {atoms: coefficient for atoms, coefficient in sums.items() if coefficient}
        if len(self.terms) > _MOST_TERMS or any(len(atoms) > _HIGHEST_DEGREE for atoms in self.terms):
            raise UndecidedError("the polynomial is too long")
        if not all(map(math.isfinite, self.terms.values())):
            raise UndecidedError("a coefficient overflows")

    @classmethod
    def of(cls, value: "Polynomial | float") -> "Polynomial":
        return value if isinstance(value, Polynomial) else cls([((), value)])

    @property
    def number(self) -> float | None:
        return None if any(self.terms) else self.terms.get((), 0.0)

    @property
    def rises(self) -> bool:
        """Whether its leading coefficient is positive."""
        return self.terms[max(self.terms)] > 0

    def equals(self, other: "Polynomial") -> bool:
        return not (self - other).terms

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        pairs = itertools.product(self.terms.items(), Polynomial.of(other).terms.items())
        return Polynomial((tuple(sorted(left + right)), a * b) for (left, a), (right, b) in pairs)

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __sub__(self, other: "Polynomial | float") -> "Polynomial":
        return self + -other


def reciprocal(x: float) -> float:
    return 1 / x


class Piece:
    """The functions of `x`, which is atom 0, on an open interval or at one point."""

    def __init__(self, low: float, high: float) -> None:
        self.x = Polynomial.of(low) if low == high else Polynomial([((0,), 1.0)])
        self._atoms: list[tuple[Callable[[float], float], Polynomial]] = [(float, self.x)]
        self._interval = low, high

    def call(self, function: Callable[[float], float], argument: Polynomial) -> Polynomial:
        if argument.number is not None:
            return Polynomial.of(function(argument.number))
        # Of two atoms that mirror each other, only one is used.
        if function is math.erf and not argument.rises:
            return -self.call(function, -argument)
        if function is reciprocal and (exponent := self._exponent(argument - 1)) and exponent.rises:
            return -self.call(function, self.call(math.exp, -exponent) + 1) + 1
        for index, (known_function, known_argument) in enumerate(self._atoms):
            if function is known_function and argument.equals(known_argument):
                return Polynomial([((index,), 1.0)])
        self._atoms.append((function, argument))
        return self.call(function, argument)

    def quotient(self, a: Polynomial, b: Polynomial) -> Polynomial:
        """For an exponential `a`, the form of `a / (a + c)` is `1 - c / (a + c)`."""
        inverse = self.call(reciprocal, b)
        return (a - b) * inverse + 1 if self._exponent(a) and (a - b).number else a * inverse

    def _exponent(self, value: Polynomial) -> Polynomial | None:
        """The polynomial of which `value` is the exponential, if any."""
        for index, (function, argument) in enumerate(self._atoms):
            if function is math.exp and value.terms == {(index,): 1}:
                return argument
        return None

    def sign(self, value: Polynomial) -> int:
        """Raises an `UndecidedError` unless it is the same on the whole piece."""
        ends = self._ends(value)
        if min(ends) < 0 < max(ends):
            raise UndecidedError("the function has another kink")
        return (max(ends) > 0) - (min(ends) < 0)

    def maximum(self, a: Polynomial | float, b: Polynomial | float) -> Polynomial:
        return Polynomial.of(a if self.sign(Polynomial.of(a) - b) > 0 else b)

    def minimum(self, a: Polynomial | float, b: Polynomial | float) -> Polynomial:
        return -self.maximum(-a, -b)

    def _ends(self, value: Polynomial) -> list[float]:
        """The limits at the ends of the piece, of a value that is constant or strictly monotonic."""
        offset = value.terms.get((), 0.0)
        match [(atoms, slope) for atoms, slope in value.terms.items() if atoms]:
            case []:
                return [offset]
            case [((0,), slope)]:
                return [_sum(slope * end, offset) for end in self._interval]
            case [((index,), slope)] if self._atoms[index][0] is math.exp:
                return [_sum(slope * math.exp(end), offset) for end in self._ends(self._atoms[index][1])]
        raise UndecidedError("the function may not be monotonic")
