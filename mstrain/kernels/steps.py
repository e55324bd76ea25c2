"""Elementwise work that rides along with a kernel: on an operand as it is read, or on the result as it is written.

Tensors are seen as [rows, channels]. A step changes the running value, stores it, or adds it to per-channel sums.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple

from mstrain.kernels.codegen.activations import ACTIVATIONS


class Do(StrEnum):
    """What a step does to the value v. Operands in capitals are tensors like v; the others have one float a channel."""

    BIAS = auto()  # (b): v + b
    SCALE = auto()  # (a): v * a
    AFFINE = auto()  # (a, b): v * a + b
    ADD = auto()  # (T): v + T
    MULTIPLY = auto()  # (T): v * T
    ADD_SCALED = auto()  # (T, a): v + T * a
    ACTIVATE = auto()  # (): f(v)
    SLOPE = auto()  # (T) or (T, a, b): the gradient of f for dy = v, at T or at T * a + b
    STORE = auto()  # (): gives v
    SUM = auto()  # (): gives the sum of v
    MOMENTS = auto()  # (): gives the mean and the biased variance of v
    CENTRED_SUMS = auto()  # (T, m): gives the sums of v and of v * (T - m)


RESULT_COUNTS = {Do.STORE: 1, Do.SUM: 1, Do.MOMENTS: 2, Do.CENTRED_SUMS: 2}
READS_TENSOR = (Do.ADD, Do.MULTIPLY, Do.ADD_SCALED, Do.SLOPE, Do.CENTRED_SUMS)
SUMS = (Do.SUM, Do.MOMENTS, Do.CENTRED_SUMS)


@dataclass(frozen=True)
class Step:
    """One step. Its operands are names in a graph, arrays in an op, and buffers in a kernel.

    Attributes:
        activation: (kind, alpha, beta), for ACTIVATE and SLOPE.
    """

    do: Do
    operands: tuple[Any, ...] = ()
    activation: tuple[str, float, float] = ("", 0.0, 0.0)

    def map(self, function: Callable[[Any], Any]) -> "Step":
        """Return the step with `function` applied to each operand."""
        return replace(self, operands=tuple(map(function, self.operands)))

    @property
    def uses_channels(self) -> bool:
        """Whether it matters which channel an element belongs to."""
        return self.do in SUMS or len(self.operands) > (self.do in READS_TENSOR)

    @property
    def cost(self) -> int:
        """Vector operations for each vector, roughly."""
        return ACTIVATIONS[self.activation[0]].cost if self.activation[0] else 2


STORE = (Step(Do.STORE),)


class Source(NamedTuple):
    """An operand that is computed as it is read: `steps`, which give no results, applied to `tensor`."""

    tensor: Any
    steps: tuple[Step, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def map(self, function: Callable[[Any], Any]) -> "Source":
        """Return the source with `function` applied to each tensor and operand."""
        return Source(function(self.tensor), tuple(step.map(function) for step in self.steps))
