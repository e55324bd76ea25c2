"""Running totals of vectors."""

import math
from collections.abc import Callable
from typing import Any

from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Variable

_MOST_IN_FLOAT32 = 256  # terms. Equal ones, as a flat background gives, all round the same way


class Sum:
    """A sum of about `terms` vectors. A long one is kept in float64."""

    def __init__(self, c: Code, terms: int) -> None:
        self.c, self._is_wide = c, terms > _MOST_IN_FLOAT32
        self._total = Variable(c.vector(0.0).widened() if self._is_wide else c.vector(0.0))

    def add(self, value: Vector, lanes: int | None = None) -> None:
        """Add a vector, or only its first `lanes` floats."""
        value = value.only(lanes or self.c.width)
        self._total.value += value.widened() if self._is_wide else value

    def by_lane(self) -> Vector:
        """Return each lane's sum."""
        return self._total.value.narrowed() if self._is_wide else self._total.value

    def overall(self) -> Vector:
        """Return the sum of all lanes, in every lane."""
        return self.c.sum_lanes(self.by_lane())


class Fold:
    """Vectors combined lane by lane. `neutral` is the number that changes no result."""

    def __init__(self, c: Code, combine: Callable[[Any, Any], Any], neutral: float) -> None:
        self.c, self._combine, self._neutral = c, combine, c.constant(neutral)
        self._total = Variable(self._neutral)

    def add(self, value: Any, lanes: int | None = None) -> None:
        """Take in a vector, or only its first `lanes` elements."""
        if lanes is not None and lanes < self.c.width:
            value = self.c.select(self.c.first_lanes(lanes), value, self._neutral)
        self._total.value = self._combine(self._total.value, value)

    def by_lane(self) -> Any:
        """Return each lane's result."""
        return self._total.value

    def overall(self) -> Any:
        """Return the result of all lanes, in every lane."""
        return self.c.fold_lanes(self._total.value, self._combine)


class Maximum(Fold):
    """The largest float of some vectors. A NaN may be passed over."""

    def __init__(self, c: Code) -> None:
        super().__init__(c, Vector.at_least, -math.inf)
