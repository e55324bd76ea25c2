"""A kernel as the runtime sees it: buffers, and phases of parallel tasks that run one after another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mstrain.graph import TensorType
from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Int
from mstrain.kernels.target import Target

Body = Callable[[Code, Int], None]


@dataclass(frozen=True)
class Phase:
    """Tasks that may run in any order and at the same time; `body(code, task)` writes the code of one.

    Attributes:
        round: If the body is run several times in a row, which time this is. It gets that as a third argument.
    """

    tasks: int
    body: Callable[..., None]
    round: int | None = None

    def generate(self, target: Target) -> Code:
        """Write the phase's routine."""
        code = Code(target)
        self.body(code, code.task, *(() if self.round is None else [code.parameter(self.round)]))
        return code


class Description:
    """What a `Kernel` has declared.

    Attributes:
        scratch_sizes: Bytes of each buffer that the tasks share.
        local_sizes: Bytes of each buffer that a thread has to itself.
        overwrites: For each output that starts as an input, the number of that input.
        reuses: For each output that may take an input's memory, the number of that input.
        packing: If it reads a `PackedWeight`, the `Packing` that this must have.
    """

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target = name, target
        self.phases: list[Phase] = []
        self.inputs: list[TensorType] = []
        self.outputs: list[TensorType] = []
        self.scratch_sizes: list[int] = []
        self.local_sizes: list[int] = []
        self.overwrites: dict[int, int] = {}
        self.reuses: dict[int, int] = {}
        self.packing: Any = None

    def __repr__(self) -> str:
        return f"{self.name}{[list(value.shape) for value in self.inputs]}"
