"""A whole weight as float32, for a reader that cannot decode it piece by piece."""

from mstrain.graph import Quantized
from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Int
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.decoding import Dequantizer, Weight
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor


def dequantize(target: Target, weight: Weight) -> list[Tensor]:
    """Return `weight` as float32. One that is so already costs nothing."""
    if not isinstance(weight, Quantized):
        return [weight]
    k = Kernel("dequantize", target)
    dequantizer, result = Dequantizer(k, weight), k.output(weight.shape)
    rows = weight.size // dequantizer.columns
    tasks = k.task_count(rows, 6 * weight.size / target.width)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.loop(*c.share(task, tasks, rows)) as row:
            dequantizer.store_row(c, row, c[result] + row * dequantizer.columns)

    return k.run()
