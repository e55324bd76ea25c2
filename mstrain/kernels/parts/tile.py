"""The register tile: the one inner loop of matrix products, convolutions and their gradients."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Flag, Index, Pointer, Variable
from mstrain.kernels.parts.prefetching import Prefetcher

_UNROLLED_FMAS = 32
_LONGEST_RUN, _SHORT_RUN = 8192, 512  # iterations; a longer loop is summed in short runs, to round less

Dot = Callable[[Code, Vector, Vector, Vector], Vector]
"""Adds the products of two vectors of 32-bit words to a third: `Code.fma`, `dot_pairs` or `dot_levels`."""


class Loop(NamedTuple):
    """One level of a reduction: its length, and how many floats each operand moves per iteration."""

    iterations: Index
    left: int
    right: int


def multiply(
    c: Code,
    left: Pointer,
    rows: Sequence[int],
    right: Pointer,
    lanes: Sequence[int],
    loops: Sequence[Loop],
    start: Sequence[Sequence[Vector]] | None = None,
    ahead: Prefetcher | None = None,
    dot: Dot = Code.fma,
) -> list[list[Vector]]:
    """Sum outer products in registers: result[v][r] = start[v][r] + the sum of left[rows[r]] * right[vector v].

    Args:
        c: The routine.
        left: The operand whose single floats are broadcast.
        rows: The offset from `left` of each row of the tile.
        right: The operand that is read as consecutive vectors.
        lanes: How many floats to read of each of those vectors.
        loops: The reduction, outermost level first.
        start: The sums to continue; zero by default.
        ahead: Memory to fetch meanwhile.
        dot: For operands that hold several narrow numbers in place of each float (see `pairs` and `levels`).
    """
    if ahead:
        ahead.tile()
    zero = c.vector(0.0)
    sums = [[Variable(start[v][r] if start else zero) for r in range(len(rows))] for v in range(len(lanes))]
    *outer, inner = _merged(loops)
    if isinstance(inner.iterations, int) and inner.iterations > _LONGEST_RUN:
        for first, count in c.blocks(inner.iterations, _SHORT_RUN):
            run = [*outer, inner._replace(iterations=count)]
            run_left, run_right = left + first * inner.left, right + first * inner.right
            parts = multiply(c, run_left, rows, run_right, lanes, run, ahead=ahead, dot=dot)
            for variable, part in zip(itertools.chain(*sums), itertools.chain(*parts)):
                variable.value += part
        return [[variable.value for variable in column] for column in sums]
    unroll = _unrolling(c.target.registers, rows, len(lanes), inner)
    with contextlib.ExitStack() as nest:
        for loop in outer:
            iteration = nest.enter_context(c.loop(loop.iterations))
            left, right = left + iteration * loop.left, right + iteration * loop.right
        iteration = nest.enter_context(c.loop(0, inner.iterations, unroll, hot=True))
        left, right = left + iteration * inner.left, right + iteration * inner.right
        values = [[variable.value for variable in column] for column in sums]
        if ahead:
            ahead.iterations(unroll)
        for step in range(unroll):
            vectors = [c.load(right + (step * inner.right + v * c.width), count) for v, count in enumerate(lanes)]
            for r, offset in enumerate(rows):
                scalar = c.broadcast(left + (step * inner.left + offset))
                for column, vector in zip(values, vectors):
                    column[r] = dot(c, scalar, vector, column[r])
        for variables, column in zip(sums, values):
            for variable, value in zip(variables, column):
                variable.value = value
    return [[variable.value for variable in column] for column in sums]


def _unrolling(registers: int, rows: Sequence[int], vectors: int, loop: Loop) -> int:
    """Return how many iterations to write out, short of making LLVM spill sums."""
    spare = registers - (len(rows) + 1) * vectors - 1
    is_read_again = any(offset + loop.left in rows for offset in rows)  # and so kept in a register
    if not isinstance(loop.iterations, int) or (vectors == 1 and not spare) or (is_read_again and spare < len(rows)):
        return 1
    most = max(1, _UNROLLED_FMAS // (len(rows) * vectors))
    return max(n for n in range(1, most + 1) if loop.iterations % n == 0)


def store_tile(
    c: Code,
    address: Pointer,
    pitch: int,
    sums: Sequence[Sequence[Vector]],
    lanes: Sequence[int],
    adds: Flag | None = None,
) -> None:
    """Store what `multiply` returned, with rows `pitch` floats apart; where `adds` holds, on top of what is there."""
    places = [
        (address + (r * pitch + v * c.width), count, Variable(sums[v][r]))
        for r in range(len(sums[0]))
        for v, count in enumerate(lanes)
    ]
    if adds is not None:
        with c.when(adds):
            for place, count, total in places:
                total.value += c.load(place, count)
    for place, count, total in places:
        c.store(place, total.value, count)


def _merged(loops: Sequence[Loop]) -> list[Loop]:
    """Drop levels of one iteration, and join those that continue each other."""
    merged: list[Loop] = []
    for loop in loops:
        if isinstance(loop.iterations, int):
            if loop.iterations == 1:
                continue
            if merged and merged[-1][1:] == (loop.iterations * loop.left, loop.iterations * loop.right):
                loop = loop._replace(iterations=merged.pop().iterations * loop.iterations)
        merged.append(loop)
    return merged or [Loop(1, 0, 0)]
