"""Integer expressions in a normal form, so that sizes which compare equal are equal for every input.

An expression is a polynomial. Its factors are symbols, or quotients, maxima and broadcasts of other expressions.
Expressions that compare unequal may still be equal for some inputs, or even for all.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import Any, TypeAlias

from mstrain.errors import ModelError

_MOST_TERMS = 256
_PROOF_DEPTH = 6


class UndecidedError(ModelError):
    """The answer cannot be given for all sizes at once. Where no caller can do without it, that refuses the model."""


class FactorKind(Enum):
    INPUT = auto()
    """A dynamic dimension of an input."""
    UNKNOWN = auto()
    """A size that no expression describes, such as one that depends on which branch runs."""
    QUOTIENT = auto()
    MAXIMUM = auto()
    BROADCAST = auto()


class Factor(str):
    """A factor of a term. It is its own text, which makes it quick to compare and to sort."""

    kind: FactorKind
    operands: tuple["Dim", ...]

    def __new__(cls, text: str, kind: FactorKind = FactorKind.INPUT, operands: tuple["Dim", ...] = ()) -> "Factor":
        factor = super().__new__(cls, text)
        factor.kind, factor.operands = kind, operands
        return factor


Monomial = tuple[Factor, ...]
Terms = Mapping[Monomial, int]


class SymbolicSize:
    """An integer that depends on dynamic dimensions. It takes `+`, `-`, `*`, `//` and `%`, and has no order."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolicSize) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: "Dim") -> "Dim":
        total = defaultdict(int, self.terms)
        for monomial, coefficient in terms_of(other).items():
            total[monomial] += coefficient
        return from_terms(total)

    def __mul__(self, other: "Dim") -> "Dim":
        others = terms_of(other)
        if len(self.terms) * len(others) > _MOST_TERMS:
            raise UndecidedError("a product of sizes has too many terms")
        product: dict[Monomial, int] = defaultdict(int)
        for left, first in self.terms.items():
            for right, second in others.items():
                product[tuple(sorted(left + right))] += first * second
        return from_terms(product)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: int) -> "Dim":
        return -self + other

    def __floordiv__(self, other: "Dim") -> "Dim":
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> "Dim":
        return _quotient(other, self)

    def __mod__(self, other: "Dim") -> "Dim":
        return self - other * (self // other)

    def __rmod__(self, other: int) -> "Dim":
        return other - self * (other // self)

    @functools.cached_property
    def factors(self) -> frozenset[Factor]:
        """All its factors, with those inside other factors."""
        own = {factor for monomial in self.terms for factor in monomial}
        return frozenset(own).union(*(factors_of(operand) for factor in own for operand in factor.operands))

    @functools.cached_property
    def _text(self) -> str:
        parts = []
        for monomial, coefficient in sorted(self.terms.items(), key=lambda term: (-len(term[0]), term[0])):
            number = [] if monomial and abs(coefficient) == 1 else [str(abs(coefficient))]
            parts += ["-" if coefficient < 0 else "+", "*".join([*number, *monomial])]
        return parts[0].removeprefix("+") + " ".join(parts[1:])

    def __repr__(self) -> str:
        return self._text


Dim: TypeAlias = int | SymbolicSize
Dims = tuple[Dim, ...]


def is_static(*dims: Any) -> bool:
    return not any(isinstance(dim, SymbolicSize) for dim in dims)


def terms_of(dim: Dim) -> Terms:
    if isinstance(dim, SymbolicSize):
        return dim.terms
    return {(): dim.__index__()} if dim else {}


def factors_of(dim: Dim) -> frozenset[Factor]:
    return dim.factors if isinstance(dim, SymbolicSize) else frozenset()


def is_unknown(dim: Dim) -> bool:
    """Whether `dim` depends on more than the sizes of the inputs."""
    return any(factor.kind == FactorKind.UNKNOWN for factor in factors_of(dim))


def from_terms(terms: Terms) -> Dim:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return SymbolicSize(kept) if any(kept) else kept.get((), 0)


def symbol(name: str, kind: FactorKind = FactorKind.INPUT) -> SymbolicSize:
    return SymbolicSize({(Factor(name, kind),): 1})


def _applied(function: str, kind: FactorKind, operands: Iterable[Dim]) -> SymbolicSize:
    given = tuple(operands)
    return SymbolicSize({(Factor(f"{function}({', '.join(map(str, given))})", kind, given),): 1})


def _operands(dim: Dim, kind: FactorKind) -> Dims:
    """The operands of an expression that is one factor of that kind, or else the expression itself."""
    match list(terms_of(dim).items()):
        case [((factor,), 1)] if factor.kind == kind:
            return factor.operands
    return (dim,)


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial that gives `dividend` when it is multiplied by `divisor`, if there is one."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(terms_of(dim).items(), key=lambda term: (len(term[0]), term[0][::-1]))

    if divisor == 0:
        return None
    (below, scale), quotient = leading(divisor), from_terms({})
    while dividend != 0:
        above, coefficient = leading(dividend)
        rest = list(above)
        for factor in below:
            if factor not in rest:
                return None
            rest.remove(factor)
        if coefficient % scale:
            return None
        step = from_terms({tuple(rest): coefficient // scale})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _quotient(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, SymbolicSize):
        exact = exact_quotient(dividend, divisor)
        return _applied("floordiv", FactorKind.QUOTIENT, (dividend, divisor)) if exact is None else exact
    if divisor < 0:
        return -dividend // -divisor
    terms = terms_of(dividend)
    whole = from_terms({monomial: coefficient // divisor for monomial, coefficient in terms.items()})
    rest = {monomial: coefficient % divisor for monomial, coefficient in terms.items() if coefficient % divisor}
    if not any(rest):
        return whole
    common = math.gcd(divisor, *(coefficient for monomial, coefficient in rest.items() if monomial))
    rest, divisor = {monomial: coefficient // common for monomial, coefficient in rest.items()}, divisor // common
    dividend = from_terms(rest)
    for monomial, coefficient in rest.items():
        # (a // b + c) // d is (a + b * c) // (b * d), which keeps the sizes of a deep network short.
        match _operands(from_terms({monomial: coefficient}), FactorKind.QUOTIENT):
            case (inner, int(first)):
                return whole + (inner + first * (dividend - from_terms({monomial: 1}))) // (first * divisor)
    result = _applied("floordiv", FactorKind.QUOTIENT, (dividend, divisor))
    low, high = _interval(result, 0)
    return whole + (int(low) if low == high else result)


def ceil_div(dividend: Dim, divisor: int) -> Dim:
    return (dividend + divisor - 1) // divisor


def lower_bound(dim: Dim, least: int = 1) -> float:
    """A number that `dim` never falls below, if no dynamic dimension of an input is less than `least`."""
    return _lower_bound(dim, least, _PROOF_DEPTH)


@functools.lru_cache(maxsize=4096)
def _lower_bound(dim: Dim, least: int, depth: int) -> float:
    """Intervals miss that `n - n // 2` is not negative, so the outermost factor is also replaced by its operands."""
    bound = _interval(dim, least)[0]
    lone = [monomial[0] for monomial in terms_of(dim) if len(monomial) == 1 and monomial[0].operands]
    if not lone or not depth:
        return bound
    factor = max(lone, key=lambda factor: (len(factor), factor))
    coefficient = terms_of(dim)[factor,]
    rest = dim - from_terms({(factor,): coefficient})
    match factor.kind, factor.operands:
        case FactorKind.QUOTIENT, (dividend, int(divisor)):
            nearest = dividend - (divisor - 1) if coefficient > 0 else dividend
            scaled = _lower_bound(rest * divisor + nearest * coefficient, least, depth - 1)
            return bound if math.isinf(scaled) else max(bound, -(-scaled // divisor))
        case FactorKind.MAXIMUM, operands:
            bounds = [_lower_bound(rest + operand * coefficient, least, depth - 1) for operand in operands]
            return max(bound, max(bounds) if coefficient > 0 else min(bounds))
    return bound


def _interval(dim: Dim, least: int) -> tuple[float, float]:
    low: float = 0
    high: float = 0
    for monomial, coefficient in terms_of(dim).items():
        ends: list[float] = [coefficient]
        for factor in monomial:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in _factor_interval(factor, least)]
        low, high = low + min(ends), high + max(ends)
    return low, high


@functools.lru_cache(maxsize=4096)
def _factor_interval(factor: Factor, least: int) -> tuple[float, float]:
    if not factor.operands:
        return least if factor.kind == FactorKind.INPUT else 0, math.inf
    lows = [lower_bound(operand, least) for operand in factor.operands]
    highs = [-lower_bound(-operand, least) for operand in factor.operands]
    if factor.kind == FactorKind.MAXIMUM:
        return max(lows), max(highs)
    if factor.kind == FactorKind.BROADCAST:
        return max(min(lows), 0), max(highs)
    if isinstance(divisor := factor.operands[1], int):
        low, high = (end if math.isinf(end) else end // divisor for end in (lows[0], highs[0]))
        return low, high
    return (0, highs[0]) if min(lows) >= 0 else (-math.inf, math.inf)


def maximum(*dims: Dim, lowest: Callable[[Dim], float] = lower_bound) -> Dim:
    """The largest of `dims`, without those that the bounds from `lowest` show never to be the only largest."""
    kept: list[Dim] = []
    for dim in (operand for given in dims for operand in _operands(given, FactorKind.MAXIMUM)):
        if not any(lowest(other - dim) >= 0 for other in kept):
            kept = [*(other for other in kept if lowest(dim - other) < 0), dim]
    return kept[0] if len(kept) == 1 else _applied("max", FactorKind.MAXIMUM, sorted(kept, key=str))


def minimum(*dims: Dim, lowest: Callable[[Dim], float] = lower_bound) -> Dim:
    return -maximum(*(-dim for dim in dims), lowest=lowest)


def broadcast(*dims: Dim) -> Dim:
    """The size that `dims` broadcast to, given that they do."""
    others = {operand for dim in dims for operand in _operands(dim, FactorKind.BROADCAST)} - {1}
    fixed = [dim for dim in others if isinstance(dim, int)]
    if fixed or len(others) < 2:
        return next(iter(fixed or others), 1)
    if all(lower_bound(dim) >= 1 for dim in others):
        return maximum(*sorted(others, key=str))
    return _applied("broadcast", FactorKind.BROADCAST, sorted(others, key=str))


def substituted(dim: Dim, values: Mapping[Any, Dim]) -> Dim:
    """`dim` with `values` in place of the factors that they are for."""
    if not isinstance(dim, SymbolicSize) or dim.factors.isdisjoint(values):
        return dim

    def replaced(factor: Factor) -> Dim:
        if factor in values:
            return values[factor]
        operands = tuple(substituted(operand, values) for operand in factor.operands)
        if operands == factor.operands:
            return from_terms({(factor,): 1})
        if factor.kind == FactorKind.QUOTIENT:
            return operands[0] // operands[1] if operands[1] != 0 else 0
        if factor.kind == FactorKind.MAXIMUM:
            return maximum(*operands, lowest=functools.partial(lower_bound, least=0))
        return broadcast(*operands)

    return sum(math.prod(map(replaced, monomial), start=coefficient) for monomial, coefficient in dim.terms.items())


def value_at(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    """The value of `dim` where the dynamic dimensions have the given `sizes`. None if it depends on anything else."""
    value = substituted(dim, sizes)
    return value if isinstance(value, int) else None
