"""Formulas and copies on views: whatever stands between the heavy kernels, in one pass each."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mstrain.graph import TensorType
from mstrain.kernels import terms
from mstrain.kernels.codegen.code import SHORT_STRIDE, Buffer, Code
from mstrain.kernels.codegen.ir import Index, Int, Pointer
from mstrain.kernels.codegen.totals import Fold, Maximum, Sum
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import ceil_div, split
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor
from mstrain.kernels.terms import Formula, Term
from mstrain.kernels.views import View, collapsed, distance, positions

_CHUNK = 2048  # floats of a long run that one unit of work takes
_TOTALS = 4  # vectors that a long reduction keeps side by side, so that it uses whole runs of cache lines
_LONG_WORK = 1 << 14  # vector operations, from which on more code or another kernel pays
_JOINED_ROWS = 64
_NEUTRAL: dict[str, dict[str, float]] = {
    "float32": {"Mul": 1.0, "Maximum": -math.inf, "Minimum": math.inf},
    "int32": {"Add": 0, "Mul": 1, "Maximum": -(2**31), "Minimum": 2**31 - 1},
    "bool": {"Or": False, "And": True},
}
LOAD = "Load"
"""The operation of a gather. It reads its first operand, a view, further on by as many elements as its second says."""


class Assignment(NamedTuple):
    """A formula, and the view of the result that it fills. A view whose tensor is None is one of the result.

    Attributes:
        reduction: The operation that combines the values along the axes where `to` has stride 0.
        shift: The elements by which each place of `to` is moved, in a scatter.
        in_order: The formula reads what earlier positions have written, or they write the same places.
    """

    formula: Formula
    to: View
    reduction: str = ""
    shift: Formula = 0
    in_order: bool = False

    @property
    def views(self) -> list[View]:
        return [self.to, *terms.views_in(self.formula), *terms.views_in(self.shift)]

    def with_views(self, change: Callable[[View], View]) -> "Assignment":
        formula, shift = terms.with_views(self.formula, change), terms.with_views(self.shift, change)
        return self._replace(formula=formula, to=change(self.to), shift=shift)

    def simplified(self) -> "Assignment":
        """Return the assignment with all views in the same, fewest axes."""
        views = self.views
        apart = [len(self.to.shape) - 1] if terms.row_reductions(self.formula) else []
        joined = collapsed([view.broadcast(self.to.shape) for view in views], apart)
        to = joined[0]
        # Short rows are reduced many at a time, each in a lane.
        if self.reduction and to.strides[-2:] == (1, 0) and to.shape[-1] <= SHORT_STRIDE < to.shape[-2]:
            joined = [view.mirrored for view in joined]
        return self.with_views(dict(zip(views, joined)).__getitem__)

    @property
    def reduced_axes(self) -> list[int]:
        if not self.reduction:
            return []
        return [axis for axis, size in enumerate(self.to.shape) if size > 1 and not self.to.strides[axis]]

    @property
    def is_scalar(self) -> bool:
        """Whether a simplified assignment must store its elements one by one."""
        if self.reduction or self.to.shape[-1] == 1:
            return False
        moves_rows = self.shift != 0 and not any(view.strides[-1] for view in terms.views_in(self.shift))
        return self.to.strides[-1] != 1 or (self.in_order and not moves_rows)


class _Row:
    """A formula along the last axis, at one position on the others. What is the same all along is computed once."""

    def __init__(self, c: Code, formula: Formula, locate: Callable[[View], Pointer]) -> None:
        self.c = c
        self.parts = [part for part in terms.parts(formula) if not terms.is_number(part)]
        self.addresses: dict[Formula, Pointer] = {view: locate(view) for view in terms.views_in(formula)}
        self.uniform: dict[Formula, Any] = {}
        self._hoist()

    def _is_uniform(self, part: Formula) -> bool:
        return terms.is_number(part) or part in self.uniform

    def _hoist(self) -> None:
        for part in self.parts:
            if part in self.uniform:
                continue
            if isinstance(part, Term):
                is_uniform = part.op not in terms.ROW_REDUCTIONS and all(map(self._is_uniform, part.operands))
            else:
                is_uniform = isinstance(part, View) and not part.strides[-1]
            if is_uniform:
                self.uniform[part] = self.value(part, 0, None)

    def value(self, formula: Formula, column: Index, lanes: Index | None) -> Any:
        """Return the vector of a part that starts at `column`."""
        c, known = self.c, dict(self.uniform)

        def load(view: View, shift: Formula = 0) -> Any:
            stride = view.strides[-1]
            start = self.addresses[view] + column * stride
            if not self._is_uniform(shift):
                return c.load_strided(start, stride, lanes, of(shift))
            if shift != 0:
                start += of(shift).first()
            return c.load_strided(start, stride, lanes)

        def of(part: Any) -> Any:
            if terms.is_number(part):
                return c.constant(part)
            if part not in known:
                if isinstance(part, View):
                    known[part] = load(part)
                elif part in self.addresses:
                    known[part] = c.load(self.addresses[part] + column, lanes)
                elif part.op == LOAD:
                    known[part] = load(*part.operands)
                else:
                    known[part] = terms.operate(part, [of(operand) for operand in part.operands])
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


def _is_shared(operand: Formula, formula: Formula) -> bool:
    """Whether a computed part has several readers in a formula."""
    readers = [part for part in terms.parts(formula) if isinstance(part, Term) and operand in part.operands]
    return isinstance(operand, Term) and len(readers) > 1


class _Phases:
    """The ways to add the phase of one simplified assignment."""

    def __init__(self, k: Kernel, inputs: Sequence[Buffer], result: Buffer, part: Assignment) -> None:
        self.k, self.inputs, self.result, self.part = k, inputs, result, part
        self.formula, self.to = part.formula, part.to
        *self.outer, self.length = self.to.shape
        self.work = math.prod(self.outer) * ceil_div(self.length, k.target.width) * terms.cost(self.formula)

    def _locate(self, c: Code, view: View, position: Sequence[Index]) -> Pointer:
        buffer = self.result if view.tensor is None else self.inputs[view.tensor]
        # As a parameter, the offset lets the pieces of a concatenation share their code.
        offset = c.parameter(view.offset) if view.offset else 0
        return c[buffer] + (distance(position, view.strides) + offset)

    def _add(self, counts: Sequence[int], body: Callable[[Code, list[Index]], None]) -> None:
        """Add a phase that runs `body` at each position of a grid."""
        units = math.prod(counts)
        tasks = 1 if self.part.in_order else self.k.task_count(units, self.work)

        @self.k.phase(tasks)
        def _(c: Code, task: Int) -> None:
            with c.loop(*c.share(task, tasks, units)) as unit:
                body(c, positions(unit, counts))

    def add_rows(self) -> None:
        reductions = terms.row_reductions(self.formula)
        chunks = 1 if reductions else ceil_div(self.length, _CHUNK)
        shared = [reduction for reduction in reductions if _is_shared(reduction.operands[0], self.formula)]
        kept = {reduction: self.k.local(self.length + self.k.target.width) for reduction in shared}

        def body(c: Code, position: list[Index]) -> None:
            *position, chunk = position
            locate = functools.partial(self._locate, c, position=position)
            row, to = _Row(c, self.formula, locate), locate(self.to)
            if self.part.shift != 0:
                to += _Row(c, self.part.shift, locate).value(self.part.shift, 0, None).first()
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

    def _total(self, c: Code, vectors: int) -> Sum | Fold:
        op, dtype = self.part.reduction, self.result.dtype.name
        if (op, dtype) == ("Add", "float32"):
            return Sum(c, vectors)
        return Fold(c, terms.OPERATIONS_BY_DTYPE[dtype][op], _NEUTRAL[dtype][op])

    @contextlib.contextmanager
    def _each_row(self, c: Code, position: list[Index], axes: Sequence[int]) -> Iterator[_Row]:
        """Loop over the rows along some outer axes, at `position` on the others."""
        position = list(position)
        with contextlib.ExitStack() as nest:
            for axis in axes:
                position[axis] = nest.enter_context(c.loop(self.outer[axis]))
            yield _Row(c, self.formula, functools.partial(self._locate, c, position=position))

    def add_reduction(self, reduced: Sequence[int]) -> None:
        counts = [1 if axis in reduced else size for axis, size in enumerate(self.outer)]
        size = math.prod(self.to.shape[axis] for axis in reduced)
        if self.to.strides[-1]:
            self._add_column_reduction(counts, reduced, size)
            return

        def body(c: Code, position: list[Index]) -> None:
            total = self._total(c, size // c.width)
            with self._each_row(c, position, [axis for axis in reduced if axis < len(counts)]) as row:
                for column, lanes in c.blocks(self.length, c.width):
                    total.add(row.value(self.formula, column, lanes), lanes)
            c.store(self._locate(c, self.to, position), total.overall(), 1)

        self._add(counts, body)

    def _add_column_reduction(self, counts: Sequence[int], reduced: Sequence[int], size: int) -> None:
        """The last axis is kept, so each lane has a total of its own."""
        target = self.k.target
        vectors = ceil_div(self.length, target.width)
        is_wide = vectors >= _TOTALS and math.prod(counts) * vectors >= 2 * _TOTALS * target.threads
        span = target.width * (_TOTALS if is_wide and self.work >= _LONG_WORK else 1)

        def body(c: Code, position: list[Index]) -> None:
            *position, number = position
            columns = [c.int(number) * span + start for start in range(0, span, c.width)]
            totals = [self._total(c, size) for _ in columns]
            with self._each_row(c, position, reduced) as row:
                for column, total in zip(columns, totals):
                    total.add(row.value(self.formula, column, self.length - column if self.length % span else None))
            to = self._locate(c, self.to, position)
            for column, total in zip(columns, totals):
                c.store_up_to(to + column, total.by_lane(), self.length - column)

        self._add([*counts, ceil_div(self.length, span)], body)

    def add_transpose(self, source: View) -> None:
        width, axis = self.k.target.width, source.strides.index(1)
        height = self.outer[axis]
        counts = [ceil_div(size, width) if index == axis else size for index, size in enumerate(self.outer)]

        def body(c: Code, position: list[Index]) -> None:
            position[axis] = top = c.int(position[axis] * width)
            start, to = self._locate(c, source, position), self._locate(c, self.to, position)
            if start.dtype.itemsize == 4:  # int32 moves as the bits of floats, which hold all narrower integers
                start, to = start.view(np.float32), to.view(np.float32)
            for rows, _ in split(height, width):
                with c.when(c.minimum(width, height - top).equals(rows)):
                    for column, lanes in c.blocks(self.length, width):
                        first = start + column * source.strides[-1]
                        square = [c.load(first + i * source.strides[-1], rows) for i in range(lanes)]
                        for i, value in enumerate(c.transposed(square)[:rows]):
                            c.store(to + (i * self.to.strides[axis] + column), value, lanes)

        self._add(counts, body)


def _with_longer_rows(k: Kernel, inputs: list[Buffer], arrays: Sequence[Tensor], part: Assignment) -> Assignment:
    """Join rows that would leave most lanes empty, as an image's three channels do.

    An operand that is the same in each of them, such as a scale for each channel, is first written out for the joined row.
    """
    *outer, length = part.to.shape
    is_plain = not (part.reduction or part.in_order or terms.row_reductions(part.formula))
    if not (
        is_plain and outer and length < k.target.width and math.prod(outer) * terms.cost(part.formula) >= _LONG_WORK
    ):
        return part
    joined = math.gcd(outer[-1], _JOINED_ROWS)
    repeated = [view for view in part.views if view.strides[-2] != length * view.strides[-1]]
    is_gather = any(isinstance(term, Term) and term.op == LOAD for term in terms.parts(part.formula))
    if (
        is_gather
        or not 1 < joined <= outer[-1] // 8
        or any(view.strides[-2] or view.tensor is None for view in repeated)
    ):
        return part

    def lengthened(view: View) -> View:
        *strides, _, stride = view.strides
        shape = (*outer[:-1], outer[-1] // joined, joined * length)
        if view not in repeated:
            return view._replace(shape=shape, strides=(*strides, joined * length * stride, stride))
        distinct = tuple(size if step else 1 for size, step in zip(outer, strides))
        kind = TensorType((*distinct, joined, length), arrays[view.tensor].dtype)
        copy = Assignment(view._replace(tensor=0, shape=kind.shape), View.whole(None, kind.shape))
        inputs.append(k.input(*compute(k.target, arrays[view.tensor], parts=[copy], kind=kind)))
        return View.whole(len(inputs) - 1, (*distinct, 1, joined * length)).broadcast(shape)

    return part.with_views(functools.cache(lengthened)).simplified()


def compute(target: Target, *arrays: Tensor, parts: Sequence[Assignment], kind: TensorType) -> list[Tensor]:
    """Return a tensor that `parts`, whose views are of `arrays`, fill in their order."""
    k = Kernel("strided", target)
    inputs, result = [k.input(array) for array in arrays], k.output(*kind)
    for part in parts:
        part = _with_longer_rows(k, inputs, arrays, part.simplified())
        if part.is_scalar:
            part = part.with_views(lambda view: view._replace(shape=(*view.shape, 1), strides=(*view.strides, 0)))
        phases, source = _Phases(k, inputs, result, part), part.formula
        if part.reduced_axes:
            phases.add_reduction(part.reduced_axes)
        elif isinstance(source, View) and source.is_transposed and not part.in_order:
            phases.add_transpose(source)
        else:
            phases.add_rows()
    return k.run()
