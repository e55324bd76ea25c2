"""Finding out which kernels a function runs, without writing any code."""

import contextvars
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mstrain.graph import TensorType
from mstrain.kernels.runtime.description import Description
from mstrain.kernels.tensor import Tensor


class TracedKernel(NamedTuple):
    """A kernel, with the slots of its inputs and outputs."""

    kernel: Description
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Trace:
    """The kernels that a function ran, in order.

    Attributes:
        types: The type of each slot. The first are the function's arguments.
        results: What the function returned.
    """

    def __init__(self) -> None:
        self.kernels: list[TracedKernel] = []
        self.types: list[TensorType] = []
        self.results: Sequence[Tensor] = ()

    def tensor(self, kind: TensorType) -> Tensor:
        """Return a tensor in a new slot."""
        self.types.append(kind)
        return Tensor(*kind, len(self.types) - 1)

    def add(self, kernel: Description, operands: Sequence[Tensor]) -> list[Tensor]:
        """Append a kernel, and return its outputs."""
        outputs = [self.tensor(kind) for kind in kernel.outputs]
        self.kernels.append(TracedKernel(kernel, _slots(operands), _slots(outputs)))
        return outputs


def _slots(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(tensor.slot for tensor in tensors)


active_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("active_trace", default=None)


def trace(function: Callable[..., Sequence[Tensor]], types: Sequence[TensorType]) -> Trace:
    """Call `function` on tensors of the given types."""
    recorded = Trace()
    token = active_trace.set(recorded)
    try:
        recorded.results = function(*map(recorded.tensor, types))
    finally:
        active_trace.reset(token)
    return recorded
