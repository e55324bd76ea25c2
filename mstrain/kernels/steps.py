"""Elementwise work that rides along with a kernel: on an operand as it is read, or on the result as it is written.

Tensors are seen as [rows, channels]. A step changes the running value, stores it, or adds it to per-channel sums.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple

from mstrain.kernels.activations import ACTIVATIONS
from mstrain.kernels.code import Buffer, Code, Vector
from mstrain.kernels.ir import Index, Int, Pointer, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.lookahead import Stretch
from mstrain.kernels.tile import ceil_div

Apply = Callable[[Sequence[Vector], Index, Sequence[int]], list[Vector]]
Read = Callable[[Index, Sequence[int]], list[Vector]]


class Do(StrEnum):
    """What a step does to the value v. Operands in capitals are tensors like v; the others have one float a channel."""

    BIAS = auto()  # (b): v + b
    SCALE = auto()  # (a): v * a
    AFFINE = auto()  # (a, b): v * a + b
    ADD = auto()  # (T): v + T
    MULTIPLY = auto()  # (T): v * T
    ADD_SCALED = auto()  # (T, a): v + T * a
    ACTIVATE = auto()  # (): f(v)
    SLOPE = auto()  # (T) or (T, a, b): the gradient of f for dy = v, at T or at T * a + b
    STORE = auto()  # (): gives v
    SUM = auto()  # (): gives the sum of v
    MOMENTS = auto()  # (): gives the mean and the biased variance of v
    CENTRED_SUMS = auto()  # (T, m): gives the sums of v and of v * (T - m)


RESULT_COUNTS = {Do.STORE: 1, Do.SUM: 1, Do.MOMENTS: 2, Do.CENTRED_SUMS: 2}
_READS_TENSOR = (Do.ADD, Do.MULTIPLY, Do.ADD_SCALED, Do.SLOPE, Do.CENTRED_SUMS)
_PARTIAL_ROWS = {Do.SUM: 1, Do.MOMENTS: 6, Do.CENTRED_SUMS: 2}


@dataclass(frozen=True)
class Step:
    """One step. Its operands are names in a graph, arrays in an op, and buffers in a kernel.

    Attributes:
        activation: (kind, alpha, beta), for ACTIVATE and SLOPE.
    """

    do: Do
    operands: tuple[Any, ...] = ()
    activation: tuple[str, float, float] = ("", 0.0, 0.0)

    def map(self, function: Callable[[Any], Any]) -> "Step":
        """Return the step with `function` applied to each operand."""
        return replace(self, operands=tuple(map(function, self.operands)))

    @property
    def uses_channels(self) -> bool:
        """Whether it matters which channel an element belongs to."""
        return self.do in _PARTIAL_ROWS or len(self.operands) > (self.do in _READS_TENSOR)

    @property
    def cost(self) -> int:
        """Vector operations for each vector, roughly."""
        return ACTIVATIONS[self.activation[0]].cost if self.activation[0] else 2


STORE = (Step(Do.STORE),)


class Source(NamedTuple):
    """An operand that is computed as it is read: `steps`, which give no results, applied to `tensor`."""

    tensor: Any
    steps: tuple[Step, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def map(self, function: Callable[[Any], Any]) -> "Source":
        """Return the source with `function` applied to each tensor and operand."""
        return Source(function(self.tensor), tuple(step.map(function) for step in self.steps))


class Chain:
    """Steps, bound to a kernel's buffers. Their results become its next outputs, in order."""

    def __init__(self, k: Kernel, steps: Sequence[Step], shape: Sequence[int], reuse: Buffer | None = None) -> None:
        """Bind steps for a value of `shape`. The last stored result may take the memory of `reuse`."""
        self.k, self.channels = k, shape[-1]
        self.rows = math.prod(shape[:-1])
        self.steps = [step.map(k.read) for step in steps]
        self.cost = sum(step.cost for step in steps)
        self._pitch = ceil_div(self.channels, 32) * 32
        self.is_grouped = False  # vectors may end short in the middle of a row
        self._tasks = 0
        self._partials: dict[int, Buffer] = {}
        self._results: dict[int, list[Buffer]] = {}
        for index, step in enumerate(steps):
            if step.do is Do.STORE:
                is_last = not any(later.operands or later.do is Do.STORE for later in steps[index + 1 :])
                self._results[index] = [k.output(shape, may_reuse=reuse if is_last else None)]
            elif step.do in RESULT_COUNTS:
                self._results[index] = [k.output((self.channels,)) for _ in range(RESULT_COUNTS[step.do])]

    def phase(self, tasks: int) -> Callable[[Callable[[Code, Int], None]], None]:
        """Like `Kernel.phase`, for the phase that applies the steps. Each task keeps its own partial sums."""
        self._tasks = tasks
        for index, step in enumerate(self.steps):
            if step.do in _PARTIAL_ROWS:
                self._partials[index] = self.k.scratch(tasks, _PARTIAL_ROWS[step.do], self._pitch)

        def add(body: Callable[[Code, Int], None]) -> None:
            @self.k.phase(tasks)
            def _(c: Code, task: Int) -> None:
                for index in self._partials:
                    c.fill(self._partial(c, index, task), _PARTIAL_ROWS[self.steps[index].do] * self._pitch)
                body(c, task)

            for index in self._partials:
                self._add_total_phase(index)

        return add

    def stretches(self, row: Index, rows: int, *others: Buffer) -> list[Stretch]:
        """Return what the steps read of some rows, with those rows of `others`; nothing if it stays cached."""
        if 4 * self.rows * self.channels < self.k.target.l2 // 4:
            return []
        buffers = [*others, *(step.operands[0] for step in self.steps if step.do in _READS_TENSOR)]
        start = row * self.channels
        return [Stretch(buffer, start, rows * self.channels) for buffer in buffers]

    def prefetch(self, c: Code, row: Index, rows: Sequence[int], channel: Index, columns: int) -> None:
        """Ask for what `apply` will read of some columns."""
        for stretch in {stretch.buffer: stretch for stretch in self.stretches(row, 1)}.values():
            first = c[stretch.buffer] + (stretch.start + channel)
            for offset in rows:
                for column in range(0, columns, 16):
                    c.prefetch(first + (offset * self.channels + column))

    def _partial(self, c: Code, index: int, task: Index) -> Pointer:
        return c[self._partials[index]] + task * (_PARTIAL_ROWS[self.steps[index].do] * self._pitch)

    def apply(
        self, c: Code, values: Sequence[Vector], row: Index, rows: Sequence[int], channel: Index, lanes: int
    ) -> list[Vector]:
        """Apply the steps to vectors that start at `channel` in the rows `row + rows[i]`, and return what they become."""
        with self.column(c, channel, lanes) as apply:
            return apply(values, row, rows)

    @contextlib.contextmanager
    def column(self, c: Code, channel: Index, lanes: int) -> Iterator[Apply]:
        """Yield `apply` for fixed channels, whose constants and sums stay in registers for the whole block."""
        constants = [
            [c.load(c[operand] + channel, lanes) for operand in step.operands[step.do in _READS_TENSOR :]]
            for step in self.steps
        ]
        # A load cannot take its value from a masked store that is still under way.
        stored = lanes if self.is_grouped else c.width
        sums = {
            index: _Sums(c, self._partial(c, index, c.task) + channel, self._pitch, self.steps[index].do, stored)
            for index in self._partials
        }

        def apply(values: Sequence[Vector], row: Index, rows: Sequence[int]) -> list[Vector]:
            first, results = row * self.channels + channel, []
            tensors = {i: c[step.operands[0]] + first for i, step in enumerate(self.steps) if step.do in _READS_TENSOR}
            stores = {i: c[self._results[i][0]] + first for i, step in enumerate(self.steps) if step.do is Do.STORE}
            for position, (v, offset) in enumerate(zip(values, rows)):
                for index, step in enumerate(self.steps):
                    other = c.load(tensors[index] + offset * self.channels, lanes) if index in tensors else v
                    if index in stores:
                        c.store(stores[index] + offset * self.channels, v, lanes)
                    elif index in sums:
                        sums[index].add(v, other - constants[index][0] if index in tensors else v, position, len(rows))
                    else:
                        v = _changed(step, v, other, constants[index])
                results.append(v)
            return results

        yield apply
        for partial in sums.values():
            partial.flush()

    def _add_total_phase(self, index: int) -> None:
        do, results, pitch = self.steps[index].do, self._results[index], self._pitch

        @self.k.phase()
        def _(c: Code, task: Int) -> None:
            channels, tasks = c.parameter(self.channels), c.parameter(self._tasks)
            stride = c.parameter(pitch)
            with c.loop(0, channels, c.width) as channel:

                def total(term: Callable[[list[Vector]], Vector]) -> Vector:
                    result = Variable(c.vector(0.0).widened())
                    with c.loop(tasks) as part:
                        start = c[self._partials[index]] + part * stride * _PARTIAL_ROWS[do] + channel
                        result.value += term([c.load(start + stride * row).widened() for row in range(_PARTIAL_ROWS[do])])
                    return result.value

                if do is Do.MOMENTS:
                    totals = _combined_moments(total)
                else:
                    totals = [total(lambda partial, row=row: partial[row]) for row in range(len(results))]  # type: ignore[misc]
                for result, value in zip(results, totals):
                    c.store_up_to(c[result] + channel, value.narrowed(), channels - channel)


def _changed(step: Step, v: Vector, tensor: Vector, constants: Sequence[Vector]) -> Vector:
    """Return what a step that gives no result makes of `v`."""
    c, (kind, alpha, beta) = v.code, step.activation
    match step.do:
        case Do.BIAS:
            return v + constants[0]
        case Do.SCALE:
            return v * constants[0]
        case Do.AFFINE:
            return c.fma(v, *constants)
        case Do.ADD:
            return v + tensor
        case Do.MULTIPLY:
            return v * tensor
        case Do.ADD_SCALED:
            return c.fma(tensor, constants[0], v)
        case Do.ACTIVATE:
            return ACTIVATIONS[kind].forward(v, alpha, beta)
    return ACTIVATIONS[kind].gradient(v, c.fma(tensor, *constants) if constants else tensor, alpha, beta)


class _Sums:
    """Sums in registers, on their way to a task's partial sums.

    Moments are sums of the distance from a pivot, the first value that the task met, so that a mean far from zero does
    not swallow the variance. Their partial rows are: that sum, the sum of its squares, the pivot, the count, and what
    rounding has taken from the two sums. Both grow steadily, and an error in them shifts a whole channel.
    """

    def __init__(self, c: Code, address: Pointer, pitch: int, do: Do, lanes: int) -> None:
        self.c, self.lanes = c, lanes
        self.addresses = [address + row * pitch for row in range(_PARTIAL_ROWS[do])]
        self.totals = [Variable(c.vector(-0.0)) for _ in self.addresses[:2]]  # adding to -0 costs no instruction
        self.centre = [Variable(c.load(address, lanes)) for address in self.addresses[2:4]]
        self.run: list[Vector] = []

    def add(self, v: Vector, factor: Vector, position: int, count: int) -> None:
        """Add one of a run of `count` vectors. A run is summed by itself first, which rounds less."""
        if self.centre:
            pivot, seen = self.centre
            if position == 0:
                pivot.value = pivot.value.where(seen.value > 0.0, v)
                seen.value += float(count)
            v = factor = v - pivot.value
        self.run = [self.run[0] + v, self.c.fma(v, factor, self.run[1])] if position else [v, v * factor]
        if position == count - 1:
            for total, value in zip(self.totals, self.run):
                total.value += value

    def flush(self) -> None:
        c, lanes = self.c, self.lanes
        for index, total in enumerate(self.totals):
            before, added = c.load(self.addresses[index], lanes), total.value
            after = before + added
            c.store(self.addresses[index], after, lanes)
            if self.centre:
                lost = self.addresses[4 + index]
                c.store(lost, c.load(lost, lanes) + (added - (after - before)), lanes)
        for address, variable in zip(self.addresses[2:], self.centre):
            c.store(address, variable.value, lanes)


def _combined_moments(total: Callable[[Callable[[list[Vector]], Vector]], Vector]) -> list[Vector]:
    """Move each task's sums from its pivot to the mean."""
    rows = total(lambda part: part[3])
    mean = total(lambda part: part[2] * part[3] + part[0] + part[4]) / rows

    def spread(part: list[Vector]) -> Vector:
        first, second, pivot, count, first_lost, second_lost = part
        shift, distances = pivot - mean, first + first_lost
        return second + second_lost + shift * (distances + distances + shift * count)

    return [mean, (total(spread) / rows).at_least(rows - rows)]


class Reader:
    """A source, bound to a kernel's buffers."""

    def __init__(self, k: Kernel, source: Source, shape: Sequence[int] | None = None) -> None:
        self.shape = tuple(shape or source.shape)
        self.buffer, self.channels = k.read(source.tensor), self.shape[-1]
        self.chain = Chain(k, source.steps, self.shape)
        self.is_plain = not source.steps

    def read(self, c: Code, row: Index, rows: Sequence[int], channel: Index, lanes: int) -> list[Vector]:
        """Return the vectors that start at `channel` in the rows `row + rows[i]`."""
        with self.column(c, channel, lanes) as read:
            return read(row, rows)

    @contextlib.contextmanager
    def column(self, c: Code, channel: Index, lanes: int) -> Iterator[Read]:
        """Yield `read` for fixed channels, whose constants stay in registers for the whole block."""

        def read(row: Index, rows: Sequence[int]) -> list[Vector]:
            first = c[self.buffer] + (row * self.channels + channel)
            return apply([c.load(first + offset * self.channels, lanes) for offset in rows], row, rows)

        with self.chain.column(c, channel, lanes) as apply:
            yield read

    def stretches(self, row: Index, rows: int) -> list[Stretch]:
        """Return the memory behind some rows."""
        return self.chain.stretches(row, rows, self.buffer)

    def copy(self, c: Code, row: Index, count: Index, destination: Pointer, pitch: int) -> None:
        """Compute `count` rows into memory whose rows are `pitch` floats apart."""
        if self.is_plain and pitch == self.channels and isinstance(count, int):
            c.copy(destination, c[self.buffer] + row * pitch, count * pitch)
            return
        for start, length in c.runs(count, 4):
            for channel, lanes in c.blocks(self.channels, c.width):
                at = destination + (start * pitch + channel)
                for offset, value in enumerate(self.read(c, row + start, range(length), channel, lanes)):
                    c.store(at + offset * pitch, value, lanes)
