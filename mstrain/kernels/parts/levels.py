"""Operands of products in integers, for a layer with 8-bit weights whose input is on a grid.

As with bfloat16 pairs, the axis that is summed over is gathered into 32-bit words: four bytes where the CPU has dot
products of those, and else two int16. The sums are exact. A second, short product in float32 then corrects them:

| After the words of a row of the input | After the words of each tap of a panel |
|---|---|
| The sum of its values | The value of the weights' level 0 |
| 1, if its levels are shifted to fit into bytes | What that shift adds to the sum, negated |

Zeros around an image have neither, so they need no zero point. The first also carries a NaN, which has no level.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from mstrain.kernels.codegen.code import Buffer, Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Pointer, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import SourceReader
from mstrain.kernels.parts.decoding import Dequantizer
from mstrain.kernels.parts.packing import PanelPacking
from mstrain.kernels.parts.prefetching import MemoryRange
from mstrain.kernels.parts.tile import Loop, multiply
from mstrain.kernels.parts.weights import InputGrid, Weights
from mstrain.kernels.sizes import ceil_div, lanes_of, round_up
from mstrain.kernels.target import Target

# With less, staging the input takes longer than the products save. Much more could overflow int32.
_LEAST_DEPTH, _LEAST_COLUMNS, _MOST_DEPTH = 16, 16, 1 << 14
_WHOLE = 1.5 * 2**23  # a sum with this is rounded to an integer, which its low bits hold


class LevelWords(NamedTuple):
    """How the levels of an input on `grid` lie in words: `per_word` of them, each with `shift` added."""

    grid: InputGrid
    per_word: int
    shift: int

    @property
    def corrections(self) -> int:
        return 2 if self.shift else 1

    def count(self, depth: int) -> int:
        return ceil_div(depth, self.per_word)

    def corrected(
        self,
        c: Code,
        sums: Sequence[Sequence[Vector]],
        left: Pointer,
        rows: Sequence[int],
        right: Pointer,
        loops: Sequence[Loop],
    ) -> list[list[Vector]]:
        """Return the real values of the integer `sums` that `multiply` gave for these arguments."""
        *taps, words = loops
        left, right = left + words.iterations, right + words.iterations * words.right
        scales = [c.load(right + (self.corrections * words.right + v * c.width)) for v in range(len(sums))]
        start = [[x.bits().view(np.int32).to_floats() * scale for x in column] for column, scale in zip(sums, scales)]
        loops = [*taps, words._replace(iterations=self.corrections)]
        return multiply(c, left, rows, right, [c.width] * len(sums), loops, start)


def level_words(target: Target, weights: Weights) -> LevelWords | None:
    """Return the words of a product that should run in integers."""
    grid, per_word = weights.input_grid, target.levels_per_word
    if not (grid and per_word and weights.groups == 1 and weights.taps * weights.depth <= _MOST_DEPTH):
        return None
    if weights.depth < _LEAST_DEPTH or weights.columns < _LEAST_COLUMNS:
        return None
    if per_word == 2:
        return LevelWords(grid, per_word, 0)
    # x86 multiplies unsigned bytes by signed ones, and Arm signed by signed.
    return LevelWords(grid, per_word, -grid.lowest - (128 if target.is_arm else 0))


class LevelRows(SourceReader):
    """A source whose rows are staged as words of levels, and then their corrections."""

    def __init__(self, source: SourceReader, words: LevelWords) -> None:
        self.source, self.words, self.chain, self.buffer = source, words, source.chain, source.buffer
        self.channels = words.count(source.channels) + words.corrections
        self.shape, self.is_plain = (*source.shape[:-1], self.channels), False

    def memory_ranges(self, row: Index, rows: int) -> list[MemoryRange]:
        return self.source.memory_ranges(row, rows)

    def copy(self, c: Code, row: Index, count: Index, destination: Pointer, pitch: int) -> None:
        grid, per_word, shift = self.words
        for start, length in c.runs(count, 4):
            first, sums = destination + start * pitch, [Variable(c.vector(0.0)) for _ in range(length)]
            for channel, lanes in c.blocks(self.source.channels, c.width):
                address = first.view(np.int8 if per_word == 4 else np.int16) + channel
                for offset, value in enumerate(self.source.read(c, row + start, range(length), channel, lanes)):
                    levels = c.fma(value, 1 / grid.scale, _WHOLE + shift)
                    if per_word == 4:  # a value that was kept in bfloat16 may lie just outside the grid
                        lowest = _WHOLE + shift + grid.lowest
                        levels = levels.at_least(lowest).at_most(lowest + 255)
                    c.store(address + offset * pitch * per_word, levels.bits(), lanes)
                    sums[offset].value += value.only(lanes)
            for offset, total in enumerate(sums):
                corrections = c.sum_lanes(total.value).where(c.first_lanes(1), 1.0)
                after = first + (offset * pitch + self.channels - self.words.corrections)
                c.store(after, corrections, self.words.corrections)


@dataclass(frozen=True, kw_only=True)
class LevelPacking(PanelPacking):
    """Panels whose rows for each tap are the words of levels, the corrections, and the scale of the words' sums."""

    words: LevelWords
    keeps_levels: ClassVar[bool] = True

    @property
    def rows(self) -> int:
        return self.words.count(self.weights.depth) + self.words.corrections + 1

    def add_phase(self, k: Kernel, destination: Buffer) -> None:
        weights, (count, words) = self.weights, self.shape
        assert isinstance(weights.storage, Dequantizer)
        raw = replace(weights, storage=weights.storage.values, taps=1)
        floats = k.local(round_up(weights.depth, self.words.per_word), self.size)
        tasks = k.task_count(count, 8 * count * words / k.target.width, 1)

        @k.phase(tasks)
        def _(c: Code, task: Int) -> None:
            for panel, _, column, columns in self.panels.each(c, *c.share(task, tasks, count)):
                pitch = round_up(columns, c.width)
                with c.loop(weights.taps) as tap:
                    raw.pack(c, raw.start(0, column) + tap * raw.tap_stride, columns, c[floats])
                    to = c[destination] + (panel * words + tap * (self.rows * pitch))
                    for v, lanes in enumerate(lanes_of(columns, c.width)):
                        start = v * c.width
                        self._pack_vector(c, c[floats] + start, to + start, pitch, column + start, lanes)

    def _pack_vector(self, c: Code, levels: Pointer, to: Pointer, pitch: int, column: Index, lanes: int) -> None:
        """Write one tap's rows for one vector of columns, from their `levels` as floats."""
        source, (grid, per_word, shift) = self.weights.storage, self.words
        assert isinstance(source, Dequantizer)
        middle, bits = 128 if source.values.dtype == np.uint8 else 0, 32 // per_word
        total = Variable(c.vector(0.0))
        for first, count in c.blocks(self.weights.depth, per_word):
            word = c.ints(0)
            for place in range(count):
                signed = c.load(levels + (first + place) * pitch) - middle
                word |= ((signed + _WHOLE).bits() & (2**bits - 1)) << (bits * place)
                total.value += signed
            c.store(to + first // per_word * pitch, word.as_float_bits())

        def parameter(buffer: Buffer, shape: tuple[int, ...]) -> Vector:
            return c.load(c[buffer] + column, lanes) if max(shape) > 1 else c.broadcast(c[buffer])

        scale, zero_point, offset = (parameter(*part) for part in source.parameters)
        of_sums = scale * grid.scale
        corrections = [c.fma(middle - zero_point, scale, offset), total.value * -shift * of_sums]
        rows = [*corrections[: self.words.corrections], of_sums]
        for row, vector in enumerate(rows, self.words.count(self.weights.depth)):
            c.store(to + row * pitch, vector)
