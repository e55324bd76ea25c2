"""The loop over time of a recurrent layer, and its gradient. The products with the inputs are ordinary matmuls.

For T steps, N examples, G gates and H hidden units, `fed` [T, N, G * H] is what the inputs add to the gates. `states`
[S, T + 1, N, H] holds h, and an LSTM's c, at each boundary between steps. Examples never meet, so a task takes a few
of them through all steps. But each would read all of the matrix in every step, so a large one is shared out instead.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mstrain.kernels.codegen.code import Buffer, Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.cells import CELLS, Vectors
from mstrain.kernels.parts.packing import PanelPacking
from mstrain.kernels.parts.tile import Loop, multiply, store_tile
from mstrain.kernels.parts.tiling import Panels, choose_tile, row_shapes
from mstrain.kernels.parts.weights import Weights
from mstrain.kernels.sizes import FLOAT_BYTES, ceil_div, lanes_of, round_up
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor
from mstrain.kernels.views import distance

Place = tuple[Index, Index, Index]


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


class _Share(NamedTuple):
    """What a task does in one phase: some examples, and their hidden units of some panels, for some turns."""

    first: Index
    rows: int
    panels: tuple[Index, Index]
    turns: tuple[Index, Index]


class _Sweep:
    """What both directions of differentiation share: a packed matrix, and the tasks that go through time.

    Attributes:
        by_units: The tasks share out the hidden units, and each turn is a phase.
        rows: The most examples that a task has at once.
        pitch: Floats in a row of products.
    """

    def __init__(self, k: Kernel, r: Tensor, batch: int, turns: int, *, backward: bool) -> None:
        target, (width, hidden) = k.target, r.shape
        self.k, self.batch, self.turns, self.hidden = k, batch, turns, hidden
        is_large = FLOAT_BYTES * r.size >= (2 * target.l2 if batch >= target.threads else target.l2 // 4)
        self.by_units = is_large and target.threads > 1
        if backward:
            matrix = Weights(k.input(r), 1, 1, width, hidden, 0, 0, hidden, 1)
        else:  # a task needs all gates of its units
            columns = hidden if self.by_units else width
            matrix = Weights(k.input(r), width // columns, 1, hidden, columns, columns * hidden, 0, 1, hidden)
        shapes, shares = row_shapes(batch), target.threads
        if not self.by_units:
            shapes, shares = row_shapes(ceil_div(batch, target.threads)), 1
        self.height, vectors = choose_tile(target, shapes, matrix.columns, matrix.depth, matrix.depth, shares=shares)
        self.packing = PanelPacking(matrix, vectors * target.width)
        self.packed, self.panels = self.packing.packed(k), self.packing.panels._replace(groups=1)
        self.rows = batch if self.by_units else self.height
        self.pitch = round_up(matrix.groups * matrix.columns, self.panels.size) + self.panels.size

    def add_phases(self, body: Callable[[Code, _Share], None]) -> None:
        if self.by_units:
            self._add_phase_for_each_turn(body)
        else:
            self._add_phase_for_all_turns(body)

    def _add_phase_for_each_turn(self, body: Callable[[Code, _Share], None]) -> None:
        tasks = min(self.panels.total, self.k.target.threads)

        @self.k.repeated_phase(tasks, self.turns)
        def _(c: Code, task: Int, turn: Int) -> None:
            body(c, _Share(0, self.batch, c.share(task, tasks, self.panels.total), (turn, turn + 1)))

    def _add_phase_for_all_turns(self, body: Callable[[Code, _Share], None]) -> None:
        k, tiles = self.k, Panels(1, self.batch, self.height)
        work = self.batch * self.packing.nbytes / (FLOAT_BYTES * k.target.width)
        tasks = k.task_count(tiles.total, self.turns * work)

        @k.phase(tasks)
        def _(c: Code, task: Int) -> None:
            for _, _, first, rows in tiles.each(c, *c.share(task, tasks, tiles.total)):
                body(c, _Share(first, rows, (0, self.panels.total), (0, self.turns)))

    def multiply(self, c: Code, share: _Share, left: Pointer, result: Pointer, *, adds: bool) -> None:
        """Multiply dense rows by the share's panels, into or on top of rows that are `pitch` floats apart."""
        matrix = self.packing.weights
        with c.loop(matrix.groups) as gate:
            for panel, _, column, columns in self.panels.each(c, *share.panels):
                lanes = [c.width] * len(lanes_of(columns, c.width))
                right = c[self.packed] + (gate * self.panels.total + panel) * self.packing.shape[1]
                for row, rows in c.blocks(share.rows, self.height):
                    first, start = result + (row * self.pitch + gate * matrix.columns + column), None
                    if adds:
                        places = [[r * self.pitch + v * c.width for r in range(rows)] for v in range(len(lanes))]
                        start = [[c.load(first + place) for place in vector] for vector in places]
                    offsets, loop = [r * matrix.depth for r in range(rows)], Loop(matrix.depth, 1, sum(lanes))
                    sums = multiply(c, left + row * matrix.depth, offsets, right, lanes, [loop], start)
                    store_tile(c, first, self.pitch, sums, lanes)

    def units(self, c: Code, share: _Share) -> Iterator[tuple[Int, Index, int]]:
        """Loop over a share's hidden units, as (row, first unit, lanes)."""
        vectors, per_panel = Panels(1, self.hidden, c.width), self.panels.size // c.width
        start, stop = (panel * per_panel for panel in share.panels)
        with c.loop(share.rows) as row:
            for _, _, unit, lanes in vectors.each(c, start, c.minimum(stop, vectors.total)):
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
    (steps, batch), hidden = fed.shape[:2], r.shape[1]
    sweep = _Sweep(k, r, batch, steps + 1, backward=False)
    inputs, offsets = sweep.by_step(k.input(fed), cell.gates), sweep.by_step(k.input(bias), cell.gates)
    first_states = sweep.by_state(k.input(initial), cell.states, 1)
    states = sweep.by_state(k.output((cell.states, steps + 1, batch, hidden)), cell.states, steps + 1)
    saved = sweep.by_step(k.output((steps, batch, max(1, cell.saved * hidden))), cell.saved) if saves else None
    products = _Parts(k.local(sweep.rows, sweep.pitch), cell.gates, hidden, (0, sweep.pitch, 1))

    def advance(c: Code, share: _Share, step: Int) -> None:
        before, after = (step + 1, step) if reverse else (step, step + 1)
        sweep.multiply(c, share, states.address(c, (before, share.first, 0)), c[products.buffer], adds=False)
        for row, unit, lanes in sweep.units(c, share):
            example = share.first + row
            given = inputs.load(c, (step, example, unit), lanes)
            kept = _sum_each(products.load(c, (0, row, unit), lanes), offsets.load(c, (0, 0, unit), lanes))
            moved, remembered = cell.forward(given, kept, states.load(c, (before, example, unit), lanes))
            states.store(c, (after, example, unit), moved, lanes)
            if saved:
                saved.store(c, (step, example, unit), remembered, lanes)

    @sweep.add_phases
    def _(c: Code, share: _Share) -> None:
        with c.loop(*share.turns) as turn:
            with c.when(turn.equals(0)):
                for row, unit, lanes in sweep.units(c, share):
                    values = first_states.load(c, (0, share.first + row, unit), lanes)
                    states.store(c, (steps if reverse else 0, share.first + row, unit), values, lanes)
            with c.when(turn > 0):
                advance(c, share, steps - turn if reverse else turn - 1)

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
    sweep = _Sweep(k, r, batch, steps + 1, backward=True)
    incoming, history = (sweep.by_state(k.input(tensor), cell.states, boundaries) for tensor in (dy, states))
    remembered = sweep.by_step(k.input(saved), cell.saved)
    initial = sweep.by_state(k.output((cell.states, batch, hidden)), cell.states, 1)
    sums = [sweep.by_step(k.output((steps, batch, width)), cell.gates) for _ in range(2 if kind == "GRU" else 1)]
    carried = _Parts(k.scratch(cell.states, batch, sweep.pitch), cell.states, batch * sweep.pitch, (0, sweep.pitch, 1))

    def gradients(c: Code, boundary: Index, example: Index, unit: Index, lanes: int) -> list[Vector]:
        given = incoming.load(c, (boundary, example, unit), lanes)
        return _sum_each(given, carried.load(c, (0, example, unit), c.width))

    def go_back(c: Code, share: _Share, step: Int) -> None:
        before, after = (step + 1, step) if reverse else (step, step + 1)
        for row, unit, lanes in sweep.units(c, share):
            example = share.first + row
            *by_gate, direct = cell.backward(
                gradients(c, after, example, unit, lanes),
                history.load(c, (before, example, unit), lanes),
                history.load(c, (after, example, unit), lanes),
                remembered.load(c, (step, example, unit), lanes),
            )
            for result, values in zip(sums, by_gate):
                result.store(c, (step, example, unit), values, lanes)
            carried.store(c, (0, example, unit), direct, c.width)

    @sweep.add_phases
    def _(c: Code, share: _Share) -> None:
        # A step's product needs all its units, so it opens the next turn.
        with c.loop(*share.turns) as turn:
            with c.when(turn.equals(0)):
                for row, unit, _ in sweep.units(c, share):
                    carried.store(c, (0, share.first + row, unit), [c.vector(0.0)] * cell.states, c.width)
            with c.when(turn > 0):
                last = sums[-1].address(c, (turn - 1 if reverse else steps - turn, share.first, 0))
                sweep.multiply(c, share, last, carried.address(c, (0, share.first, 0)), adds=True)
            with c.when(turn < steps):
                go_back(c, share, turn if reverse else steps - 1 - turn)
            with c.when(turn.equals(steps)):
                for row, unit, lanes in sweep.units(c, share):
                    values = gradients(c, steps if reverse else 0, share.first + row, unit, lanes)
                    initial.store(c, (0, share.first + row, unit), values, lanes)

    return k.run()
