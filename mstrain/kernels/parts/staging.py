"""Getting at the units of a left operand: where they lie, or in a staged copy."""

from collections.abc import Callable

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.patches import Patches

Find = Callable[[Code, Int], Pointer]
"""From a unit's number to its address."""


def stage_each(k: Kernel, patches: Patches) -> Find:
    """Return a function that stages a unit in the task's own memory, if that is needed, and finds it."""
    if patches.in_place:
        return patches.origin
    staged = k.local(patches.staged_size)

    def fetch(c: Code, unit: Int) -> Pointer:
        patches.stage(c, unit, c[staged])
        return c[staged]

    return fetch


def stage_all(k: Kernel, patches: Patches) -> Find:
    """Add a phase that stages every unit, if that is needed, and return a function that finds a unit."""
    if patches.in_place:
        return patches.origin
    staged = k.scratch(patches.units, patches.staged_size)
    tasks = k.task_count(
        patches.units, patches.units * patches.staged_size * (2 + patches.reader.chain.cost) / k.target.width
    )

    def find(c: Code, unit: Int) -> Pointer:
        return c[staged] + unit * patches.staged_size

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.loop(*c.share(task, tasks, patches.units)) as unit:
            patches.stage(c, unit, find(c, unit))

    return find
