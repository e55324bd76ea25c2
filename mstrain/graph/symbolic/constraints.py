"""What must hold of a graph's dynamic dimensions for it to run."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from mstrain.graph.symbolic import expressions
from mstrain.graph.symbolic.expressions import (
    Dim,
    Dims,
    Factor,
    FactorKind,
    SymbolicSize,
    factors_of,
    from_terms,
    is_unknown,
    lower_bound,
    substituted,
    terms_of,
    value_at,
)


class Constraints:
    """The equalities and bounds that the nodes so far demand. Later nodes may rely on them.

    Each `require` raises a ValueError if no sizes can meet it.
    """

    def __init__(self) -> None:
        self._solved: dict[Factor, Dim] = {}
        self._lower_bounds: dict[Dim, int] = {}
        self._one_is_zero: set[Dims] = set()
        self._unknowns: dict[Hashable, SymbolicSize] = {}
        self._numbers = itertools.count(1)

    def nested(self) -> "Constraints":
        """A copy for a branch or a loop's body, whose demands do not hold where it does not run."""
        inner = copy.copy(self)
        inner._solved, inner._lower_bounds = dict(self._solved), dict(self._lower_bounds)
        inner._one_is_zero, inner._unknowns = set(self._one_is_zero), dict(self._unknowns)
        return inner

    def unknown(self, key: Hashable = None) -> SymbolicSize:
        """A size of which nothing is known but that it is not negative. Equal keys give the same one."""
        if key is None:
            return expressions.symbol(f"?{next(self._numbers)}", FactorKind.UNKNOWN)
        if key not in self._unknowns:
            self._unknowns[key] = self.unknown()
        return self._unknowns[key]

    def simplified(self, dim: Dim) -> Dim:
        """`dim` without the factors that equalities have given in terms of others."""
        return substituted(dim, self._solved)

    def lower_bound(self, dim: Dim, least: int = 1) -> float:
        """A number that `dim` never falls below, if no dynamic dimension of an input is less than `least`."""
        if not isinstance(dim, SymbolicSize):
            return dim
        offset = dim.terms.get((), 0)
        return max(lower_bound(dim, least), self._lower_bounds.get(dim - offset, -math.inf) + offset)

    def maximum(self, *dims: Dim) -> Dim:
        return expressions.maximum(*dims, lowest=self.lower_bound)

    def minimum(self, *dims: Dim) -> Dim:
        return expressions.minimum(*dims, lowest=self.lower_bound)

    def require_at_least(self, dim: Dim, bound: int, subject: str = "a size") -> None:
        if -lower_bound(-dim) < bound:
            raise ValueError(f"expected {subject} of at least {bound}, got {dim}")
        if self.lower_bound(dim, least=0) < bound:
            offset = terms_of(dim).get((), 0)
            self._lower_bounds[dim - offset] = bound - offset

    def require_equal(self, first: Dim, second: Dim, subject: str = "sizes") -> Dim:
        """Returns the simpler of the two."""
        difference = _without_common_factors(self.simplified(first) - self.simplified(second))
        if lower_bound(difference) > 0 or lower_bound(-difference) > 0:
            raise ValueError(f"expected equal {subject}, got {first} and {second}")
        if difference != 0:
            self._one_is_zero.add((difference,))
            self._solve(difference)
        return min(map(self.simplified, (first, second)), key=lambda dim: len(factors_of(dim)))

    def _solve(self, zero: Dim) -> None:
        """Give a factor in terms of the others, if possible the one of which least is known."""
        lone = [monomial[0] for monomial, count in terms_of(zero).items() if len(monomial) == 1 and abs(count) == 1]
        lone.sort(key=lambda factor: (factor.kind == FactorKind.INPUT, factor.kind != FactorKind.UNKNOWN, factor))
        for factor in lone:
            value = from_terms({(factor,): 1}) - zero * terms_of(zero)[factor,]
            if factor in factors_of(value) or (factor.kind != FactorKind.UNKNOWN and is_unknown(value)):
                continue
            self._solved = {known: substituted(dim, {factor: value}) for known, dim in self._solved.items()}
            self._solved[factor] = value
            if not factor.operands:
                self.require_at_least(value, 0)
            return

    def broadcast(self, *shapes: Sequence[Dim]) -> Dims:
        """The shape that `shapes` must broadcast to."""
        rank = max(map(len, shapes))
        result = []
        for column in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)):
            size: Dim = 1
            for other in column:
                size = self._broadcast_pair(size, other, shapes)
            result.append(size)
        return tuple(result)

    def _broadcast_pair(self, first: Dim, second: Dim, shapes: Sequence[Sequence[Dim]]) -> Dim:
        if first == second or 1 in (first, second):
            return first if second == 1 else second
        if all(isinstance(dim, int) or self.lower_bound(dim) > 1 for dim in (first, second)):
            return self.require_equal(first, second, f"sizes to broadcast {', '.join(map(str, shapes))}")
        self._one_is_zero.add((first - second, first - 1, second - 1))
        return expressions.broadcast(first, second)

    def refute(self, sizes: Mapping[str, int]) -> bool:
        """Whether the graph cannot run with these `sizes` for some of its dynamic dimensions."""
        for dim, bound in self._lower_bounds.items():
            if (value := value_at(dim, sizes)) is not None and value < bound:
                return True
        return any(all(value_at(dim, sizes) for dim in options) for options in self._one_is_zero)


def _without_common_factors(zero: Dim) -> Dim:
    """A simpler expression that is zero for the same sizes, if no input is empty."""
    terms = terms_of(zero)
    if len(terms) < 2:
        return zero
    first, *others = map(Counter, terms)
    for other in others:
        first &= other
    shared = tuple(sorted(factor for factor in first.elements() if lower_bound(from_terms({(factor,): 1})) > 0))
    return expressions.exact_quotient(zero, from_terms({shared: math.gcd(*terms.values())})) or zero
