"""A copy of a tensor of any type."""

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Int
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor


def copy(target: Target, x: Tensor) -> list[Tensor]:
    k, nbytes = Kernel("copy", target), x.size * x.dtype.itemsize
    source, result = k.input(x), k.output(x.shape, x.dtype)
    tasks = k.task_count(x.size, x.size / target.width)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        start, stop = c.share(task, c.parameter(tasks), c.parameter(nbytes))
        c.call("ptr", "memcpy", c[result].plus_bytes(start), c[source].plus_bytes(start), stop - start)

    return k.run()
