"""Connectionist temporal classification: each example's loss and its gradient, by the forward-backward algorithm.

An example's states are its labels, with a blank before, between and after them. Scores are logarithms, and each frame's
are shifted by the previous frame's best, so that they keep their precision in long sequences.
"""

import math

from mstrain.kernels.codegen import functions
from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Flag, Int, Pointer, Variable
from mstrain.kernels.codegen.totals import Maximum, Sum
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import round_up
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor

_NEVER = -1e30  # the score of what cannot happen. It is finite, so that differences of two are too


def _log_sum(*scores: Vector) -> Vector:
    top = scores[0]
    for score in scores[1:]:
        top = top.at_least(score)
    powers = [functions.exp_of_non_positive(score - top) for score in scores]
    return top + functions.log_of_normal(sum(powers[1:], powers[0]))


def _rule_out(c: Code, scores: Pointer, count: int) -> None:
    with c.loop(0, count, c.width) as start:
        c.store(scores + start, c.vector(_NEVER))


class _Lattice:
    """The passes over one example. Each row of states lies between vectors of `_NEVER`, which its neighbours read."""

    def __init__(self, k: Kernel, frames: int, classes: int, most_labels: int) -> None:
        width = k.target.width
        self.frames, self.classes, self.most_labels = frames, classes, most_labels
        self.states = round_up(2 * most_labels + 1, width)
        self.pitch = self.states + 2 * width
        self._emitted, self._alphas = k.local(frames, self.states), k.local(frames + 1, self.pitch)
        self._betas, self._skips, self._shares = k.local(2, self.pitch), k.local(self.pitch), k.local(self.states)

    def _row(self, c: Code, rows: Pointer, number: Int | int) -> Pointer:
        return rows + (number * self.pitch + c.width)

    def start(self, c: Code, labels: Pointer, scores: Pointer, mask: Pointer | None) -> Int:
        """Note which states may skip a blank, and each state's score in each frame. Returns the count of labels."""
        self._labels, self._scores, self._mask = labels, scores, mask
        count, previous = Variable(c.int(0)), Variable(c.int(0))
        _rule_out(c, c[self._skips], self.pitch)
        with c.loop(self.most_labels) as index:
            label = c.load_int(labels + index)
            count.value += c.select(label.differs(0), c.int(1), c.int(0))
            c.store(c[self._skips] + (2 * index + 1), c.vector(0.0).where(label.differs(previous.value), _NEVER), 1)
            previous.value = label
        self._count = count.value
        with c.loop(self.frames) as frame:
            row, emitted = scores + frame * self.classes, c[self._emitted] + frame * self.states
            blank = c.broadcast(row)
            with c.loop(0, self.states, c.width) as state:
                c.store(emitted + state, blank.where(c.first_lanes(2 * self._count + 1 - state), _NEVER))
            with c.loop(self._count) as index:
                c.store_int(emitted + (2 * index + 1), c.load_int(row + c.load_int(labels + index)))
        return self._count

    def _counts(self, c: Code, frame: Int) -> Flag:
        return (c.broadcast(self._mask + frame) if self._mask is not None else c.vector(1.0)) > 0.0

    def forward(self, c: Code) -> Vector:
        """Return the logarithm of the labels' probability."""
        _rule_out(c, c[self._alphas], (self.frames + 1) * self.pitch)
        c.store(self._row(c, c[self._alphas], 0), c.vector(0.0), 1)
        shift, shifts = Variable(c.vector(0.0)), Sum(c, self.frames)
        with c.loop(self.frames) as frame:
            old, new = (self._row(c, c[self._alphas], frame + step) for step in (0, 1))
            emitted, counts, best = c[self._emitted] + frame * self.states, self._counts(c, frame), Maximum(c)
            with c.loop(0, self.states, c.width) as state:
                same, skip = c.load(old + state), c.load(c[self._skips] + state)
                arriving = _log_sum(same, c.load(old + (state - 1)), c.load(old + (state - 2)) + skip)
                score = ((arriving + c.load(emitted + state)).where(counts, same) - shift.value).at_least(_NEVER)
                c.store(new + state, score)
                best.add(score)
            shifts.add(shift.value)
            shift.value = best.overall()
        last = self._row(c, c[self._alphas], self.frames) + 2 * self._count
        return shifts.by_lane() + _log_sum(c.broadcast(last), c.broadcast(last + -1))

    def backward(self, c: Code, gradient: Pointer, factor: Vector) -> None:
        """Write `factor` times the loss's gradient for the logits: each class's probability less its states' share."""
        _rule_out(c, c[self._betas], 2 * self.pitch)
        c.store(self._row(c, c[self._betas], 0) + 2 * self._count, c.vector(0.0), 1)
        shift = Variable(c.vector(0.0))
        with c.loop(self.frames) as done:
            frame = self.frames - 1 - done
            old, new = (self._row(c, c[self._betas], (done + step) % 2) for step in (0, 1))
            alphas, emitted = self._row(c, c[self._alphas], frame + 1), c[self._emitted] + frame * self.states
            counts, best, likeliest = self._counts(c, frame), Maximum(c), Maximum(c)
            with c.loop(0, self.states, c.width) as state:
                same, skip = c.load(old + state), c.load(c[self._skips] + (state + 2))
                leaving = _log_sum(same, c.load(old + (state + 1)), c.load(old + (state + 2)) + skip)
                score = ((leaving + c.load(emitted + state)).where(counts, same) - shift.value).at_least(_NEVER)
                c.store(new + state, score)
                best.add(score)
                through = leaving + c.load(alphas + state)
                c.store(c[self._shares] + state, through)
                likeliest.add(through)
            shift.value = best.overall()
            self._frame_gradient(c, frame, likeliest.overall(), gradient + frame * self.classes, factor.where(counts))

    def _frame_gradient(self, c: Code, frame: Int, top: Vector, row: Pointer, factor: Vector) -> None:
        shares, total = c[self._shares], Sum(c, self.states // c.width)
        with c.loop(0, self.states, c.width) as state:
            power = functions.exp_of_non_positive(c.load(shares + state) - top)
            c.store(shares + state, power)
            total.add(power)
        for column, lanes in c.blocks(self.classes, c.width):
            score = c.load(self._scores + (frame * self.classes + column), lanes)
            c.store(row + column, functions.exp_of_non_positive(score) * factor, lanes)
        scale = factor / total.overall()
        blanks = c.sum_lanes(total.by_lane().where((c.int_constants(range(c.width)) & 1).equals(0)))
        c.store(row, c.broadcast(row) - blanks * scale, 1)
        with c.loop(self._count) as index:
            place = row + c.load_int(self._labels + index)
            c.store(place, c.broadcast(place) - c.broadcast(shares + (2 * index + 1)) * scale, 1)


def ctc(
    target: Target, scores: Tensor, labels: Tensor, frames: Tensor | None = None, *, most: float, with_gradient: bool
) -> list[Tensor]:
    """Return each example's loss, divided by its count of labels.

    Args:
        target: The CPU.
        scores: Log-probabilities [examples, frames, classes], with the blank as class 0.
        labels: [examples, most labels], each one of the classes, padded at the end with 0.
        frames: [examples, frames], 0 at padding.
        most: The loss from which an example counts as impossible. Its loss is then infinite, and its gradient 0.
        with_gradient: A second result is the gradient of each example's loss for the logits behind its `scores`.
    """
    k, (examples, length, classes), most_labels = Kernel("ctc", target), scores.shape, labels.shape[1]
    given, truth, mask = k.input(scores), k.input(labels), None if frames is None else k.input(frames)
    losses, gradient = k.output((examples,)), k.output(scores.shape) if with_gradient else None
    lattice = _Lattice(k, length, classes, most_labels)
    tasks = k.task_count(examples, 150 * examples * length * lattice.states // target.width)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.loop(*c.share(task, tasks, examples)) as example:
            first = example * (length * classes)
            own_mask = c[mask] + example * length if mask else None
            count = lattice.start(c, c[truth] + example * most_labels, c[given] + first, own_mask)
            loss, factor = -lattice.forward(c), 1.0 / c.to_float(c.maximum(count, 1))
            c.store(c[losses] + example, (loss * factor).where(loss < most, math.inf), 1)
            if gradient:
                lattice.backward(c, c[gradient] + first, factor.where(loss < most))

    return k.run()
