"""LayerNorm and RMSNorm over the last axis, and their gradients.

A few rows go together, so that their sums overlap in time.
"""

from collections.abc import Callable, Iterator, Sequence

from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Pointer
from mstrain.kernels.codegen.totals import Sum
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import Chain
from mstrain.kernels.parts.partials import Partials
from mstrain.kernels.sizes import ceil_div
from mstrain.kernels.steps import STORE, Step
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor


def _height(target: Target) -> int:
    return target.registers // 8


def _task_count(k: Kernel, chain: Chain, cost: int) -> int:
    work = chain.rows * ceil_div(chain.channels, k.target.width) * (cost + chain.cost)
    return k.task_count(ceil_div(chain.rows, _height(k.target)), work, 2)


def _row_groups(c: Code, tasks: int, rows: int) -> Iterator[tuple[Int, range]]:
    """Loop over the running task's rows, as (the first of a group, the distances from it)."""
    height = _height(c.target)
    first, stop = (block * height for block in c.share(c.task, tasks, ceil_div(rows, height)))
    for start, length in c.runs(c.minimum(stop, rows) - first, height, whole=rows % height == 0):
        yield first + start, range(length)


def _means(c: Code, channels: int, count: int, summands: Callable[[Index, int], Sequence[Vector]]) -> list[Vector]:
    """Return the mean over the channels of each of the `count` vectors that `summands(channel, lanes)` gives."""
    sums = [Sum(c, channels // c.width) for _ in range(count)]
    for channel, lanes in c.blocks(channels, c.width):
        for total, value in zip(sums, summands(channel, lanes), strict=True):
            total.add(value, lanes)
    return [total.overall() / float(channels) for total in sums]


def layer_norm(
    target: Target, x: Tensor, scale: Tensor, offset: Tensor, *, epsilon: float, steps: Sequence[Step] = STORE
) -> list[Tensor]:
    """Return the mean and variance of each row of `x` [rows, channels], then the results of `steps`."""
    k, (count, channels) = Kernel("layer_norm", target), x.shape
    source, gains, offsets = map(k.read, (x, scale, offset))
    moments = k.output((count,)), k.output((count,))
    chain = Chain(k, steps, x.shape)
    tasks = _task_count(k, chain, 10)

    def normalize(c: Code, row: Int, rows: range) -> None:
        def read(channel: Index, lanes: int) -> list[Vector]:
            return [c.load(c[source] + (row * channels + channel) + r * channels, lanes) for r in rows]

        def centred(channel: Index, lanes: int) -> list[Vector]:
            return [value - mean for value, mean in zip(read(channel, lanes), means)]

        means = _means(c, channels, len(rows), read)
        variances = _means(c, channels, len(rows), lambda *at: [value * value for value in centred(*at)])
        for buffer, values in zip(moments, (means, variances)):
            for r in rows:
                c.store(c[buffer] + (row + r), values[r], 1)
        inverses = [1.0 / c.math("sqrt", variance + epsilon) for variance in variances]
        for channel, lanes in c.blocks(channels, c.width):
            gain, shift = c.load(c[gains] + channel, lanes), c.load(c[offsets] + channel, lanes)
            results = [c.fma(value * inverse, gain, shift) for value, inverse in zip(centred(channel, lanes), inverses)]
            chain.apply(c, results, row, rows, channel, lanes)

    @chain.phase(tasks)
    def _(c: Code, task: Int) -> None:
        for row, rows in _row_groups(c, tasks, count):
            normalize(c, row, rows)

    return k.run()


def layer_norm_gradients(
    target: Target, *arrays: Tensor, epsilon: float, steps: Sequence[Step] = STORE
) -> list[Tensor]:
    """From dy, x, scale, mean and variance: the gradients of scale and offset, then the results of `steps` on x's."""
    k, (count, channels) = Kernel("layer_norm_gradients", target), arrays[0].shape
    dy, x, gains, mean, variance = map(k.read, arrays)
    results = k.output((channels,)), k.output((channels,))
    chain = Chain(k, steps, arrays[0].shape)
    tasks = _task_count(k, chain, 20)
    partials = [Partials(k, tasks, channels, result) for result in results]

    def pull_back(c: Code, row: Int, rows: range) -> None:
        means = [c.broadcast(c[mean] + (row + r)) for r in rows]
        inverses = [1.0 / c.math("sqrt", c.broadcast(c[variance] + (row + r)) + epsilon) for r in rows]

        def read(channel: Index, lanes: int) -> tuple[Vector, list[tuple[Vector, Vector]]]:
            """Return the scale, and dy and the normalised x of each row."""
            incoming, source = (c[buffer] + (row * channels + channel) for buffer in (dy, x))
            pairs = [(c.load(incoming + r * channels, lanes), c.load(source + r * channels, lanes)) for r in rows]
            return c.load(c[gains] + channel, lanes), [(g, (v - m) * i) for (g, v), m, i in zip(pairs, means, inverses)]

        def summands(channel: Index, lanes: int) -> list[Vector]:
            gain, pairs = read(channel, lanes)
            columns = [g * normal for g, normal in pairs], [g for g, _ in pairs]
            for partial, column in zip(partials, columns):
                address = partial.of(c, c.task) + channel
                c.store(address, sum(column, start=c.load(address, lanes)), lanes)
            return [value * gain for column in columns for value in column]

        averages = _means(c, channels, 2 * len(rows), summands)
        for channel, lanes in c.blocks(channels, c.width):
            gain, pairs = read(channel, lanes)
            values = [
                (g * gain - c.fma(normal, averages[r], averages[len(rows) + r])) * inverses[r]
                for r, (g, normal) in enumerate(pairs)
            ]
            chain.apply(c, values, row, rows, channel, lanes)

    @chain.phase(tasks)
    def _(c: Code, task: Int) -> None:
        for partial in partials:
            c.fill(partial.of(c, task), channels)
        for row, rows in _row_groups(c, tasks, count):
            pull_back(c, row, rows)

    for partial in partials:
        partial.add_total_phase()
    return k.run()


def _read_rows(c: Code, first: Pointer, rows: range, channels: int, lanes: int) -> list[Vector]:
    return [c.load(first + r * channels, lanes) for r in rows]


def rms_norm(
    target: Target, x: Tensor, scale: Tensor, *, epsilon: float, steps: Sequence[Step] = STORE
) -> list[Tensor]:
    """Return the results of `steps` on the normalised rows of `x` [rows, channels]."""
    k, (count, channels) = Kernel("rms_norm", target), x.shape
    source, gains = map(k.read, (x, scale))
    chain = Chain(k, steps, x.shape)
    tasks = _task_count(k, chain, 6)

    def normalize(c: Code, row: Int, rows: range) -> None:
        def read(channel: Index, lanes: int) -> list[Vector]:
            return _read_rows(c, c[source] + (row * channels + channel), rows, channels, lanes)

        squares = _means(c, channels, len(rows), lambda *at: [value * value for value in read(*at)])
        inverses = [1.0 / c.math("sqrt", square + epsilon) for square in squares]
        for channel, lanes in c.blocks(channels, c.width):
            gain = c.load(c[gains] + channel, lanes)
            results = [value * inverse * gain for value, inverse in zip(read(channel, lanes), inverses)]
            chain.apply(c, results, row, rows, channel, lanes)

    @chain.phase(tasks)
    def _(c: Code, task: Int) -> None:
        for row, rows in _row_groups(c, tasks, count):
            normalize(c, row, rows)

    return k.run()


def rms_norm_gradients(
    target: Target, *arrays: Tensor, epsilon: float, trains: bool, steps: Sequence[Step] = STORE
) -> list[Tensor]:
    """From dy, x and scale: the gradient of the scale if that `trains`, then the results of `steps` on x's."""
    k, (count, channels) = Kernel("rms_norm_gradients", target), arrays[0].shape
    dy, x, gains = map(k.read, arrays)
    result = k.output((channels,)) if trains else None
    chain = Chain(k, steps, arrays[0].shape)
    tasks = _task_count(k, chain, 14)
    partials = result and Partials(k, tasks, channels, result)

    def pull_back(c: Code, row: Int, rows: range) -> None:
        def read(channel: Index, lanes: int) -> tuple[Vector, list[tuple[Vector, Vector]]]:
            """Return the scale, and dy and x of each row."""
            sides = (_read_rows(c, c[side] + (row * channels + channel), rows, channels, lanes) for side in (dy, x))
            return c.load(c[gains] + channel, lanes), list(zip(*sides))

        def summands(channel: Index, lanes: int) -> list[Vector]:
            gain, pairs = read(channel, lanes)
            return [*(value * value for _, value in pairs), *(g * gain * value for g, value in pairs)]

        averages = _means(c, channels, 2 * len(rows), summands)
        inverses = [1.0 / c.math("sqrt", averages[r] + epsilon) for r in rows]
        slopes = [-(averages[len(rows) + r] * inverses[r] * inverses[r]) for r in rows]
        for channel, lanes in c.blocks(channels, c.width):
            gain, pairs = read(channel, lanes)
            if partials:
                address = partials.of(c, c.task) + channel
                terms = (g * value * inverse for (g, value), inverse in zip(pairs, inverses))
                c.store(address, sum(terms, start=c.load(address, lanes)), lanes)
            values = [c.fma(value, slopes[r], g * gain) * inverses[r] for r, (g, value) in enumerate(pairs)]
            chain.apply(c, values, row, rows, channel, lanes)

    @chain.phase(tasks)
    def _(c: Code, task: Int) -> None:
        if partials:
            c.fill(partials.of(c, task), channels)
        for row, rows in _row_groups(c, tasks, count):
            pull_back(c, row, rows)

    if partials:
        partials.add_total_phase()
    return k.run()
