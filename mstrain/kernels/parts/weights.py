"""The right operand of a product, and packing it for the register tile."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mstrain.graph import Quantized
from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Index, Pointer
from mstrain.kernels.codegen.vectors import Vector
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.decoding import Dequantizer, Weight
from mstrain.kernels.sizes import ceil_div, lanes_of
from mstrain.kernels.target import LINE


class InputGrid(NamedTuple):
    """The values that a layer's input can have: `scale` times at most 256 integers, from `lowest` on."""

    scale: float
    lowest: int


class PackedWeight(NamedTuple):
    """A frozen weight of `shape` that has been packed ahead of time, as the `packing` of the kernel that reads it says.

    Attributes:
        input_grid: Given if the weight has 8-bit levels with one scale for each column, and its input is on a grid.
    """

    tensor: Any
    shape: tuple[int, ...]
    input_grid: InputGrid | None = None


def declare_weight(k: Kernel, weight: Weight) -> Buffer | Dequantizer:
    return Dequantizer(k, weight) if isinstance(weight, Quantized) else k.read(weight)


def declare_right(k: Kernel, weight: Weight | PackedWeight) -> Buffer | Dequantizer | PackedWeight:
    """Return the `storage` of a product's right operand."""
    if isinstance(weight, PackedWeight):
        return weight._replace(tensor=k.read(weight.tensor))
    return declare_weight(k, weight)


@dataclass(frozen=True)
class Weights:
    """The right operand, [groups, taps, depth, columns], with the elements between neighbours on each axis.

    Either its columns or its depth are contiguous. A quantised one has one group, and only `pack` can read it.
    Of a packed one, this describes the weight that it is made from.
    """

    storage: Buffer | Dequantizer | PackedWeight
    groups: int
    taps: int
    depth: int
    columns: int
    group_stride: int
    tap_stride: int
    depth_stride: int
    column_stride: int

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.storage, Dequantizer)

    @property
    def is_packed(self) -> bool:
        return isinstance(self.storage, PackedWeight)

    @property
    def input_grid(self) -> InputGrid | None:
        return self.storage.input_grid if isinstance(self.storage, PackedWeight) else None

    def start(self, group: Index, column: Index) -> Index:
        """Return the number of a column's first element."""
        return group * self.group_stride + column * self.column_stride

    def address(self, c: Code, group: Index, column: Index) -> Pointer:
        """Return the first float of a column."""
        assert isinstance(self.storage, Buffer)
        return c[self.storage] + self.start(group, column)

    def fetches(self, c: Code, source: Pointer, columns: int, number: Index) -> tuple[Pointer, int]:
        """Return the start and stride of `depth` cache lines; the runs numbered from 0 on cover some columns of one tap."""
        if self.column_stride in (1, self.depth):
            line = c.minimum(number, (columns - 1) // LINE)
            if self.column_stride == 1:
                return source + line * LINE, self.depth_stride
            return source + line * (LINE * self.depth), LINE
        lines = ceil_div(self.depth, LINE)
        run = c.minimum(number, lines * ceil_div(columns, self.depth) - 1)
        return source + (run % lines * LINE + run // lines * (self.depth * self.column_stride)), self.column_stride

    def pack(self, c: Code, first: Index, columns: int, destination: Pointer, paired: bool = False) -> None:
        """Copy some columns, from the element `first` on, to float32 [taps, depth, whole vectors], filled up with zeros.

        With `paired`, each word holds two neighbours along the depth in bfloat16, so there are half as many.
        """
        lanes, per_word = lanes_of(columns, c.width), 2 if paired else 1
        pitch, depth = len(lanes) * c.width, self.depth // per_word
        with c.loop(self.taps) as tap:
            first, destination = first + tap * self.tap_stride, destination + tap * (depth * pitch)
            if self.column_stride == 1:
                with c.loop(depth) as level:
                    pieces = [(v * c.width, count) for v, count in enumerate(lanes)]
                    start, to = first + level * (per_word * self.depth_stride), destination + level * pitch
                    words = self._load(c, start, pieces)
                    if paired:
                        words = map(c.pair, words, self._load(c, start + self.depth_stride, pieces))
                    for v, vector in enumerate(words):
                        c.store(to + v * c.width, vector)
                return
            for column, count in c.blocks(columns, c.width):
                for row, rows in c.blocks(self.depth, c.width):
                    start = first + (column * self.column_stride + row)
                    square = self._load(c, start, [(i * self.column_stride, rows) for i in range(count)])
                    vectors, to = c.transposed(list(square))[:rows], destination + (row // per_word * pitch + column)
                    for i, vector in enumerate(map(c.pair, vectors[::2], vectors[1::2]) if paired else vectors):
                        c.store(to + i * pitch, vector)

    def _load(self, c: Code, start: Index, pieces: Sequence[tuple[int, int]]) -> Iterator[Vector]:
        """Load a vector for each (elements after `start`, lanes)."""
        if isinstance(self.storage, Buffer):
            address = c[self.storage] + start
            return (c.load(address + offset, lanes) for offset, lanes in pieces)
        assert isinstance(self.storage, Dequantizer)
        dequantizer, length = self.storage, self.storage.columns
        row, column = start // length, start % length
        return (
            dequantizer.load(c, row + offset // length, column + offset % length, lanes) for offset, lanes in pieces
        )


def matrices(k: Kernel, b: Weight | PackedWeight, transposed: bool) -> Weights:
    """Declare a matrix, or a stack of them, as the right operand of a product."""
    depth, columns = b.shape[-2:][:: -1 if transposed else 1]
    strides = (1, depth) if transposed else (columns, 1)
    return Weights(declare_right(k, b), math.prod(b.shape[:-2]), 1, depth, columns, depth * columns, 0, *strides)
