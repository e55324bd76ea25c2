"""Products and a running softmax for a few tokens at a time, with one token in each lane.

Attention and a language model's output layer both score a token against many keys, and mix values by the softmax of the
scores. With the tokens across the lanes, the keys are read as they lie, and no maximum or sum crosses a vector.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mstrain.kernels.codegen import functions
from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Index, Pointer, Variable
from mstrain.kernels.parts.pairs import dot_of
from mstrain.kernels.parts.tile import Loop, multiply, store_tile
from mstrain.kernels.parts.tiling import most_rows
from mstrain.kernels.sizes import ceil_div, lanes_of
from mstrain.kernels.target import Target

LOWEST = float(np.finfo(np.float32).min)
"""Where a running maximum starts. It is finite, so scores that are all -inf give zeros and no NaN."""

_TALLEST = 8  # rows of a tile; more would not divide the usual sizes


class KeyBlock(NamedTuple):
    """Some keys or values, with the floats from one to the next and between the features of one.

    If they are `paired`, the axis that a product sums over counts words of two bfloat16 numbers.
    """

    address: Pointer
    keys: Index
    features: int
    key_stride: int
    feature_stride: int = 1
    paired: bool = False


class TokenPanels:
    """Tokens, cut into `count` panels of `size`. A panel's arrays are [features or keys, size]."""

    def __init__(self, target: Target, tokens: int) -> None:
        self.target = target
        self.vectors = min(3, ceil_div(tokens, target.width))
        self.size = self.vectors * target.width
        self.count = ceil_div(tokens, self.size)
        self.starts = range(0, self.size, target.width)

    def load(self, c: Code, address: Pointer) -> list[Vector]:
        """Load one float for each token."""
        return [c.load(address + start) for start in self.starts]

    def store(self, c: Code, address: Pointer, vectors: Sequence[Vector]) -> None:
        for start, vector in zip(self.starts, vectors, strict=True):
            c.store(address + start, vector)

    def from_rows(self, c: Code, rows: Pointer, features: int, panel: Pointer) -> None:
        """Transpose [size, features] into a panel."""
        _transpose(c, rows, self.size, features, panel)

    def to_rows(self, c: Code, panel: Pointer, features: int, rows: Pointer) -> None:
        """Transpose a panel into [size, features]."""
        _transpose(c, panel, features, self.size, rows)

    def _tiles(self, c: Code, rows: Index, vectors: int) -> Iterator[tuple[Index, int]]:
        return c.runs(rows, min(_TALLEST, most_rows(self.target, vectors)))

    def score(self, c: Code, keys: KeyBlock, panel: Pointer, scores: Pointer) -> None:
        """scores[key, token] = the sum over the features of keys[key, feature] * panel[feature, token]."""
        lanes, loop = [c.width] * self.vectors, Loop(keys.features, keys.feature_stride, self.size)
        for key, count in self._tiles(c, keys.keys, self.vectors):
            offsets = [row * keys.key_stride for row in range(count)]
            left = keys.address + key * keys.key_stride
            sums = multiply(c, left, offsets, panel, lanes, [loop], dot=dot_of(keys.paired))
            store_tile(c, scores + key * self.size, self.size, sums, lanes)

    def mix(self, c: Code, values: KeyBlock, shares: Pointer, panel: Pointer, kept: Sequence[Vector] = ()) -> None:
        """panel[feature, token] = kept[token] * itself + the sum of values[key, feature] * shares[key, token]."""
        lanes, loop = [c.width] * self.vectors, Loop(values.keys, values.key_stride, self.size)
        for feature, count in self._tiles(c, values.features, self.vectors):
            offsets = [row * values.feature_stride for row in range(count)]
            left = values.address + feature * values.feature_stride
            sums = multiply(c, left, offsets, shares, lanes, [loop], dot=dot_of(values.paired))
            first = panel + feature * self.size
            for row in range(count):
                address = first + row * self.size
                before = enumerate(self.load(c, address))
                self.store(c, address, [c.fma(old, kept[v] if kept else 1.0, sums[v][row]) for v, old in before])

    def spread(self, c: Code, shares: Pointer, rows: Pointer, sums: KeyBlock) -> None:
        """Add shares[key, token] * rows[token, feature] to sums[key, feature], for all the panel's tokens."""
        loop = Loop(self.size, 1, sums.features)
        for feature, columns in c.blocks(sums.features, self.target.registers // 8 * c.width):
            lanes = lanes_of(columns, c.width)
            for key, count in self._tiles(c, sums.keys, len(lanes)):
                first, pitch = sums.address + (key * sums.key_stride + feature), sums.key_stride
                start = [
                    [c.load(first + (r * pitch + v * c.width), n) for r in range(count)] for v, n in enumerate(lanes)
                ]
                offsets = [row * self.size for row in range(count)]
                tile = multiply(c, shares + key * self.size, offsets, rows + feature, lanes, [loop], start)
                store_tile(c, first, pitch, tile, lanes)

    def soften(
        self,
        c: Code,
        scores: Pointer,
        keys: Index,
        moments: Pointer,
        adjusted: Callable[[Index, list[Vector]], list[Vector]],
    ) -> list[Vector]:
        """Take the next keys into a running softmax, and return the factor by which what was mixed so far shrinks.

        Args:
            c: The routine.
            scores: They become `exp(score - the highest so far)`.
            keys: How many there are.
            moments: [2, size]: the highest score so far, and the sum of those powers.
            adjusted: Gives a key's scores with their mask or bias.
        """
        before = self.load(c, moments)
        highest = [Variable(vector) for vector in before]
        with c.loop(keys) as key:
            vectors = adjusted(key, self.load(c, scores + key * self.size))
            self.store(c, scores + key * self.size, vectors)
            for variable, vector in zip(highest, vectors):
                variable.value = variable.value.at_least(vector)
        tops, sums = [variable.value for variable in highest], [Variable(c.vector(0.0)) for _ in self.starts]
        with c.loop(keys) as key:
            address = scores + key * self.size
            powers = [functions.exp_of_non_positive(score - top) for score, top in zip(self.load(c, address), tops)]
            self.store(c, address, powers)
            for variable, power in zip(sums, powers):
                variable.value += power
        kept = [functions.exp_of_non_positive(old - top) for old, top in zip(before, tops)]
        totals = [
            c.fma(old, factor, new.value) for old, factor, new in zip(self.load(c, moments + self.size), kept, sums)
        ]
        self.store(c, moments, tops)
        self.store(c, moments + self.size, totals)
        return kept

    def start_softmax(self, c: Code, moments: Pointer) -> None:
        self.store(c, moments, [c.vector(LOWEST)] * self.vectors)
        c.fill(moments + self.size, self.size)


def _transpose(c: Code, source: Pointer, rows: int, columns: int, destination: Pointer) -> None:
    for row, height in c.blocks(rows, c.width):
        for column, width in c.blocks(columns, c.width):
            first, to = source + (row * columns + column), destination + (column * rows + row)
            square = c.transposed([c.load(first + i * columns, width) for i in range(height)])
            for i, vector in enumerate(square[:width]):
                c.store(to + i * rows, vector, height)
