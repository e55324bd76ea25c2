"""A sum to which every task contributes, with the same bits however the tasks are scheduled."""

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Int, Pointer, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import ceil_div, round_up
from mstrain.kernels.target import APART


class Partials:
    """A sum of `size` floats of which each task writes its own part; they are added in the order of the tasks."""

    def __init__(self, k: Kernel, tasks: int, size: int, result: Buffer) -> None:
        self.k, self.tasks, self.size, self.result = k, tasks, size, result
        self.pitch = round_up(size, APART)
        self.buffer = k.scratch(tasks, self.pitch) if tasks > 1 else result

    def of(self, c: Code, task: Int) -> Pointer:
        """Return a task's part."""
        return c[self.buffer] + task * self.pitch

    def add_total_phase(self) -> None:
        """Add the phase that sums the parts into the result."""
        if self.tasks == 1:
            return
        vectors = ceil_div(self.size, self.k.target.width)
        adders = self.k.task_count(vectors, 2 * vectors * self.tasks, 1)

        @self.k.phase(adders)
        def _(c: Code, task: Int) -> None:
            size, pitch = c.parameter(self.size), c.parameter(self.pitch)
            with c.loop(*c.share(task, c.parameter(adders), c.parameter(vectors))) as vector:
                start = vector * c.width
                total = Variable(c.vector(0.0))
                with c.loop(c.parameter(self.tasks)) as part:
                    total.value += c.load(c[self.buffer] + (part * pitch + start))
                c.store_up_to(c[self.result] + start, total.value, size - start)
