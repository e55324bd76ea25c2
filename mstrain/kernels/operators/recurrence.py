"""The loop over time of a recurrent layer, and its gradient. The products with the inputs are ordinary matmuls.

For T steps, N examples, G gates and H hidden units, `fed` [T, N, G * H] is what the inputs add to the gates. `states`
[S, T + 1, N, H] holds h, and an LSTM's c, at each boundary between steps. Examples never meet, so a task takes a few
of them through all steps.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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
from mstrain.kernels.views import distance

Vectors = Sequence[Vector]
Place = tuple[Index, Index, Index]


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
    sums = [
        memory * candidate * admit * (1.0 - admit),
        dy[0] * squashed * emit * (1.0 - emit),
        memory * states[1] * keep * (1.0 - keep),
        memory * admit * (1.0 - candidate * candidate),
    ]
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


@dataclass(frozen=True)
class _Parts:
    """A buffer with `count` parts, such as gates or states, that lie `spacing` floats apart.

    A place in it is (time, example, unit), with `strides` floats between neighbours along each.
    """

    buffer: Buffer
    count: int
    spacing: int
    strides: tuple[int, int, int]

    def address(self, c: Code, place: Place) -> Pointer:
        """Return the address of a place in the first part."""
        return c[self.buffer] + distance(place, self.strides)

    def load(self, c: Code, place: Place, lanes: int) -> list[Vector]:
        first = self.address(c, place)
        return [c.load(first + part * self.spacing, lanes) for part in range(self.count)]

    def store(self, c: Code, place: Place, values: Vectors, lanes: int) -> None:
        first = self.address(c, place)
        for part, value in enumerate(values):
            c.store(first + part * self.spacing, value, lanes)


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
            first, start = result + column, None
            if adds:
                start = [
                    [c.load(first + (r * self.pitch + v * c.width)) for r in range(rows)] for v in range(len(lanes))
                ]
            right, loop = c[self.packed] + column * depth, Loop(depth, 1, len(lanes) * c.width)
            sums = multiply(c, left, [r * depth for r in range(rows)], right, lanes, [loop], start)
            store_tile(c, first, self.pitch, sums, lanes)

    def units(self, c: Code, rows: int) -> Iterator[tuple[Int, Index, int]]:
        """Loop over a tile's hidden units, as (row, first unit, lanes)."""
        with c.loop(rows) as row:
            for unit, lanes in c.blocks(self.hidden, c.width):
                yield row, unit, lanes

    def by_step(self, buffer: Buffer, count: int) -> _Parts:
        """See a buffer as [T, N, count * H]."""
        width = count * self.hidden
        return _Parts(buffer, count, self.hidden, (self.batch * width, width, 1))

    def by_state(self, buffer: Buffer, count: int, boundaries: int) -> _Parts:
        """See a buffer as [count, boundaries, N, H]."""
        plane = self.batch * self.hidden
        return _Parts(buffer, count, boundaries * plane, (plane, self.hidden, 1))


def _sum_each(first: Vectors, second: Vectors) -> list[Vector]:
    return [a + b for a, b in zip(first, second)]


def recur(
    target: Target, fed: Tensor, r: Tensor, bias: Tensor, initial: Tensor, *, kind: str, reverse: bool, saves: bool
) -> list[Tensor]:
    """Return the states, given the recurrent matrix [G * H, H], its bias and the first states [S, N, H].

    With `saves`, a second result holds what `recur_gradients` needs.
    """
    k, cell = Kernel("recur", target), CELLS[kind]
    (steps, batch, width), hidden = fed.shape, r.shape[1]
    sweep = _Sweep(k, Weights(k.input(r), 1, 1, hidden, width, 0, 0, 1, hidden), steps, batch, hidden)
    inputs, offsets = sweep.by_step(k.input(fed), cell.gates), sweep.by_step(k.input(bias), cell.gates)
    first_states = sweep.by_state(k.input(initial), cell.states, 1)
    states = sweep.by_state(k.output((cell.states, steps + 1, batch, hidden)), cell.states, steps + 1)
    saved = sweep.by_step(k.output((steps, batch, max(1, cell.saved * hidden))), cell.saved) if saves else None
    products = _Parts(k.local(sweep.height, sweep.pitch), cell.gates, hidden, (0, sweep.pitch, 1))

    @k.phase(sweep.tasks)
    def _(c: Code, task: Int) -> None:
        for first, rows in sweep.own_tiles(c):
            to, source = states.address(c, (steps if reverse else 0, first, 0)), first_states.address(c, (0, first, 0))
            for state in range(cell.states):
                c.copy(to + state * states.spacing, source + state * first_states.spacing, rows * hidden)
            with c.loop(steps) as turn:
                step = steps - 1 - turn if reverse else turn
                before, after = (step + 1, step) if reverse else (step, step + 1)
                sweep.multiply(c, states.address(c, (before, first, 0)), rows, c[products.buffer], adds=False)
                for row, unit, lanes in sweep.units(c, rows):
                    example = first + row
                    given = inputs.load(c, (step, example, unit), lanes)
                    kept = _sum_each(products.load(c, (0, row, unit), lanes), offsets.load(c, (0, 0, unit), lanes))
                    moved, remembered = cell.forward(given, kept, states.load(c, (before, example, unit), lanes))
                    states.store(c, (after, example, unit), moved, lanes)
                    if saved:
                        saved.store(c, (step, example, unit), remembered, lanes)

    return k.run()


def recur_gradients(
    target: Target, dy: Tensor, states: Tensor, saved: Tensor, r: Tensor, *, kind: str, reverse: bool
) -> list[Tensor]:
    """From the states' gradient and what `recur` gave: the gradients of the first states and of `fed`.

    A GRU gives that of the recurrent product too; for the other cells it is that of `fed`.
    """
    k, cell = Kernel("recur_gradients", target), CELLS[kind]
    boundaries, batch, hidden = states.shape[1:]
    steps, width = boundaries - 1, cell.gates * hidden
    sweep = _Sweep(k, Weights(k.input(r), 1, 1, width, hidden, 0, 0, hidden, 1), steps, batch, hidden)
    incoming, history = (sweep.by_state(k.input(tensor), cell.states, boundaries) for tensor in (dy, states))
    remembered = sweep.by_step(k.input(saved), cell.saved)
    initial = sweep.by_state(k.output((cell.states, batch, hidden)), cell.states, 1)
    sums = [sweep.by_step(k.output((steps, batch, width)), cell.gates) for _ in range(2 if kind == "GRU" else 1)]
    plane = sweep.height * sweep.pitch
    carried = _Parts(k.local(cell.states, plane), cell.states, plane, (0, sweep.pitch, 1))

    @k.phase(sweep.tasks)
    def _(c: Code, task: Int) -> None:
        def gradients(boundary: Index, row: Index, unit: Index, lanes: int) -> list[Vector]:
            given = incoming.load(c, (boundary, first + row, unit), lanes)
            return _sum_each(given, carried.load(c, (0, row, unit), c.width))

        for first, rows in sweep.own_tiles(c):
            c.fill(c[carried.buffer], cell.states * plane)
            with c.loop(steps) as turn:
                step = turn if reverse else steps - 1 - turn
                before, after = (step + 1, step) if reverse else (step, step + 1)
                for row, unit, lanes in sweep.units(c, rows):
                    example = first + row
                    *by_gate, direct = cell.backward(
                        gradients(after, row, unit, lanes),
                        history.load(c, (before, example, unit), lanes),
                        history.load(c, (after, example, unit), lanes),
                        remembered.load(c, (step, example, unit), lanes),
                    )
                    for result, values in zip(sums, by_gate):
                        result.store(c, (step, example, unit), values, lanes)
                    carried.store(c, (0, row, unit), direct, c.width)
                sweep.multiply(c, sums[-1].address(c, (step, first, 0)), rows, c[carried.buffer], adds=True)
            for row, unit, lanes in sweep.units(c, rows):
                initial.store(c, (0, first + row, unit), gradients(steps if reverse else 0, row, unit, lanes), lanes)

    return k.run()
