"""Attention and its gradients, a panel of queries and a block of keys at a time (Dao et al., 2022).

No array has two axes of tokens: the backward pass scores the keys again. The heads that share keys share a panel.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from mstrain.kernels.codegen import functions
from mstrain.kernels.codegen.code import Buffer, Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Pointer, Variable
from mstrain.kernels.codegen.totals import Maximum
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.token_panels import KeyBlock, TokenPanels
from mstrain.kernels.sizes import ceil_div
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor

_BLOCK = 48  # keys; the heights of all tiles divide it
_NO_SEGMENT = 1 << 31
_DROWNED = 1e30  # a bias so far below its row's highest is a mask


class _Place(NamedTuple):
    """A panel of queries.

    Attributes:
        stack: The number of its example and head of keys, counted through all examples.
        first: Its first query among those of the stack, which go token by token and within that head by head.
        queries: How many it has.
    """

    stack: Int
    first: Int
    queries: Int


class _AttentionPlan:
    """What the forward and the backward kernel share: the operands, the panels and the mask."""

    def __init__(
        self,
        k: Kernel,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        segments: Tensor | None = None,
        start: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        scale: float,
        causal: bool = False,
        window: int = 0,
        zeroes_unseen: bool = True,
    ) -> None:
        """The arguments are those of the op `Attention`, and two for attention that a file spells out.

        `bias` is added to the scores of all heads. Without `zeroes_unseen`, a query whose scores are all -inf gives NaN.
        """
        self.scale, self.causal, self.window, self.zeroes_unseen = scale, causal, window, zeroes_unseen
        self.examples, self.length, heads, self.features = query.shape
        _, self.keys, self.groups, self.value_features = value.shape
        self.sharing, self.stacks = heads // self.groups, self.examples * self.groups
        self.queries = self.length * self.sharing
        self.query, self.key, self.value = map(k.input, (query, key, value))
        self.segments, self.start, self.bias = (None if x is None else k.input(x) for x in (segments, start, bias))
        examples, _, rows, _ = (1, 1, 1, 1, *(() if bias is None else bias.shape))[-4:]
        self._bias_strides = rows * self.keys * (examples > 1), self.keys * (rows > 1)
        self.panels = TokenPanels(k.target, self.queries)
        self.work = self.stacks * self.panels.count * self.panels.vectors * self.keys * 2 * self.features
        self._positions, self._own = (k.local(self.panels.size, dtype=np.int32) for _ in range(2))

    def place(self, c: Code, stack: Int, panel: Int) -> _Place:
        first = panel * self.panels.size
        return _Place(stack, first, c.minimum(self.queries - first, self.panels.size))

    def row(self, place: _Place, lane: Index) -> Int:
        """Return a query's number in [examples, tokens, heads]."""
        token = place.stack // self.groups * self.length + (place.first + lane) // self.sharing
        return (token * self.groups + place.stack % self.groups) * self.sharing + (place.first + lane) % self.sharing

    def gather(self, c: Code, place: _Place, source: Buffer, features: int, rows: Pointer, factor: float = 1.0) -> None:
        """Copy the panel's rows of `source`, times `factor`, and fill up with zeros."""
        with c.loop(place.queries) as lane:
            _scaled_copy(c, rows + lane * features, c[source] + self.row(place, lane) * features, features, factor)
        with c.loop(place.queries, self.panels.size) as lane:
            c.fill(rows + lane * features, features)

    def block(self, c: Code, place: _Place, source: Buffer, features: int, first: Int, count: Int) -> KeyBlock:
        row = (place.stack // self.groups * self.keys + first) * self.groups + place.stack % self.groups
        return KeyBlock(c[source] + row * features, count, features, self.groups * features)

    def _segment(self, c: Code, place: _Place, position: Int) -> Pointer:
        assert self.segments
        return c[self.segments] + (place.stack // self.groups * self.keys + position)

    def _bias_row(self, c: Code, place: _Place, position: Index) -> Pointer:
        assert self.bias
        return c[self.bias] + (place.stack // self.groups * self._bias_strides[0] + position * self._bias_strides[1])

    def _not_drowned(self, c: Code, place: _Place, first: Int, last: Int) -> tuple[Int, Int]:
        """Return the start and stop of the keys whose bias leaves them a share, for the queries at some positions."""
        low, high = Variable(c.int(self.keys)), Variable(c.int(0))
        with c.loop(first, (last if self._bias_strides[1] else first) + 1) as position:
            row, highest = self._bias_row(c, place, position), Maximum(c)
            for key, lanes in c.blocks(self.keys, c.width):
                highest.add(c.load(row + key, lanes), lanes)
            limit = highest.overall() - _DROWNED
            for key, lanes in c.blocks(self.keys, c.width):
                with c.when((~(c.load(row + key, lanes) < limit) & c.first_lanes(lanes)).any()):
                    low.value, high.value = c.minimum(low.value, key), c.maximum(high.value, key + lanes)
        return low.value, high.value

    def seen_blocks(self, c: Code, place: _Place) -> Iterator[tuple[Int, Int]]:
        """Loop from the first key that any of the queries sees to the last, as (first key, count)."""
        start = c.load_int(c[self.start]) if self.start else 0

        def position(lane: Index) -> Int:
            return (place.first + c.minimum(lane, place.queries - 1)) // self.sharing + start

        least, most = Variable(c.int(_NO_SEGMENT)), Variable(c.int(-_NO_SEGMENT))
        with c.loop(self.panels.size) as lane:
            c.store_int(c[self._positions] + lane, position(lane))
            if self.segments:
                own = c.load_int(self._segment(c, place, c.maximum(c.minimum(position(lane), self.keys - 1), 0)))
                c.store_int(c[self._own] + lane, own)
                least.value = c.minimum(least.value, c.select(own.equals(0), c.int(-_NO_SEGMENT), own))
                most.value = c.maximum(most.value, c.select(own.equals(0), c.int(_NO_SEGMENT), own))
        low = c.maximum(position(0) - self.window + 1, 0) if self.window else c.int(0)
        high = c.minimum(position(self.panels.size) + 1, self.keys) if self.causal else c.int(self.keys)
        if self.segments:
            first, stop = Variable(high), Variable(low)
            with c.loop(low, high) as key:
                segment = c.load_int(self._segment(c, place, key))
                with c.when(segment.differs(0) & (segment >= least.value) & (segment <= most.value)):
                    first.value, stop.value = c.minimum(first.value, key), key + 1
            low, high = first.value, stop.value
        if self.bias:
            bounds = self._not_drowned(c, place, position(0), position(self.panels.size))
            low, high = c.maximum(low, bounds[0]), c.minimum(high, bounds[1])
        with c.loop(low, high, _BLOCK) as key:
            yield key, c.minimum(high - key, _BLOCK)

    def masked(self, c: Code, place: _Place, first: Int, number: Index, scores: list[Vector]) -> list[Vector]:
        """Return the scores of a key in the block from `first` on, with -inf for the queries that do not see it."""
        key, results = first + number, []
        for start, score in zip(self.panels.starts, scores):
            positions = c.load_ints(c[self._positions] + start)
            distance = positions - key
            if self.bias:
                shifts = positions * self._bias_strides[1] if self._bias_strides[1] else None
                score += cast(Vector, c.load_strided(self._bias_row(c, place, 0) + key, 0, None, shifts))
            if self.causal:
                score = score.where(distance >= 0, -math.inf)
            if self.window:
                score = score.where(distance < self.window, -math.inf)
            if self.segments:
                own, other = c.load_ints(c[self._own] + start), c.broadcast_int(self._segment(c, place, key))
                score = score.where(other.differs(0) & (own.equals(other) | own.equals(0)), -math.inf)
            results.append(score)
        return results

    def moment_places(self, c: Code, place: _Place, moments: Buffer, which: int) -> list[tuple[Pointer, Int]]:
        """Return the address and the lanes of each vector of the panel, in one of the two kinds of moments."""
        first = c[moments] + ((which * self.stacks + place.stack) * self.queries + place.first)
        return [(first + start, place.queries - start) for start in self.panels.starts]


def _scaled_copy(c: Code, destination: Pointer, source: Pointer, count: int, factor: Vector | float) -> None:
    for start, lanes in c.blocks(count, c.width):
        c.store(destination + start, c.load(source + start, lanes) * factor, lanes)


def attention(target: Target, *operands: Any, **options: Any) -> list[Tensor]:
    """Return what the op `Attention` does, and the moments: each query's highest score, and 1 / its sum of powers."""
    k = Kernel("attention", target)
    plan = _AttentionPlan(k, *operands, **options)
    panels, features, width = plan.panels, plan.features, plan.value_features
    result, moments = k.output((*operands[0].shape[:3], width)), k.output((2, plan.stacks, plan.queries))
    rows, scores = k.local(panels.size, max(features, width)), k.local(_BLOCK, panels.size)
    queries, mixed, running = (k.local(count, panels.size) for count in (features, width, 2))
    units = plan.stacks * panels.count
    tasks = k.task_count(units, plan.work)

    def attend(c: Code, place: _Place) -> None:
        plan.gather(c, place, plan.query, features, c[rows], plan.scale)
        panels.from_rows(c, c[rows], features, c[queries])
        panels.start_softmax(c, c[running])
        c.fill(c[mixed], width * panels.size)
        for first, count in plan.seen_blocks(c, place):
            panels.score(c, plan.block(c, place, plan.key, features, first, count), c[queries], c[scores])
            kept = panels.soften(c, c[scores], count, c[running], partial(plan.masked, c, place, first))
            panels.mix(c, plan.block(c, place, plan.value, width, first, count), c[scores], c[mixed], kept)
        totals = c[running] + panels.size
        unseen = 0.0 if plan.zeroes_unseen else math.nan
        panels.store(c, totals, [(1.0 / total).where(~total.equals(0.0), unseen) for total in panels.load(c, totals)])
        for which, source in enumerate((c[running], totals)):
            for (address, lanes), vector in zip(plan.moment_places(c, place, moments, which), panels.load(c, source)):
                c.store(address, vector, lanes)
        panels.to_rows(c, c[mixed], width, c[rows])
        with c.loop(place.queries) as lane:
            destination = c[result] + plan.row(place, lane) * width
            _scaled_copy(c, destination, c[rows] + lane * width, width, c.broadcast(totals + lane))

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        # Later queries see more keys, so the tasks take turns.
        with c.loop(task, units, tasks) as unit:
            attend(c, plan.place(c, unit // panels.count, unit % panels.count))

    return k.run()


def _shares_of_a_stack(k: Kernel, plan: _AttentionPlan) -> int:
    """Return how many tasks share the queries of a stack. Each has its own sums for the gradients of keys and values."""
    threads = k.target.threads
    wanted = 1 if plan.stacks % threads == 0 else ceil_div(2 * threads, plan.stacks)
    return min(wanted, plan.panels.count)


def attention_gradients(
    target: Target, gradient: Tensor, result: Tensor, moments: Tensor, *operands: Any, **options: Any
) -> list[Tensor]:
    """Return the gradients of queries, keys and values, from that of the `result` and the `moments` of `attention`."""
    k = Kernel("attention_gradients", target)
    plan = _AttentionPlan(k, *operands, **options)
    panels, features, width, shares = plan.panels, plan.features, plan.value_features, _shares_of_a_stack(k, plan)
    incoming, outputs, saved = map(k.input, (gradient, result, moments))
    query_gradient, key_gradient, value_gradient = (k.output(operand.shape) for operand in operands[:3])
    key_sums, value_sums = (k.scratch(plan.stacks, shares, plan.keys, count) for count in (features, width))
    query_rows, queries, pulled = (k.local(features, panels.size) for _ in range(3))
    incoming_rows, incoming_panel = (k.local(width, panels.size) for _ in range(2))
    scores, slopes, means = (k.local(count, panels.size) for count in (_BLOCK, _BLOCK, 1))
    units = plan.stacks * shares
    tasks = k.task_count(units, 3 * plan.work)

    def pull_back(c: Code, unit: Int, place: _Place) -> None:
        plan.gather(c, place, plan.query, features, c[query_rows], plan.scale)
        plan.gather(c, place, incoming, width, c[incoming_rows])
        panels.from_rows(c, c[query_rows], features, c[queries])
        panels.from_rows(c, c[incoming_rows], width, c[incoming_panel])
        c.fill(c[pulled], features * panels.size)
        c.fill(c[means], panels.size)
        with c.loop(place.queries) as lane:
            total, output = Variable(c.vector(0.0)), c[outputs] + plan.row(place, lane) * width
            for start, lanes in c.blocks(width, c.width):
                dy = c.load(c[incoming_rows] + (lane * width + start), lanes)
                total.value = c.fma(dy, c.load(output + start, lanes), total.value)
            c.store(c[means] + lane, c.sum_lanes(total.value), 1)
        tops, inverses = ([c.load(*at) for at in plan.moment_places(c, place, saved, which)] for which in (0, 1))
        for first, count in plan.seen_blocks(c, place):
            keys = plan.block(c, place, plan.key, features, first, count)
            panels.score(c, keys, c[queries], c[scores])
            panels.score(c, plan.block(c, place, plan.value, width, first, count), c[incoming_panel], c[slopes])
            with c.loop(count) as key:
                own, slope = c[scores] + key * panels.size, c[slopes] + key * panels.size
                seen = zip(plan.masked(c, place, first, key, panels.load(c, own)), tops, inverses)
                parts = [functions.exp_of_non_positive(score - top) * inverse for score, top, inverse in seen]
                panels.store(c, own, parts)
                terms = zip(parts, panels.load(c, slope), panels.load(c, c[means]))
                panels.store(c, slope, [part * (change - mean) for part, change, mean in terms])
            panels.mix(c, keys, c[slopes], c[pulled])
            row = unit * plan.keys + first
            panels.spread(
                c, c[slopes], c[query_rows], KeyBlock(c[key_sums] + row * features, count, features, features)
            )
            panels.spread(c, c[scores], c[incoming_rows], KeyBlock(c[value_sums] + row * width, count, width, width))
        panels.to_rows(c, c[pulled], features, c[query_rows])
        with c.loop(place.queries) as lane:
            destination = c[query_gradient] + plan.row(place, lane) * features
            _scaled_copy(c, destination, c[query_rows] + lane * features, features, plan.scale)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.loop(*c.share(task, tasks, units)) as unit:
            c.fill(c[key_sums] + unit * (plan.keys * features), plan.keys * features)
            c.fill(c[value_sums] + unit * (plan.keys * width), plan.keys * width)
            with c.loop(unit % shares, panels.count, shares) as panel:
                pull_back(c, unit, plan.place(c, unit // shares, panel))

    rows = plan.stacks * plan.keys
    adders = k.task_count(rows, rows * shares * (features + width) / target.width)

    @k.phase(adders)
    def _(c: Code, task: Int) -> None:
        with c.loop(*c.share(task, adders, rows)) as row:
            token = row // plan.groups
            stack = token // plan.keys * plan.groups + row % plan.groups
            for total, sums, count in ((key_gradient, key_sums, features), (value_gradient, value_sums, width)):
                first = c[sums] + (stack * (shares * plan.keys) + token % plan.keys) * count
                for start, lanes in c.blocks(count, c.width):
                    parts = [c.load(first + (start + share * plan.keys * count), lanes) for share in range(shares)]
                    c.store(c[total] + (row * count + start), sum(parts[1:], start=parts[0]), lanes)

    return k.run()
