"""Declaring a kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mstrain.graph import TensorType
from mstrain.kernels.codegen.code import ELEMENT_TYPES, Buffer, Code
from mstrain.kernels.codegen.ir import Int
from mstrain.kernels.runtime.description import Body, Description, Phase
from mstrain.kernels.runtime.program import run_alone
from mstrain.kernels.target import Target
from mstrain.kernels.tracing import active_trace

_TASK_WORK = 4096  # vector operations that outweigh handing a task to another thread
_TASKS_PER_THREAD, _SPARE_TASK_WORK = 4, 1 << 16
_LONG_WORK, _MOST_TASKS = 1 << 22, 64


class Kernel(Description):
    """A kernel for fixed shapes. Declare its buffers and phases, then call `run`.

    All buffers are dense and row-major, with elements of one type. No code is written until a step is compiled.
    """

    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name, target)
        self._operands: list[Any] = []
        self._buffers: dict[int, Buffer] = {}

    def input(self, tensor: Any) -> Buffer:
        """Declare a tensor that the kernel reads."""
        buffer = self._buffer("input", len(self.inputs), tensor.dtype)
        self._operands.append(tensor)
        self.inputs.append(TensorType.of(tensor))
        self._buffers.setdefault(id(tensor), buffer)
        return buffer

    def read(self, tensor: Any) -> Buffer:
        """Like `input`, but a tensor that was declared before keeps its buffer."""
        return self._buffers.get(id(tensor)) or self.input(tensor)

    def output(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = np.float32,
        *,
        overwrites: Buffer | None = None,
        may_reuse: Buffer | None = None,
    ) -> Buffer:
        """Declare a result.

        Args:
            shape: Its shape.
            dtype: Its element type.
            overwrites: An input of the same type whose memory and contents the result starts with. The input is
                copied first if anything else still needs it.
            may_reuse: An input of the same size whose memory the result may take, if that comes for free. The
                kernel must be right either way: it reads each element before it writes that place.
        """
        if overwrites:
            self.overwrites[len(self.outputs)] = overwrites.index
        if may_reuse and may_reuse.kind == "input" and may_reuse.dtype == dtype:
            self.reuses[len(self.outputs)] = may_reuse.index
        self.outputs.append(TensorType(tuple(shape), np.dtype(dtype)))
        return self._buffer("output", len(self.outputs) - 1, dtype)

    def scratch(self, *shape: int, dtype: DTypeLike = np.float32) -> Buffer:
        """Declare elements that all tasks and phases of one call share. They start undefined."""
        self.scratch_sizes.append(np.dtype(dtype).itemsize * math.prod(shape))
        return self._buffer("scratch", len(self.scratch_sizes) - 1, dtype)

    def local(self, *shape: int, dtype: DTypeLike = np.float32) -> Buffer:
        """Declare elements of which each thread has its own. They are undefined at the start of each task."""
        self.local_sizes.append(np.dtype(dtype).itemsize * math.prod(shape))
        return self._buffer("local", len(self.local_sizes) - 1, dtype)

    def _buffer(self, kind: str, index: int, dtype: DTypeLike) -> Buffer:
        if np.dtype(dtype) not in ELEMENT_TYPES:
            raise TypeError(f"kernel {self.name}: a buffer cannot hold {np.dtype(dtype)}.")
        return Buffer(kind, index, np.dtype(dtype))

    def task_count(self, units: int, work: float, per_thread: int = _TASKS_PER_THREAD) -> int:
        """Choose how many tasks share `units` indivisible pieces that take `work` vector operations in all."""
        threads = self.target.threads
        # Spare tasks let a thread help a slower one, but their data then change cores, which short ones cannot repay.
        most = threads * min(per_thread, max(1, int(work // (threads * _SPARE_TASK_WORK)))) if threads > 1 else 1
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

    def repeated_phase(self, tasks: int, rounds: int) -> Callable[[Callable[[Code, Int, Int], None]], None]:
        """Add the decorated `body(code, task, round)` as the next `rounds` phases, which share their code."""
        return lambda body: self.phases.extend(Phase(tasks, body, number) for number in range(rounds))

    def run(self) -> list[Any]:
        """Return the kernel's outputs, in the order of their declaration.

        While a step is scheduled, they are `Tensor`s and the kernel joins the trace. Given arrays, it runs at once.
        """
        trace = active_trace.get()
        return trace.add(self, self._operands) if trace else run_alone(self, self._operands)
