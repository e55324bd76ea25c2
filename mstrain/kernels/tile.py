"""The register tile: the one inner loop of matrix products, convolutions and their gradients."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from mstrain.kernels.code import Code, Vector
from mstrain.kernels.ir import Flag, Index, Pointer, Variable
from mstrain.kernels.lookahead import Lookahead
from mstrain.kernels.target import Target

Shape = TypeVar("Shape")

_FMA_LATENCY = 4  # cycles; two multiply-adds and two loads can start in each
_UNROLLED_FMAS = 32


class Loop(NamedTuple):
    """One level of a reduction: its length, and how many floats each operand moves per turn."""

    turns: Index
    left: int
    right: int


def ceil_div(a: int, b: int) -> int:
    """Divide, rounding up."""
    return -(-a // b)


def split(count: int, size: int) -> list[tuple[int, int]]:
    """Return (length, how many) of the blocks that cover `count`."""
    return [(length, times) for length, times in ((size, count // size), (count % size, 1)) if length and times]


def lanes_of(columns: int, width: int) -> list[int]:
    """Return how many of `columns` floats lie in each vector."""
    return [min(width, columns - start) for start in range(0, columns, width)]


def multiply(
    c: Code,
    left: Pointer,
    rows: Sequence[int],
    right: Pointer,
    lanes: Sequence[int],
    loops: Sequence[Loop],
    start: Sequence[Sequence[Vector]] | None = None,
    ahead: Lookahead | None = None,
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
    """
    if ahead:
        ahead.tile()
    zero = c.vector(0.0)
    sums = [[Variable(start[v][r] if start else zero) for r in range(len(rows))] for v in range(len(lanes))]
    *outer, inner = _merged(loops)
    unroll = 1
    if isinstance(inner.turns, int):
        most = max(1, _UNROLLED_FMAS // (len(rows) * len(lanes)))
        unroll = max(n for n in range(1, most + 1) if inner.turns % n == 0)
    with contextlib.ExitStack() as nest:
        for loop in outer:
            turn = nest.enter_context(c.loop(loop.turns))
            left, right = left + turn * loop.left, right + turn * loop.right
        turn = nest.enter_context(c.loop(0, inner.turns, unroll, hot=True))
        left, right = left + turn * inner.left, right + turn * inner.right
        values = [[variable.value for variable in column] for column in sums]
        if ahead:
            ahead.turns(unroll)
        for step in range(unroll):
            vectors = [c.load(right + (step * inner.right + v * c.width), count) for v, count in enumerate(lanes)]
            for r, offset in enumerate(rows):
                scalar = c.broadcast(left + (step * inner.left + offset))
                for column, vector in zip(values, vectors):
                    column[r] = c.fma(scalar, vector, column[r])
        for variables, column in zip(sums, values):
            for variable, value in zip(variables, column):
                variable.value = value
    return [[variable.value for variable in column] for column in sums]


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
    """Drop levels of one turn, and join those that continue each other."""
    merged: list[Loop] = []
    for loop in loops:
        if isinstance(loop.turns, int):
            if loop.turns == 1:
                continue
            if merged and merged[-1][1:] == (loop.turns * loop.left, loop.turns * loop.right):
                loop = loop._replace(turns=merged.pop().turns * loop.turns)
        merged.append(loop)
    return merged or [Loop(1, 0, 0)]


def most_rows(target: Target, vectors: int) -> int:
    """Return the rows that fit in the registers beside a row of the right operand and one broadcast float."""
    return min(16, (target.registers - vectors - 1) // vectors)


def choose_tile(
    target: Target,
    shapes: Mapping[Shape, Sequence[tuple[int, int]]],
    columns: int,
    depth: int,
    row_stride: int = 1,
    widest: int = 1 << 20,
    shares: int = 1,
) -> tuple[Shape, int]:
    """Return the shape and the number of vectors of the tile that a simple model of the core finds fastest.

    Args:
        target: The CPU.
        shapes: For each possible shape, the (rows, how many) of the tiles that cover the result's rows.
        columns: Columns of the result.
        depth: Rows of the right operand that are read for one tile.
        row_stride: Floats between the left operand's rows; large powers of two crowd into few cache sets.
        widest: The most columns that the tile may span.
        shares: The threads that share out the panels, and are as slow as the one that gets most.
    """
    needed = ceil_div(columns, target.width)

    def turn_cycles(rows: int, vectors: int) -> float:
        panel = 4 * depth * vectors * target.width
        per_line = 0 if panel <= target.l1 * 0.7 else 2 if panel <= target.l2 * 0.7 else 6
        fetch = per_line * vectors * target.width / 16
        crowding = 1.5 if rows * math.gcd(4 * row_stride, 4096) > 6 * 4096 else 1
        bound = max(rows * vectors / 2, (rows + vectors) / 2, _FMA_LATENCY + 0.5, fetch)
        return crowding * bound + 0.08 * (rows + vectors) + 0.2 * fetch + 0.3

    def cost(choice: tuple[Shape, int]) -> float:
        tiles, panels = shapes[choice[0]], split(needed, choice[1])
        cycles = sum(turn_cycles(rows, vectors) * m * n for rows, m in tiles for vectors, n in panels)
        count = ceil_div(needed, choice[1])
        cycles *= min(1.08, max(1, ceil_div(count, shares) * shares / count * 0.98))
        return cycles * (1 + 0.015 * len(tiles) * len(panels))  # each kind of tile is more code to compile

    choices = [
        (shape, vectors)
        for vectors in range(1, min(needed, target.registers // 4, max(1, widest // target.width)) + 1)
        for shape, tiles in shapes.items()
        if max(rows for rows, _ in tiles) <= most_rows(target, vectors)
    ]
    return min(choices, key=cost)


def row_shapes(count: int) -> dict[int, list[tuple[int, int]]]:
    """Return the ways to cover `count` evenly spaced rows, for `choose_tile`."""
    return {rows: split(count, rows) for rows in range(1, min(count, 16) + 1)}


class Panels(NamedTuple):
    """The columns of each group, cut into runs of `size` that one tile spans."""

    groups: int
    columns: int
    size: int

    @property
    def total(self) -> int:
        return self.groups * ceil_div(self.columns, self.size)

    def each(self, c: Code, start: Index, stop: Index) -> Iterator[tuple[Index, Index, Index, int]]:
        """Loop over a range of panels, as (number, group, first column in the group, columns)."""
        per_group, kinds = ceil_div(self.columns, self.size), split(self.columns, self.size)
        with c.loop(start, stop) as panel:
            group = panel // per_group if self.groups > 1 else 0
            place = panel % per_group if self.groups > 1 else panel
            if len(kinds) == 1:
                yield panel, group, (place * self.size if per_group > 1 else 0), kinds[0][0]
                return
            with c.when(place < per_group - 1):
                yield panel, group, place * self.size, self.size
            with c.when(place.equals(per_group - 1)):
                yield panel, group, (per_group - 1) * self.size, kinds[1][0]
