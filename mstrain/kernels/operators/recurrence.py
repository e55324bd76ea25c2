"""The loop over time of a recurrent layer, and its gradient. The products with the inputs are ordinary matmuls.

For T steps, N examples, G gates and H hidden units, `fed` [T, N, G * H] is what the inputs add to the gates. `states`
[S, T + 1, N, H] holds h, and an LSTM's c, at each boundary between steps. Examples never meet, so a task takes a few
of them through all steps.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mstrain.kernels.codegen.code import Buffer, Code, Vector
from mstrain.kernels.codegen.functions import sigmoid, tanh
from mstrain.kernels.codegen.ir import Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.tile import Loop, multiply, store_tile
from mstrain.kernels.parts.tiling import Panels, choose_tile, row_shapes
from mstrain.kernels.parts.weights import Weights
from mstrain.kernels.sizes import ceil_div, lanes_of
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor

Vectors = Sequence[Vector]


class Cell(NamedTuple):
    """One step of one vector of hidden units. `kept` is what the last h adds to the gates.

    Attributes:
        saved: How many values it leaves for its gradient.
        forward: (fed, kept, states) to the next states and the saved values.
        backward: (gradients of the next states, states, next states, saved) to the gradients of fed, of kept, and of
            the states apart from what flows through kept.
    """

    gates: int
    states: int
    saved: int
    forward: Callable[[Vectors, Vectors, Vectors], tuple[Vectors, Vectors]]
    backward: Callable[[Vectors, Vectors, Vectors, Vectors], tuple[Vectors, Vectors, Vectors]]


def _lstm(fed: Vectors, kept: Vectors, states: Vectors) -> tuple[Vectors, Vectors]:
    admit, emit, keep = (sigmoid(a + b) for a, b in zip(fed[:3], kept))
    candidate = tanh(fed[3] + kept[3])
    memory = keep * states[1] + admit * candidate
    squashed = tanh(memory)
    return [emit * squashed, memory], [admit, emit, keep, candidate, squashed]


def _lstm_gradient(dy: Vectors, states: Vectors, moved: Vectors, saved: Vectors) -> tuple[Vectors, Vectors, Vectors]:
    admit, emit, keep, candidate, squashed = saved
    memory = dy[1] + dy[0] * emit * (1.0 - squashed * squashed)
    gates = zip((admit, emit, keep), (memory * candidate, dy[0] * squashed, memory * states[1]))
    sums = [*(slope * gate * (1.0 - gate) for gate, slope in gates), memory * admit * (1.0 - candidate * candidate)]
    return sums, sums, [memory.code.vector(0.0), memory * keep]


def _gru(fed: Vectors, kept: Vectors, states: Vectors) -> tuple[Vectors, Vectors]:
    update, reset = sigmoid(fed[0] + kept[0]), sigmoid(fed[1] + kept[1])
    candidate = tanh(fed[2] + reset * kept[2])
    return [(1.0 - update) * candidate + update * states[0]], [update, reset, candidate, kept[2]]


def _gru_gradient(dy: Vectors, states: Vectors, moved: Vectors, saved: Vectors) -> tuple[Vectors, Vectors, Vectors]:
    update, reset, candidate, recalled = saved
    last = dy[0] * (1.0 - update) * (1.0 - candidate * candidate)
    gates = dy[0] * (states[0] - candidate) * update * (1.0 - update), last * recalled * reset * (1.0 - reset)
    return [*gates, last], [*gates, last * reset], [dy[0] * update]


def _elman_gradient(dy: Vectors, states: Vectors, moved: Vectors, saved: Vectors) -> tuple[Vectors, Vectors, Vectors]:
    sums = [dy[0] * (1.0 - moved[0] * moved[0])]
    return sums, sums, [dy[0].code.vector(0.0)]


CELLS = {
    "LSTM": Cell(4, 2, 5, _lstm, _lstm_gradient),
    "GRU": Cell(3, 1, 4, _gru, _gru_gradient),
    "RNN": Cell(1, 1, 0, lambda fed, kept, states: ([tanh(fed[0] + kept[0])], []), _elman_gradient),
}


class _Sweep:
    """What both directions of differentiation share: a packed matrix, and tiles of examples that go through time."""

    def __init__(self, k: Kernel, matrix: Weights, steps: int, batch: int, hidden: int) -> None:
        target, self.matrix = k.target, matrix
        self.steps, self.batch, self.hidden = steps, batch, hidden
        shapes = row_shapes(ceil_div(batch, target.threads))
        self.height, vectors = choose_tile(target, shapes, matrix.columns, matrix.depth, matrix.depth)
        self.panels, self.tiles = Panels(1, matrix.columns, vectors * target.width), Panels(1, batch, self.height)
        self.pitch = self.panels.total * self.panels.size
        self.packed = k.scratch(matrix.depth, self.pitch)
        self.tasks = k.task_count(self.tiles.total, steps * batch * matrix.depth * self.pitch / target.width)

        @k.phase()
        def _(c: Code, task: Int) -> None:
            for _, _, column, columns in self.panels.each(c, 0, self.panels.total):
                matrix.pack(c, matrix.start(0, column), columns, c[self.packed] + column * matrix.depth)

    def own_tiles(self, c: Code) -> Iterator[tuple[Index, int]]:
        """Loop over the running task's tiles, as (first example, examples)."""
        for _, _, first, rows in self.tiles.each(c, *c.share(c.task, self.tasks, self.tiles.total)):
            yield first, rows

    def multiply(self, c: Code, left: Pointer, rows: int, result: Pointer, *, adds: bool) -> None:
        """Multiply dense rows by the matrix, into or on top of rows that are `pitch` floats apart."""
        depth = self.matrix.depth
        for _, _, column, columns in self.panels.each(c, 0, self.panels.total):
            lanes = [c.width] * len(lanes_of(columns, c.width))
            start = [
                [c.load(result + column + (r * self.pitch + v * c.width)) for r in range(rows)]
                for v in range(len(lanes) * adds)
            ]
            right, loop = c[self.packed] + column * depth, Loop(depth, 1, len(lanes) * c.width)
            sums = multiply(c, left, [r * depth for r in range(rows)], right, lanes, [loop], start)
            store_tile(c, result + column, self.pitch, sums, lanes)

    def units(self, c: Code, rows: int) -> Iterator[tuple[Int, Index, int]]:
        """Loop over a tile's hidden units, as (row, first unit, lanes)."""
        with c.loop(rows) as row:
            for unit, lanes in c.blocks(self.hidden, c.width):
                yield row, unit, lanes

    def parts(self, c: Code, buffer: Buffer, count: int, step: Index, example: Index, unit: Index) -> list[Pointer]:
        """Return the address of each part of a tensor [T, N, count * H]."""
        first = c[buffer] + ((step * self.batch + example) * (count * self.hidden) + unit)
        return [first + part * self.hidden for part in range(count)]

    def states(
        self, c: Code, buffer: Buffer, count: int, boundary: Index, example: Index, unit: Index
    ) -> list[Pointer]:
        """Return the address of each state in a tensor [S, T + 1, N, H]."""
        first = c[buffer] + ((boundary * self.batch + example) * self.hidden + unit)
        return [first + state * (self.steps + 1) * self.batch * self.hidden for state in range(count)]


def _load(c: Code, addresses: Sequence[Pointer], lanes: int) -> list[Vector]:
    return [c.load(address, lanes) for address in addresses]


def _store(c: Code, addresses: Sequence[Pointer], values: Vectors, lanes: int) -> None:
    for address, value in zip(addresses, values):
        c.store(address, value, lanes)


def recur(
    target: Target,
    fed: Tensor,
    r: Tensor,
    bias: Tensor,
    initial: Tensor,
    *,
    kind: str,
    reverse: bool,
    saves: bool,
) -> list[Tensor]:
    """Return the states, given the recurrent matrix [G * H, H], its bias and the first states [S, N, H].

    With `saves`, a second result holds what `recur_gradients` needs.
    """
    k, cell, (steps, batch, width), hidden = Kernel("recur", target), CELLS[kind], fed.shape, r.shape[1]
    inputs, offsets, first_states = k.input(fed), k.input(bias), k.input(initial)
    states = k.output((cell.states, steps + 1, batch, hidden))
    saved = k.output((steps, batch, max(1, cell.saved * hidden))) if saves else None
    sweep = _Sweep(k, Weights(k.input(r), 1, 1, hidden, width, 0, 0, 1, hidden), steps, batch, hidden)
    kept = k.local(sweep.height, sweep.pitch)

    @k.phase(sweep.tasks)
    def _(c: Code, task: Int) -> None:
        for first, rows in sweep.own_tiles(c):
            for state, address in enumerate(sweep.states(c, states, cell.states, steps * reverse, first, 0)):
                c.copy(address, c[first_states] + (state * batch + first) * hidden, rows * hidden)
            with c.loop(steps) as turn:
                step = steps - 1 - turn if reverse else turn
                before, after = (step + 1, step) if reverse else (step, step + 1)
                sweep.multiply(c, sweep.states(c, states, 1, before, first, 0)[0], rows, c[kept], adds=False)
                for row, unit, lanes in sweep.units(c, rows):
                    at, columns = (first + row, unit), [unit + gate * hidden for gate in range(cell.gates)]
                    moved, remembered = cell.forward(
                        _load(c, sweep.parts(c, inputs, cell.gates, step, *at), lanes),
                        [
                            c.load(c[kept] + (row * sweep.pitch + i), lanes) + c.load(c[offsets] + i, lanes)
                            for i in columns
                        ],
                        _load(c, sweep.states(c, states, cell.states, before, *at), lanes),
                    )
                    _store(c, sweep.states(c, states, cell.states, after, *at), moved, lanes)
                    if saved:
                        _store(c, sweep.parts(c, saved, cell.saved, step, *at), remembered, lanes)

    return k.run()


def recur_gradients(target: Target, *arrays: Tensor, kind: str, reverse: bool) -> list[Tensor]:
    """From the states' gradient, the states, the saved values and the matrix: the gradients of the first states and `fed`.

    A GRU gives that of the recurrent product too; for the other cells it is that of `fed`.
    """
    k, cell, (boundaries, batch, hidden) = Kernel("recur_gradients", target), CELLS[kind], arrays[0].shape[1:]
    (incoming, states, saved, r), steps, width = map(k.input, arrays), boundaries - 1, cell.gates * hidden
    initial = k.output((cell.states, batch, hidden))
    sums = [k.output((steps, batch, width)) for _ in range(1 + (kind == "GRU"))]
    sweep = _Sweep(k, Weights(r, 1, 1, width, hidden, 0, 0, hidden, 1), steps, batch, hidden)
    carried = k.local(cell.states, sweep.height, sweep.pitch)

    @k.phase(sweep.tasks)
    def _(c: Code, task: Int) -> None:
        def carries(row: Index, unit: Index) -> list[Pointer]:
            return [c[carried] + ((state * sweep.height + row) * sweep.pitch + unit) for state in range(cell.states)]

        def gradients(boundary: Index, row: Index, unit: Index, lanes: int) -> list[Vector]:
            given = _load(c, sweep.states(c, incoming, cell.states, boundary, first + row, unit), lanes)
            return [a + b for a, b in zip(given, _load(c, carries(row, unit), c.width))]

        for first, rows in sweep.own_tiles(c):
            c.fill(c[carried], cell.states * sweep.height * sweep.pitch)
            with c.loop(steps) as turn:
                step = turn if reverse else steps - 1 - turn
                before, after = (step + 1, step) if reverse else (step, step + 1)
                for row, unit, lanes in sweep.units(c, rows):
                    at = first + row, unit
                    *by_gate, direct = cell.backward(
                        gradients(after, row, unit, lanes),
                        _load(c, sweep.states(c, states, cell.states, before, *at), lanes),
                        _load(c, sweep.states(c, states, cell.states, after, *at), lanes),
                        _load(c, sweep.parts(c, saved, cell.saved, step, *at), lanes),
                    )
                    for buffer, values in zip(sums, by_gate):
                        _store(c, sweep.parts(c, buffer, cell.gates, step, *at), values, lanes)
                    _store(c, carries(row, unit), direct, c.width)
                sweep.multiply(c, sweep.parts(c, sums[-1], cell.gates, step, first, 0)[0], rows, c[carried], adds=True)
            for row, unit, lanes in sweep.units(c, rows):
                places = [c[initial] + ((state * batch + first + row) * hidden + unit) for state in range(cell.states)]
                _store(c, places, gradients(steps * reverse, row, unit, lanes), lanes)

    return k.run()
