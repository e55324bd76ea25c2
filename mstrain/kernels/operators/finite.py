"""The check for non-finite values, which takes their norm in the same pass."""

import numpy as np

from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Pointer, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.tensor_lists import task_count, visit_share
from mstrain.kernels.target import APART, Target
from mstrain.kernels.tensor import Tensor

_LARGEST = float(np.finfo(np.float32).max)
_CHAINS = 4  # independent sums, which hide the latency of an addition
_RUN = 1 << 14  # floats that are summed apart, since a long sum would round its small terms away


class _RunningSums:
    """Of products with zero, which are zero unless one is NaN, and of squares."""

    def __init__(self, c: Code) -> None:
        self._code, self.residue, self.squares = c, Variable(c.vector(0.0)), Variable(c.vector(0.0))

    def take(self, x: Vector) -> None:
        self.residue.value = self._code.fma(x, 0.0, self.residue.value)
        self.squares.value = self._code.fma(x, x, self.squares.value)

    def add(self, residue: Vector, squares: Vector) -> None:
        self.residue.value += residue
        self.squares.value += squares


def check_finite(target: Target, *values: Tensor) -> list[Tensor]:
    """Return the float 1 if all of `values` are finite, else 0, and the norm of them all.

    The norm of finite values is finite: where the squares overflow, it is the largest float. So it can stand for
    the values in another call.
    """
    k = Kernel("check_finite", target)
    records, sizes = [[k.input(value)] for value in values], [value.size for value in values]
    tasks = task_count(k, sizes, 2)
    residues, squares = k.scratch(tasks, APART), k.scratch(tasks, APART)
    verdict, norm = k.output(()), k.output(())

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        own_residue, own_squares, total = c[residues] + task * APART, c[squares] + task * APART, _RunningSums(c)

        def visit(c: Code, addresses: list[Pointer], start: Int, stop: Int) -> None:
            def take(element: Index, lanes: Index | None) -> None:
                total.take(c.load(addresses[0] + element, lanes))

            whole = stop - (stop - start) % (_CHAINS * c.width)
            with c.loop(start, whole, _RUN) as run:
                chains = [_RunningSums(c) for _ in range(_CHAINS)]
                with c.loop(run, c.minimum(run + _RUN, whole), _CHAINS * c.width) as element:
                    for index, chain in enumerate(chains):
                        chain.take(c.load(addresses[0] + element + index * c.width))
                for chain in chains:
                    total.add(chain.residue.value, chain.squares.value)
            c.each_vector(whole, stop, take)

        visit_share(c, tasks, records, sizes, visit)
        c.store(own_residue, total.residue.value)
        c.store(own_squares, total.squares.value)

    @k.phase()
    def _(c: Code, task: Int) -> None:
        total = _RunningSums(c)
        with c.loop(c.parameter(tasks)) as part:
            total.add(c.load(c[residues] + part * APART), c.load(c[squares] + part * APART))
        is_spoiled, root = c.sum_lanes(total.residue.value).is_nan(), c.math("sqrt", c.sum_lanes(total.squares.value))
        c.store(c[verdict], c.vector(0.0).where(is_spoiled, 1.0), 1)
        c.store(c[norm], root.where(is_spoiled, root.at_most(c.vector(_LARGEST))), 1)

    return k.run()
