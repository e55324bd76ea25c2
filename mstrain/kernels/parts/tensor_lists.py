"""One phase over the elements of many tensors, with one routine whatever their number and sizes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import FLOAT_BYTES, ceil_div

MOST_TENSORS = 64
"""Of one phase. Its arguments are limited, and XLA is slow to compile a call that overwrites many buffers."""

_BLOCK = 256  # floats that stay in one task

T = TypeVar("T")
Visit = Callable[[Code, list[Pointer], Int, Int], None]


def batches_of(tensors: Sequence[T]) -> list[Sequence[T]]:
    """Return the tensors of each phase."""
    return [tensors[start : start + MOST_TENSORS] for start in range(0, len(tensors), MOST_TENSORS)]


def task_count(k: Kernel, sizes: Sequence[int], cost: int) -> int:
    """Return how many tasks should share tensors of `sizes` floats, at `cost` operations a vector."""
    # Tensors that stay cached from step to step lose more by moving to another core than sharing out evenly gains.
    per_thread = 1 if FLOAT_BYTES * sum(sizes) <= k.target.l2 * k.target.threads else 4
    return k.task_count(sum(ceil_div(size, _BLOCK) for size in sizes), sum(sizes) * cost / k.target.width, per_thread)


def visit_share(c: Code, tasks: int, records: Sequence[Sequence[Buffer]], sizes: Sequence[int], visit: Visit) -> None:
    """Write a loop over the running task's share of each tensor, so that a thread meets the rows that it multiplied.

    `visit(code, addresses, start, stop)` gets the buffers of one record and a range of its elements. Routines are
    shared only if they ask for their other buffers and parameters first.
    """
    shares, count, fields = c.parameter(tasks), c.parameter(len(records)), len(records[0]) + 1
    table = Pointer(c, "ptr", "%arguments").plus_bytes(8 * len(c.arguments))
    for record, size in zip(records, sizes):
        c.arguments += [size, *record]
    with c.loop(count) as index:
        words = [table.plus_bytes((index * fields + field) * 8) for field in range(fields)]
        length = c.int(0).like(f"load i64, {words[0]}")
        blocks = c.share(c.task, shares, (length + (_BLOCK - 1)) // _BLOCK)
        start, stop = (c.minimum(block * _BLOCK, length) for block in blocks)
        with c.when(start < stop):
            visit(c, [word.like(f"load ptr, {word}") for word in words[1:]], start, stop)
