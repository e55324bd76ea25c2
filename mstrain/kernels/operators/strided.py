"""Formulas and copies on views: whatever stands between the heavy kernels, in one pass each."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from mstrain.graph.windows import Ints
from mstrain.kernels import terms
from mstrain.kernels.codegen.code import Buffer, Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Pointer
from mstrain.kernels.codegen.totals import Maximum, Sum
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import ceil_div
from mstrain.kernels.target import Target
from mstrain.kernels.terms import OPERATIONS, Formula, Term
from mstrain.kernels.views import View, collapsed, distance, positions

_CHUNK = 2048  # floats of a long run that one unit of work takes


class Assignment(NamedTuple):
    """A formula, and the view of the result that it fills. Along an axis where that has stride 0, it is summed."""

    formula: Formula
    to: View

    def simplified(self) -> "Assignment":
        """Return the part with all views in the same, fewest axes."""
        views, last = terms.views_in(self.formula), len(self.to.shape) - 1
        apart = [last] if terms.row_reductions(self.formula) else []
        to, *joined = collapsed([view.broadcast(self.to.shape) for view in (self.to, *views)], apart)
        return Assignment(terms.with_views(self.formula, dict(zip(views, joined)).__getitem__), to)

    @property
    def summed(self) -> list[int]:
        return [axis for axis, (size, stride) in enumerate(zip(*self.to[2:])) if size > 1 and not stride]

    @property
    def is_transpose(self) -> bool:
        source = self.formula
        return isinstance(source, View) and source.strides[-1] not in (0, 1) and 1 in source.strides and not self.summed

    def is_supported(self) -> bool:
        """Tell whether `compute` takes the part."""
        part = self.simplified()
        if part.to.strides[-1] not in (0, 1) or (part.summed and terms.row_reductions(part.formula)):
            return False
        return part.is_transpose or all(view.strides[-1] in (0, 1) for view in terms.views_in(part.formula))


class _Row:
    """A formula along the last axis, at one position on the others. What is the same all along is computed once."""

    def __init__(self, c: Code, formula: Formula, locate: Callable[[View], Pointer]) -> None:
        self.c, self.parts = c, list(terms.parts(formula))
        self.addresses: dict[Formula, Pointer] = {view: locate(view) for view in terms.views_in(formula)}
        self.uniform: dict[Formula, Vector] = {}
        self._hoist()

    def _hoist(self) -> None:
        for part in (part for part in self.parts if part not in self.uniform):
            if isinstance(part, float):
                self.uniform[part] = self.c.vector(part)
            elif isinstance(part, View):
                if not part.strides[-1]:
                    self.uniform[part] = self.c.broadcast(self.addresses[part])
            elif part.op in OPERATIONS and all(operand in self.uniform for operand in part.operands):
                self.uniform[part] = self.value(part, 0, None)

    def value(self, formula: Formula, column: Index, lanes: Index | None) -> Vector:
        """Return the vector of a part that starts at `column`."""
        known = dict(self.uniform)

        def of(part: Formula) -> Vector:
            if part not in known and isinstance(part, Term) and part not in self.addresses:
                known[part] = OPERATIONS[part.op](*map(of, part.operands), *part.options)
            elif part not in known:
                known[part] = self.c.load(self.addresses[part] + column, lanes)
            return known[part]

        return of(formula)

    def reduce(self, reduction: Term, length: int, keep_at: Pointer | None) -> None:
        """Pass over the row for one reduction. Its operand is kept for later passes, if there is a place for it."""
        c, (operand,) = self.c, reduction.operands
        total = Maximum(c) if reduction.op == "RowMax" else Sum(c, length // c.width)
        for column, lanes in c.blocks(length, c.width):
            value = self.value(operand, column, lanes)
            if keep_at is not None:
                c.store(keep_at + column, value)
            total.add(value, lanes)
        if keep_at is not None:
            self.addresses[operand] = keep_at
        self.uniform[reduction] = total.overall()
        self._hoist()


class _Phases:
    def __init__(self, k: Kernel, inputs: Sequence[Buffer], result: Buffer, part: Assignment) -> None:
        self.k, self.inputs, self.result, (self.formula, self.to) = k, inputs, result, part
        *self.outer, self.length = self.to.shape
        self.work = math.prod(self.outer) * ceil_div(self.length, k.target.width) * terms.cost(self.formula)

    def _locate(self, c: Code, view: View, position: Sequence[Index]) -> Pointer:
        buffer = self.result if view is self.to else self.inputs[view.tensor]
        return c[buffer] + (distance(position, view.strides) + view.offset)

    def _add(self, counts: Sequence[int], body: Callable[[Code, list[Index]], None]) -> None:
        """Add a phase that runs `body` at each position of a grid."""
        units = math.prod(counts)
        tasks = self.k.task_count(units, self.work)

        @self.k.phase(tasks)
        def _(c: Code, task: Int) -> None:
            with c.loop(*c.share(task, tasks, units)) as unit:
                body(c, positions(unit, counts))

    def add_rows(self) -> None:
        reductions, every = terms.row_reductions(self.formula), list(terms.parts(self.formula))
        chunks = 1 if reductions else ceil_div(self.length, _CHUNK)
        kept = {
            reduction: self.k.local(self.length + self.k.target.width)
            for reduction in reductions
            if isinstance(operand := reduction.operands[0], Term)
            and sum(operand in part.operands for part in every if isinstance(part, Term)) > 1
        }

        def body(c: Code, position: list[Index]) -> None:
            *position, chunk = position
            row, to = (
                _Row(c, self.formula, lambda view: self._locate(c, view, position)),
                self._locate(c, self.to, position),
            )
            for reduction in reductions:
                row.reduce(reduction, self.length, c[kept[reduction]] if reduction in kept else None)

            def write(column: Index, lanes: Index | None) -> None:
                c.store(to + column, row.value(self.formula, column, lanes), lanes)

            if chunks > 1:
                c.each_vector(chunk * _CHUNK, c.minimum((chunk + 1) * _CHUNK, self.length), write)
            else:
                for column, lanes in c.blocks(self.length, c.width):
                    write(column, lanes)

        self._add([*self.outer, chunks], body)

    def add_sums(self, summed: Sequence[int]) -> None:
        width, is_across = self.k.target.width, not self.to.strides[-1]
        counts = [1 if axis in summed else size for axis, size in enumerate(self.outer)]

        def body(c: Code, position: list[Index]) -> None:
            *position, vector = position
            to, left = self._locate(c, self.to, position), self.length - vector * width
            total = Sum(c, math.prod(self.to.shape[axis] for axis in summed) // (width if is_across else 1))
            with contextlib.ExitStack() as nest:
                for axis in summed[: len(summed) - is_across]:
                    position[axis] = nest.enter_context(c.loop(self.outer[axis]))
                row = _Row(c, self.formula, functools.partial(self._locate, c, position=position))
                if is_across:
                    for column, lanes in c.blocks(self.length, width):
                        total.add(row.value(self.formula, column, lanes), lanes)
                else:
                    total.add(row.value(self.formula, vector * width, left if self.length % width else None))
            if is_across:
                c.store(to, total.overall(), 1)
            else:
                c.store_up_to(to + vector * width, total.by_lane(), c.int(left))

        self._add([*counts, 1 if is_across else ceil_div(self.length, width)], body)

    def add_transpose(self, source: View) -> None:
        width, axis = self.k.target.width, source.strides.index(1)
        height = self.outer[axis]
        counts = [ceil_div(size, width) if index == axis else size for index, size in enumerate(self.outer)]

        def body(c: Code, position: list[Index]) -> None:
            position[axis] = top = c.int(position[axis] * width)
            start, to = self._locate(c, source, position), self._locate(c, self.to, position)
            whole = height - height % width
            for rows, condition in ((width if whole else 0, top < whole), (height % width, top >= whole)):
                if not rows:
                    continue
                with c.when(condition):
                    for column, lanes in c.blocks(self.length, width):
                        first = start + column * source.strides[-1]
                        for i, value in enumerate(c.load_transposed(first, source.strides[-1], lanes, rows)):
                            c.store(to + (i * self.to.strides[axis] + column), value, lanes)

        self._add(counts, body)


def compute(target: Target, *arrays: jax.Array, parts: Sequence[Assignment], shape: Ints) -> list[jax.Array]:
    """Return a tensor of `shape` that `parts`, whose views are of `arrays`, fill in their order."""
    k = Kernel("strided", target)
    inputs, result = [k.input(array) for array in arrays], k.output(shape)
    for part in (part.simplified() for part in parts):
        phases = _Phases(k, inputs, result, part)
        if part.summed:
            phases.add_sums(part.summed)
        elif isinstance(part.formula, View) and part.is_transpose:
            phases.add_transpose(part.formula)
        else:
            phases.add_rows()
    return k.run()
