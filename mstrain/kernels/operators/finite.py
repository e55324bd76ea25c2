"""The check for non-finite values."""

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Index, Int, Pointer, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.tensor_lists import task_count, visit_share
from mstrain.kernels.target import APART, Target
from mstrain.kernels.tensor import Tensor


def check_finite(target: Target, *values: Tensor, yes: float, no: float) -> list[Tensor]:
    """Return the float `yes` if all of `values` are finite, else `no`. A product with zero is NaN unless it is zero."""
    k = Kernel("check_finite", target)
    records, sizes = [[k.input(value)] for value in values], [value.size for value in values]
    tasks = task_count(k, sizes, 2)
    residues, result = k.scratch(tasks, APART), k.output(())

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        own, sums = c[residues] + task * APART, [Variable(c.vector(0.0)) for _ in range(4)]

        def visit(c: Code, addresses: list[Pointer], start: Int, stop: Int) -> None:
            def add(element: Index, lanes: Index | None, total: Variable = sums[0]) -> None:
                total.value = c.fma(c.load(addresses[0] + element, lanes), 0.0, total.value)

            whole = stop - (stop - start) % (len(sums) * c.width)
            with c.loop(start, whole, len(sums) * c.width) as element:
                for index, total in enumerate(sums):
                    add(element + index * c.width, None, total)
            c.each_vector(whole, stop, add)

        visit_share(c, tasks, records, sizes, visit)
        c.store(own, sum((total.value for total in sums[1:]), start=sums[0].value))

    @k.phase()
    def _(c: Code, task: Int) -> None:
        total = Variable(c.vector(0.0))
        with c.loop(c.parameter(tasks)) as part:
            total.value += c.load(c[residues] + part * APART)
        c.store(c[result], c.vector(no).where(c.sum_lanes(total.value).is_nan(), yes), 1)

    return k.run()
