"""Attention of a few new tokens over a cache of keys and values, which is written in place."""

import math

from mstrain.kernels.codegen import functions
from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Int, Pointer, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.products.dots import sum_each
from mstrain.kernels.sizes import round_up
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor

_VECTORS = 8  # of a result that are summed at once


def cached_attention(
    target: Target,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    start: Tensor,
    *,
    scale: float,
    window: int = 0,
) -> list[Tensor]:
    """Return what the op `CachedAttention` does. The time follows the positions in use, not the size of the cache."""
    k = Kernel("cached_attention", target)
    (length, heads, features), (groups, capacity) = query.shape[1:], cache.shape[1:3]
    queries, keys, values, old, first = map(k.input, (query, key, value, cache, start))
    result, kept = k.output(query.shape), k.output(cache.shape, overwrites=old)
    shares = k.local(round_up(capacity, target.width) + target.width)
    tasks = k.task_count(length * heads, length * heads * capacity * features / target.width, per_thread=2)

    def position_of(c: Code, token: Int) -> Int:
        return c.maximum(c.minimum(c.load_int(c[first]), c.parameter(capacity - length)), 0) + token

    def row(c: Code, half: int, group: Int, position: Int) -> Pointer:
        return c[kept] + ((group + half * groups) * c.parameter(capacity) + position) * features

    @k.phase()
    def _(c: Code, task: Int) -> None:
        with c.loop(length) as token, c.loop(groups) as group:
            for half, source in enumerate((keys, values)):
                new = c[source] + (token * groups + group) * features
                c.copy(row(c, half, group, position_of(c, token)), new, features)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.loop(*c.share(task, c.parameter(tasks), length * heads)) as number:
            head, token = number // length, number % length
            group, stop = head // (heads // groups), position_of(c, token) + 1
            low = c.maximum(stop - window, 0) if window else c.int(0)
            place = (token * heads + head) * features
            highest = _score(c, c[queries] + place, row(c, 0, group, low), stop - low, features, scale, c[shares])
            total = _exponentiate(c, c[shares], stop - low, highest)
            _mix(c, c[shares], row(c, 1, group, low), stop - low, features, total, c[result] + place)

    return k.run()


def _score(c: Code, query: Pointer, keys: Pointer, count: Int, features: int, scale: float, scores: Pointer) -> Vector:
    """Store the scores of `count` keys, filled up to a whole vector with -inf, and return the highest."""
    highest = Variable(c.vector(-math.inf))
    with c.loop(0, count, c.width) as first:
        rows = [keys + c.minimum(first + lane, count - 1) * features for lane in range(c.width)]
        sums = [c.vector(0.0)] * c.width
        for start in range(0, features, c.width):
            lanes = min(c.width, features - start)
            part = c.load(query + start, lanes)
            sums = [c.fma(part, c.load(row + start, lanes), total) for row, total in zip(rows, sums)]
        found = (sum_each(sums) * scale).where(c.first_lanes(count - first), -math.inf)
        c.store(scores + first, found)
        highest.value = highest.value.at_least(found)
    return c.fold_lanes(highest.value, Vector.at_least)


def _exponentiate(c: Code, scores: Pointer, count: Int, highest: Vector) -> Vector:
    """Replace the scores by their powers, and return the sum of those."""
    total = Variable(c.vector(0.0))
    with c.loop(0, count, c.width) as first:
        powers = functions.exp_of_non_positive(c.load(scores + first) - highest)
        c.store(scores + first, powers)
        total.value += powers
    return c.sum_lanes(total.value)


def _mix(c: Code, powers: Pointer, values: Pointer, count: Int, features: int, total: Vector, result: Pointer) -> None:
    for first, size in c.blocks(features, _VECTORS * c.width):
        sums = {(start, min(c.width, size - start)): Variable(c.vector(0.0)) for start in range(0, size, c.width)}
        with c.loop(count, hot=True) as key:
            power, row = c.broadcast(powers + key), values + (key * features + first)
            for (start, lanes), part in sums.items():
                part.value = c.fma(power, c.load(row + start, lanes), part.value)
        for (start, lanes), part in sums.items():
            c.store(result + (first + start), part.value / total, lanes)
