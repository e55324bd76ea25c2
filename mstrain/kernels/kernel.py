"""Declaring a kernel, and calling it from a JAX function."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from mstrain.kernels.codegen.code import Buffer
from mstrain.kernels.runtime.bridge import kernel_call
from mstrain.kernels.runtime.description import Body, Description, Phase
from mstrain.kernels.target import Target

_TASK_WORK = 4096  # vector operations that outweigh handing a task to another thread
_TASKS_PER_THREAD = 4
_LONG_WORK, _MOST_TASKS = 1 << 22, 64


class Kernel(Description):
    """A kernel for fixed shapes. Declare its buffers and phases, then call `run` inside a JAX function.

    All buffers are dense and row-major, with four-byte elements. No code is written until JAX lowers the call.
    """

    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name, target)
        self._operands: list[Any] = []

    def input(self, array: Any) -> Buffer:
        """Declare an array that the kernel reads."""
        if array.dtype.itemsize != 4:
            raise TypeError(f"kernel {self.name}: expected four-byte elements, got {array.dtype}.")
        self._operands.append(array)
        self.inputs.append(jax.ShapeDtypeStruct(array.shape, array.dtype))
        return Buffer("input", len(self.inputs) - 1)

    def read(self, array: Any) -> Buffer:
        """Like `input`, but an array that was declared before keeps its buffer."""
        known = (index for index, operand in enumerate(self._operands) if operand is array)
        return self.input(array) if (index := next(known, None)) is None else Buffer("input", index)

    def output(
        self,
        shape: Sequence[int],
        dtype: Any = np.float32,
        *,
        overwrites: Buffer | None = None,
        may_reuse: Buffer | None = None,
    ) -> Buffer:
        """Declare a result.

        Args:
            shape: Its shape.
            dtype: Its four-byte type.
            overwrites: An input of the same type whose memory and contents the result starts with. The input is
                copied first if anything else still needs it.
            may_reuse: An input of the same size whose memory the result may take, if that comes for free. The
                kernel must be right either way: it reads each element before it writes that place.
        """
        if overwrites:
            self.overwrites[len(self.outputs)] = overwrites.index
        if may_reuse and may_reuse.kind == "input":
            self.reuses[len(self.outputs)] = may_reuse.index
        self.outputs.append(jax.ShapeDtypeStruct(tuple(shape), dtype))
        return Buffer("output", len(self.outputs) - 1)

    def scratch(self, *shape: int) -> Buffer:
        """Declare floats that all tasks and phases of one call share. They start undefined."""
        self.scratch_sizes.append(4 * math.prod(shape))
        return Buffer("scratch", len(self.scratch_sizes) - 1)

    def local(self, *shape: int) -> Buffer:
        """Declare floats of which each thread has its own. They are undefined at the start of each task."""
        self.local_sizes.append(4 * math.prod(shape))
        return Buffer("local", len(self.local_sizes) - 1)

    def task_count(self, units: int, work: float, per_thread: int = _TASKS_PER_THREAD) -> int:
        """Choose how many tasks share `units` indivisible pieces that take `work` vector operations in all."""
        threads = self.target.threads
        most = per_thread * threads if threads > 1 else 1
        if per_thread == _TASKS_PER_THREAD:  # short tasks keep their sums short, and so accurate
            most = max(most, min(_MOST_TASKS, int(work // _LONG_WORK)))
        tasks = min(units, int(work // _TASK_WORK), most)
        return max(1, tasks - tasks % threads if tasks > threads else tasks)

    def phase(self, tasks: int = 1) -> Callable[[Body], None]:
        """Add the decorated `body(code, task)` as the next phase. A single task stays on the calling thread.

        To keep results the same from run to run, a task writes only places that belong to its number; a later phase
        adds up partial sums in order. The body is called late, so it must not depend on a loop's variable.
        """
        return lambda body: self.phases.append(Phase(tasks, body))

    def run(self) -> list[jax.Array]:
        """Call the kernel on its inputs and return its outputs, in the order of their declaration."""
        operands, self._operands = self._operands, []
        return kernel_call.bind(*map(jax.numpy.asarray, operands), kernel=self)
