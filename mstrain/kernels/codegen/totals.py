"""Running totals of vectors."""

import math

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


class Maximum:
    """The largest float of some vectors. A NaN may be passed over."""

    def __init__(self, c: Code) -> None:
        self.c, self._highest = c, Variable(c.vector(-math.inf))

    def add(self, value: Vector, lanes: int) -> None:
        """Take in the first `lanes` floats of a vector."""
        self._highest.value = self._highest.value.at_least(value.only(lanes, -math.inf))

    def overall(self) -> Vector:
        """Return the largest, in every lane."""
        return self.c.max_lanes(self._highest.value)
