"""The cross-entropy of logits, and its gradient, in one pass over each row."""

import numpy as np

from mstrain.kernels.codegen import functions
from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Pointer
from mstrain.kernels.codegen.totals import Maximum, Sum
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import ceil_div, round_up
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor


def total_of(c: Code, address: Pointer, count: int) -> Vector:
    """Return the sum of `count` floats, in every lane."""
    total = Sum(c, count // c.width)
    for start, lanes in c.blocks(count, c.width):
        total.add(c.load(address + start, lanes))
    return total.overall()


def cross_entropy(
    target: Target,
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignored: int,
    slope: float | None,
    smoothing: float = 0.0,
    normalised: bool = False,
) -> list[Tensor]:
    """Return the weighted mean loss of `logits` [rows, classes] and the sum of the weights.

    Args:
        target: The CPU.
        logits: The scores.
        labels: One integer a row, or a share for each class.
        weights: One for each of equally long runs of rows.
        ignored: The integer label of a row that has no weight.
        slope: If given, a third result is the gradient of `slope` times the mean.
        smoothing: The share of each label that is spread evenly over the classes.
        normalised: The scores are log-probabilities, which get no softmax.
    """
    k, (rows, classes) = Kernel("cross_entropy", target), logits.shape
    is_dense = labels.dtype == np.float32
    scores, truth, given = k.input(logits), k.input(labels), None if weights is None else k.input(weights)
    mean, total = k.output(()), k.output(())
    gradient = None if slope is None else k.output(logits.shape)
    row_weights, losses, powers = k.scratch(rows), k.scratch(rows), k.local(classes + target.width)
    tasks = k.task_count(rows, rows * (24 * ceil_div(classes, target.width) + 60))

    def divisor(c: Code) -> Vector:
        weight = c.broadcast(c[total])
        return weight.where(weight > 0.0, 1.0)

    @k.phase()
    def _(c: Code, task: Int) -> None:
        with c.loop(rows) as row:
            weight = c.vector(1.0)
            if given and weights is not None:
                weight = c.broadcast(c[given] + row // (rows // weights.size))
            c.store(
                c[row_weights] + row,
                weight if is_dense else weight.where(c.load_int(c[truth] + row).differs(ignored)),
                1,
            )
        c.store(c[total], total_of(c, c[row_weights], rows), 1)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.loop(*c.share(task, tasks, rows)) as row:
            x, weight = c[scores] + row * classes, c.broadcast(c[row_weights] + row)
            if normalised:
                top = logarithm = c.vector(0.0)
            else:
                highest = Maximum(c)
                for column, lanes in c.blocks(classes, c.width):
                    highest.add(c.load(x + column, lanes), lanes)
                top = highest.overall()
                for column, lanes in c.blocks(classes, c.width):
                    power = functions.exp_of_non_positive(c.load(x + column, lanes) - top)
                    c.store(c[powers] + column, power.only(lanes))
                power_sum = total_of(c, c[powers], round_up(classes, c.width))
                logarithm = functions.log_of_normal(power_sum)

            def share(column: Index, lanes: int) -> Vector:
                """Return the labels of some classes as shares."""
                if is_dense:
                    value = c.load(c[truth] + (row * classes + column), lanes)
                    return value.where(value > 0.0)
                past = c.load_int(c[truth] + row) - column
                return c.vector(1.0).where(c.first_lanes(past + 1)) - c.vector(1.0).where(c.first_lanes(past))

            if is_dense:
                sums = Sum(c, classes // c.width), Sum(c, classes // c.width)
                for column, lanes in c.blocks(classes, c.width):
                    y = share(column, lanes)
                    sums[0].add((y * (logarithm - (c.load(x + column, lanes) - top))).where(y > 0.0))
                    sums[1].add(y)
                loss, mass = (part.overall() for part in sums)
            else:
                label = c.load_int(c[truth] + row)
                exists = (label >= 0) & (label < classes)
                loss = (logarithm - (c.broadcast(x + c.select(exists, label, c.int(0))) - top)).where(exists)
                mass = c.vector(1.0).where(exists)
            if smoothing:
                evenly = logarithm - (total_of(c, x, classes) * (1 / classes) - top)
                loss, mass = loss * (1 - smoothing) + evenly * smoothing, mass * (1 - smoothing) + smoothing
            c.store(c[losses] + row, (weight * loss).where(weight > 0.0), 1)
            if gradient and slope is not None:
                factor = weight.where(weight > 0.0) * slope / divisor(c)
                ratio = None if normalised else mass / power_sum
                for column, lanes in c.blocks(classes, c.width):
                    y = share(column, lanes)
                    y = y * (1 - smoothing) + smoothing / classes if smoothing else y
                    value = -y if ratio is None else c.fma(c.load(c[powers] + column), ratio, -y)
                    c.store(c[gradient] + (row * classes + column), value * factor, lanes)

    @k.phase()
    def _(c: Code, task: Int) -> None:
        c.store(c[mean], total_of(c, c[losses], rows) / divisor(c), 1)

    return k.run()
