"""Max and average pools over one or two space axes, and their gradients."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from mstrain.graph.windows import Geometry, Ints
from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Variable
from mstrain.kernels.codegen.totals import Sum
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.axes import Axis, axes_of
from mstrain.kernels.parts.chain import Apply, Chain, Read, SourceReader
from mstrain.kernels.parts.tiling import Panels
from mstrain.kernels.sizes import FLOAT_BYTES, ceil_div, even_size
from mstrain.kernels.steps import STORE, Source, Step
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor

_UNROLLED_TAPS = 16
_RUN = 16  # results along a line that are done for one vector of channels before the next


def _cells(c: Code, axis: Axis, position: Index, unroll: bool) -> Iterator[Index]:
    """Loop over the cells of the input that a window covers along one axis."""
    first = c.int(position) * axis.stride - axis.pad
    if unroll and not axis.needs_zeros:
        yield from (first + tap for tap in range(axis.window))
        return
    with c.loop(c.maximum(first, 0), c.minimum(first + axis.window, axis.size)) as cell:
        yield cell


def _window(c: Code, axes: Sequence[Axis], line: Index, position: Index) -> Iterator[Index]:
    """Loop over the pixels of an image that a window covers, in row-major order."""
    y, x = axes
    unroll = y.window * x.window <= _UNROLLED_TAPS
    for cell_y in _cells(c, y, line, unroll):
        for cell_x in _cells(c, x, position, unroll):
            yield cell_y * x.size + cell_x


def _has_few_cells(axes: Sequence[Axis]) -> bool:
    """Tell whether each window is small enough to unroll, and meets the input."""
    meets_input = all(a.pad < a.window and (a.results - 1) * a.stride - a.pad < a.size for a in axes)
    return meets_input and axes[0].window * axes[1].window <= _UNROLLED_TAPS


def _window_of_maximum(c: Code, axes: Sequence[Axis], line: Index, position: Index) -> Iterator[Index]:
    """Like `_window`, but in a small one the nearest pixel stands for padding, which needs no loops."""
    if not _has_few_cells(axes):
        yield from _window(c, axes, line, position)
        return

    def cells(axis: Axis, result: Index) -> list[Int]:
        reached = [c.int(result) * axis.stride + (tap - axis.pad) for tap in range(axis.window)]
        return [c.minimum(c.maximum(cell, 0), axis.size - 1) for cell in reached] if axis.needs_zeros else reached

    lines, positions = cells(axes[0], line), cells(axes[1], position)
    yield from (cell_y * axes[1].size + cell_x for cell_y in lines for cell_x in positions)


def _covering(c: Code, axis: Axis, first: Index, last: Index) -> tuple[Index, Index]:
    """Return the start and stop of the results whose windows cover any of the cells from `first` to `last`."""
    if axis.results == 1 and axis.window - axis.pad >= axis.size:
        return 0, 1
    start = c.maximum(first + (axis.pad - axis.window + axis.stride), 0) // axis.stride
    return start, c.minimum((last + axis.pad) // axis.stride + 1, axis.results)


def _each_result(
    result: Chain, readers: Sequence[SourceReader], grid: tuple[int, int, int], taps: int, body: Callable[..., None]
) -> None:
    """Add a phase that runs `body(code, image, line, position, apply, *reads)` for every vector of a grid."""
    k, (batch, height, width) = result.k, grid
    lines = batch * height
    tasks = k.task_count(lines, lines * width * ceil_div(result.channels, k.target.width) * (2 * taps + result.cost))

    @result.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.loop(*c.share(task, tasks, lines)) as line:
            for first, count in c.blocks(width, even_size(width, _RUN)):
                for channel, lanes in c.blocks(result.channels, c.width):
                    with contextlib.ExitStack() as stack:
                        columns = [stack.enter_context(reader.column(c, channel, lanes)) for reader in readers]
                        apply = stack.enter_context(result.column(c, channel, lanes))
                        with c.loop(count) as position:
                            body(c, line // height, line % height, position + first, apply, *columns)


def _weight(c: Code, divisors: Sequence[Ints], line: Index, position: Index) -> Vector:
    """Return one over the number of cells that a window of an average pool counts."""
    counts = [
        along[0] if len(set(along)) == 1 else c.load_int(c.table(along) + place)
        for along, place in zip(reversed(divisors), (position, line))
    ]
    cells = counts[0] * counts[1] if len(counts) > 1 else counts[0]
    return c.vector(1 / cells) if isinstance(cells, int) else 1.0 / c.to_float(cells)


def _larger(best: Vector, value: Vector) -> Vector:
    return value.where((value > best) | value.is_nan(), best)


def _claim(value: Vector, best: Vector, left: Vector) -> tuple[Vector, Vector]:
    """Return the share of a window's gradient that a cell takes, and what is `left` for later cells."""
    wins = value.equals(best) | value.is_nan()
    return left.where(wins), left.code.vector(0.0).where(wins, left)


def pool(
    target: Target, x: Source, path: Geometry, divisors: Sequence[Ints] = (), steps: Sequence[Step] = STORE
) -> list[Tensor]:
    """Return the results of `steps` on a pool whose windows are not dilated.

    It is an average pool if `divisors` give, for each axis, the cells that each window counts; else a max pool.
    """
    k = Kernel("pool", target)
    reader, result = SourceReader(k, x), Chain(k, steps, (x.shape[0], *path.out_sizes, x.shape[-1]))
    vertical, horizontal = axes = axes_of(x.shape[1:-1], path)[1:]
    taps = vertical.window * horizontal.window

    def body(c: Code, image: Int, line: Int, position: Int, apply: Apply, read: Read) -> None:
        total, best = Sum(c, taps), Variable(c.vector(-math.inf))
        for pixel in (_window if divisors else _window_of_maximum)(c, axes, line, position):
            (value,) = read(image * (vertical.size * horizontal.size) + pixel, [0])
            if divisors:
                total.add(value)
            else:
                best.value = _larger(best.value, value)
        value = total.by_lane() * _weight(c, divisors, line, position) if divisors else best.value
        apply([value], (image * vertical.results + line) * horizontal.results + position, [0])

    _each_result(result, [reader], (x.shape[0], vertical.results, horizontal.results), taps, body)
    return k.run()


def average_pool_gradient(
    target: Target, dy: Tensor, sizes: Ints, path: Geometry, divisors: Sequence[Ints], steps: Sequence[Step] = STORE
) -> list[Tensor]:
    """Return the results of `steps` on the gradient of an input whose space axes have `sizes`."""
    k = Kernel("average_pool_gradient", target)
    reader, result = SourceReader(k, Source(dy)), Chain(k, steps, (dy.shape[0], *sizes, dy.shape[-1]))
    _, y, x = axes_of(sizes, path)

    def body(c: Code, image: Int, cell_y: Int, cell_x: Int, apply: Apply, read: Read) -> None:
        total = Variable(c.vector(0.0))
        with c.loop(*_covering(c, y, cell_y, cell_y)) as line, c.loop(*_covering(c, x, cell_x, cell_x)) as position:
            (value,) = read((image * y.results + line) * x.results + position, [0])
            total.value = c.fma(value, _weight(c, divisors, line, position), total.value)
        apply([total.value], (image * y.size + cell_y) * x.size + cell_x, [0])

    _each_result(result, [reader], (dy.shape[0], y.size, x.size), 2, body)
    return k.run()


def max_pool_gradient(
    target: Target, dy: Source, x: Source, path: Geometry, steps: Sequence[Step] = STORE
) -> list[Tensor]:
    """Return the results of `steps` on the gradient of `x`. Each window's gradient goes to its first maximum."""
    k = Kernel("max_pool_gradient", target)
    gradient, inputs, result = SourceReader(k, dy), SourceReader(k, x), Chain(k, steps, x.shape)
    axes = axes_of(x.shape[1:-1], path)[1:]
    tiles_input = all(a.pad == 0 and a.window == a.stride and a.results * a.stride == a.size for a in axes)
    if tiles_input and axes[0].window * axes[1].window <= _UNROLLED_TAPS:
        _add_disjoint_phase(gradient, inputs, result, axes)
    else:
        _add_scatter_phase(gradient, inputs, result, axes)
    return k.run()


def _add_disjoint_phase(gradient: SourceReader, inputs: SourceReader, result: Chain, axes: Sequence[Axis]) -> None:
    y, x = axes
    rows = [a * x.size + b for a, b in itertools.product(range(y.window), range(x.window))]

    def body(
        c: Code, image: Int, line: Int, position: Int, apply: Apply, read_input: Read, read_gradient: Read
    ) -> None:
        row = (image * y.size + line * y.stride) * x.size + position * x.stride
        values = read_input(row, rows)
        best = functools.reduce(_larger, values)
        (left,) = read_gradient((image * y.results + line) * x.results + position, [0])
        shares = []
        for value in values:
            share, left = _claim(value, best, left)
            shares.append(share)
        apply(shares, row, rows)

    _each_result(result, [inputs, gradient], (inputs.shape[0], y.results, x.results), 3 * len(rows), body)


def _add_scatter_phase(gradient: SourceReader, inputs: SourceReader, result: Chain, axes: Sequence[Axis]) -> None:
    """Windows overlap, so a task sums the gradient of a band of lines and one vector of channels in its own memory.

    The band's margins hold what its windows reach beyond it.
    """
    (y, x), k = axes, result.k
    fitting = k.target.l2 // 2 // (FLOAT_BYTES * x.size * result.channels)
    band, margin = even_size(y.size, max(fitting, 4 * y.window), y.stride), y.window - 1
    bands, cells = ceil_div(y.size, band), min(y.size, band + 2 * margin) * x.size
    values, sums = k.local(cells, k.target.width), k.local(cells, k.target.width)
    planes = Panels(inputs.shape[0] * bands, result.channels, k.target.width)
    tasks = k.task_count(planes.total, planes.total * cells * (4 + 6 * y.window * x.window / (y.stride * x.stride)))

    def scatter(c: Code, first_pixel: Int, line: Int, position: Int, incoming: Vector) -> None:
        best, unclaimed = Variable(c.vector(-math.inf)), Variable(incoming)
        for pixel in _window_of_maximum(c, axes, line, position):
            best.value = best.value.at_least(c.load(c[values] + (pixel - first_pixel) * c.width))
        for pixel in _window_of_maximum(c, axes, line, position):
            cell = (pixel - first_pixel) * c.width
            wins = c.load(c[values] + cell).equals(best.value)
            c.store(c[sums] + cell, c.load(c[sums] + cell) + unclaimed.value.where(wins))
            unclaimed.value = unclaimed.value.where(~wins)

    @result.phase(tasks)
    def _(c: Code, task: Int) -> None:
        for _, unit, channel, lanes in planes.each(c, *c.share(task, tasks, planes.total)):
            image, top = c.int(unit) // bands, c.int(unit) % bands * band
            bottom, first_row = c.minimum(top + band, y.size), image * (y.size * x.size)
            first_pixel = c.maximum(top - margin, 0) * x.size
            stop_pixel, windows = c.minimum(bottom + margin, y.size) * x.size, _covering(c, y, top, bottom - 1)
            with inputs.column(c, channel, lanes) as read, c.loop(first_pixel, stop_pixel) as pixel:
                (value,), cell = read(first_row + pixel, [0]), (pixel - first_pixel) * c.width
                c.store(c[values] + cell, value.where(~value.is_nan(), math.inf))  # NaN wins
                c.store(c[sums] + cell, c.vector(0.0))
            with gradient.column(c, channel, lanes) as read, c.loop(*windows) as line, c.loop(x.results) as position:
                (incoming,) = read((image * y.results + line) * x.results + position, [0])
                scatter(c, first_pixel, line, position, incoming)
            with c.loop(top, bottom) as line, result.column(c, channel, lanes) as apply:
                for start, count in c.blocks(x.size, 4):
                    pixel = line * x.size + start
                    first = c[sums] + (pixel - first_pixel) * c.width
                    apply([c.load(first + i * c.width) for i in range(count)], first_row + pixel, range(count))
