"""Rows of a table: looking them up, and summing their gradients. Negative ids count from the end."""

import math

import numpy as np

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Flag, Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.operators.dequantize import dequantize
from mstrain.kernels.parts.decoding import Dequantizer, Weight
from mstrain.kernels.parts.weights import declare_weight
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor


def _row(c: Code, address: Pointer, count: Index) -> tuple[Int, Flag]:
    """Return the row that an id names, and whether the table has it."""
    given = c.load_int(address)
    row = c.select(given < 0, given + count, given)
    return row, (row >= 0) & (row < count)


def _add_into(c: Code, destination: Pointer, source: Pointer, count: Index) -> None:
    def body(at: Index, lanes: Index | None) -> None:
        c.store(destination + at, c.load(destination + at, lanes) + c.load(source + at, lanes), lanes)

    c.each_vector(0, count, body)


def look_up(target: Target, table: Weight, ids: Tensor) -> list[Tensor]:
    """Return the rows `ids` of `table`; NaN for one that is out of range. Only those are dequantised."""
    table = table if table.ndim > 1 else dequantize(target, table)[0]
    k, size = Kernel("look_up", target), math.prod(table.shape[1:])
    source, given, result = declare_weight(k, table), k.input(ids), k.output((*ids.shape, *table.shape[1:]))
    tasks = k.task_count(ids.size, 2 * ids.size * size / target.width)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        width = c.parameter(size)
        with c.loop(*c.share(task, c.parameter(tasks), c.parameter(ids.size))) as index:
            row, exists = _row(c, c[given] + index, c.parameter(table.shape[0]))
            to = c[result] + index * width
            with c.when(~exists):
                c.each_vector(0, width, lambda at, lanes: c.store(to + at, c.vector(math.nan), lanes))
            with c.when(exists):
                if isinstance(source, Dequantizer):
                    lines = size // source.columns
                    with c.loop(lines) as line:
                        source.store_row(c, row * lines + line, to + line * source.columns)
                else:
                    start = c[source] + row * width
                    c.each_vector(0, width, lambda at, lanes: c.store(to + at, c.load(start + at, lanes), lanes))

    return k.run()


def segment_sum(target: Target, x: Tensor, ids: Tensor, *, count: int) -> list[Tensor]:
    """Return `count` rows, each the sum of the rows of `x` that have its id."""
    k, size = Kernel("segment_sum", target), x.size // ids.size
    source, given, result = k.input(x), k.input(ids), k.output((count, *x.shape[ids.ndim :]))
    tasks = k.task_count(count, (count + 3 * ids.size) * size / target.width, 1)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        width, rows = c.parameter(size), c.parameter(count)
        first, stop = c.share(task, c.parameter(tasks), rows)
        c.each_vector(first * width, stop * width, lambda at, lanes: c.store(c[result] + at, c.vector(0.0), lanes))
        with c.loop(c.parameter(ids.size)) as index:
            row = _row(c, c[given] + index, rows)[0]
            with c.when((row >= first) & (row < stop)):
                _add_into(c, c[result] + row * width, c[source] + index * width, width)

    return k.run()


def sum_rows(target: Target, x: Tensor, ids: Tensor, *, count: int) -> list[Tensor]:
    """Return `segment_sum` without its rows of zeros: each row's place among the sums, or -1, and the sums."""
    k = Kernel("first_places", target)
    given, places, compact = k.input(ids), k.output((count,), np.int32), k.output(ids.shape, np.int32)

    @k.phase()
    def _(c: Code, task: Int) -> None:
        rows, length = c.parameter(count), c.parameter(ids.size)

        with c.loop(rows) as row:
            c.store_int(c[places] + row, -1)
        with c.loop(length) as index:
            row, exists = _row(c, c[given] + index, rows)
            c.store_int(c[compact] + index, length)  # out of range, so it is dropped
            with c.when(exists):
                known = c.load_int(c[places] + row)
                for address in (c[places] + row, c[compact] + index):
                    c.store_int(address, c.select(known < 0, index, known))

    place_of, compact_ids = k.run()
    return [place_of, *segment_sum(target, x, compact_ids, count=ids.size)]
