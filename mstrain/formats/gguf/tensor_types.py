"""GGUF's types of tensors. Their blocks become the parts of a `Quantized`, which give the same bytes again."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from mstrain.graph import Quantized, Stored
from mstrain.graph.tensors import Encoding

Fields = dict[str, np.ndarray]


class Levels(NamedTuple):
    """Blocks taken apart. Each array starts with an axis of rows and one of blocks.

    Attributes:
        values: Integers, one for each byte.
        scales: A block's scale, or those of its sub-blocks and then their factor.
        offsets: The same for the offsets, if the type has any.
    """

    values: np.ndarray
    scales: tuple[np.ndarray, ...]
    offsets: tuple[np.ndarray, ...] = ()


class BlockType(NamedTuple):
    """A type of tensors, with the `code` by which files know it. Floats are blocks of one element.

    Attributes:
        file_type: The `general.file_type` of a model that is mostly of this type.
        block: The layout of `elements` neighbours in a row.
        encoding: That of its `Quantized`, but for the count of columns.
    """

    name: str
    code: int
    file_type: int
    block: np.dtype
    elements: int = 1
    encoding: Encoding | None = None
    split: Callable[[np.ndarray], Levels] | None = None
    join: Callable[[Levels], Fields] | None = None

    def size(self, elements: int) -> int:
        return elements // self.elements * self.block.itemsize

    def decode(self, blocks: np.ndarray) -> Quantized:
        """The matrix that has these rows of blocks."""
        assert self.split and self.encoding
        levels, rows, zero = self.split(blocks), len(blocks), np.zeros((1, 1), np.float32)

        def parameter(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
            return np.hstack([array.reshape(rows, -1).astype(np.float16) for array in arrays]) if arrays else zero

        parts = levels.values.reshape(rows, -1), parameter(levels.scales), zero, parameter(levels.offsets)
        tensor = Quantized(*parts, encoding=self.encoding._replace(bits=0))
        return tensor.packed(self.encoding.bits) if self.encoding.bits else tensor

    def encode(self, tensor: Quantized) -> np.ndarray:
        """The rows of blocks of a matrix whose `type_of` is this one."""
        assert self.join and self.encoding
        grid = tensor.shape[0], tensor.shape[1] // self.elements

        def arrays(parameter: np.ndarray) -> tuple[np.ndarray, ...]:
            if not tensor.encoding.group:
                return (np.broadcast_to(parameter, grid),)
            if parameter.size == 1:
                return ()
            entries, factors = np.hsplit(parameter, [tensor.encoding.first_factor])
            return entries.astype(np.int8).view(np.uint8).reshape(*grid, -1), factors

        values = tensor.unpacked().values.reshape(*grid, -1)
        blocks = np.empty(grid, self.block)
        for name, array in self.join(Levels(values, arrays(tensor.scale), arrays(tensor.offset))).items():
            blocks[name] = array
        return blocks


def _spread(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """In each `run` of bytes, the lowest `bits` of all come first, then the next ones of all, and so on."""
    runs = data.reshape(*data.shape[:-1], -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (runs >> shifts & (2**bits - 1)).reshape(*data.shape[:-1], -1)


def _gathered(values: np.ndarray, bits: int, run: int) -> np.ndarray:
    """The inverse of `_spread`, for the lowest `bits` of each value."""
    runs = values.reshape(*values.shape[:-1], -1, 8 // bits, run) & (2**bits - 1)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(runs << shifts, -2).reshape(*values.shape[:-1], -1)


def _signed(values: np.ndarray, bits: int) -> np.ndarray:
    return values.view(np.int8) - 2 ** (bits - 1)


def _unsigned(values: np.ndarray, bits: int) -> np.ndarray:
    return (values + 2 ** (bits - 1)).view(np.uint8)


def _split_q8_0(blocks: np.ndarray) -> Levels:
    return Levels(blocks["values"], (blocks["scale"],))


def _join_q8_0(levels: Levels) -> Fields:
    return {"scale": levels.scales[0], "values": levels.values}


def _split_q4_0(blocks: np.ndarray) -> Levels:
    return Levels(_signed(_spread(blocks["low"], 4, 16), 4), (blocks["scale"],))


def _join_q4_0(levels: Levels) -> Fields:
    return {"scale": levels.scales[0], "low": _gathered(_unsigned(levels.values, 4), 4, 16)}


def _split_q5_0(blocks: np.ndarray) -> Levels:
    values = _spread(blocks["low"], 4, 16) | np.unpackbits(blocks["high"], -1, bitorder="little") << 4
    return Levels(_signed(values, 5), (blocks["scale"],))


def _join_q5_0(levels: Levels) -> Fields:
    values = _unsigned(levels.values, 5)
    high = np.packbits(values >> 4, -1, bitorder="little")
    return {"scale": levels.scales[0], "high": high, "low": _gathered(values, 4, 16)}


def _split_q4_k(blocks: np.ndarray) -> Levels:
    """Eight scales and eight minimums have 6 bits each.

    The first four of each kind have a byte, whose top bits belong to the last four. Those share the remaining nibbles.
    """
    first, nibbles = blocks["entries"][..., :8], blocks["entries"][..., 8:]
    last = _spread(nibbles, 4, 4) | first >> 6 << 4
    scales, minimums = (np.concatenate([first[..., at] & 63, last[..., at]], -1) for at in (slice(4), slice(4, 8)))
    return Levels(_spread(blocks["low"], 4, 32), (scales, blocks["scale"]), (minimums, -blocks["minimum"]))


def _join_q4_k(levels: Levels) -> Fields:
    (scales, scale), (minimums, offset) = levels.scales, levels.offsets
    first, last = (np.concatenate([scales[..., at], minimums[..., at]], -1) for at in (slice(4), slice(4, 8)))
    entries = np.concatenate([first | last >> 4 << 6, _gathered(last, 4, 4)], -1)
    return {"scale": scale, "minimum": -offset, "entries": entries, "low": _gathered(levels.values, 4, 32)}


def _split_q5_k(blocks: np.ndarray) -> Levels:
    levels = _split_q4_k(blocks)
    return levels._replace(values=levels.values | _spread(blocks["high"], 1, 32) << 4)


def _join_q5_k(levels: Levels) -> Fields:
    return _join_q4_k(levels) | {"high": _gathered(levels.values >> 4, 1, 32)}


def _split_q6_k(blocks: np.ndarray) -> Levels:
    values = _spread(blocks["low"], 4, 64) | _spread(blocks["high"], 2, 32) << 4
    return Levels(_signed(values, 6), (blocks["entries"], blocks["scale"]))


def _join_q6_k(levels: Levels) -> Fields:
    values, (entries, scale) = _unsigned(levels.values, 6), levels.scales
    high = _gathered(values >> 4, 2, 32)
    return {"low": _gathered(values, 4, 64), "high": high, "entries": entries.view(np.int8), "scale": scale}


def _block(**fields: str) -> np.dtype:
    return np.dtype(list(fields.items()))


_Q8_0 = _block(scale="f2", values="32i1")
_Q4_0 = _block(scale="f2", low="16u1")
_Q5_0 = _block(scale="f2", high="4u1", low="16u1")
_Q4_K = _block(scale="f2", minimum="f2", entries="12u1", low="128u1")
_Q5_K = _block(scale="f2", minimum="f2", entries="12u1", high="32u1", low="128u1")
_Q6_K = _block(low="128u1", high="64u1", entries="16i1", scale="f2")

F32 = BlockType("F32", 0, 0, np.dtype(np.float32))
F16 = BlockType("F16", 1, 1, np.dtype(np.float16))
BF16 = BlockType("BF16", 30, 32, np.dtype(ml_dtypes.bfloat16))
Q8_0 = BlockType("Q8_0", 8, 7, _Q8_0, 32, Encoding((1, 32)), _split_q8_0, _join_q8_0)
TYPES = (
    F32,
    F16,
    BF16,
    Q8_0,
    BlockType("Q4_0", 2, 2, _Q4_0, 32, Encoding((1, 32), 4), _split_q4_0, _join_q4_0),
    BlockType("Q5_0", 6, 8, _Q5_0, 32, Encoding((1, 32), 5), _split_q5_0, _join_q5_0),
    BlockType("Q4_K", 12, 15, _Q4_K, 256, Encoding((1, 32), 4, group=8), _split_q4_k, _join_q4_k),
    BlockType("Q5_K", 13, 17, _Q5_K, 256, Encoding((1, 32), 5, group=8), _split_q5_k, _join_q5_k),
    BlockType("Q6_K", 14, 18, _Q6_K, 256, Encoding((1, 16), 6, group=16), _split_q6_k, _join_q6_k),
)


def type_of(tensor: Stored) -> BlockType | None:
    """The type that holds `tensor` as it is stored, if one does."""
    if not (isinstance(tensor, Quantized) and tensor.has_levels):
        dtype = tensor.values.dtype if isinstance(tensor, Quantized) else tensor.dtype
        return next((kind for kind in TYPES if kind.block == dtype), None)
    encoding = tensor.encoding._replace(columns=0)
    if tensor.is_per_channel and tensor.scale.shape[-1] == 1 and not encoding.bits:
        encoding = Encoding((1, 32))  # A row's scale serves all its blocks.
    kind = next((kind for kind in TYPES if kind.encoding == encoding), None)
    if kind is None or tensor.ndim != 2 or tensor.shape[1] % kind.elements:
        return None
    if encoding.group:
        return kind
    with np.errstate(over="ignore"):
        has_half_scales = np.array_equal(tensor.scale.astype(np.float16), tensor.scale)
    is_symmetric = tensor.values.dtype == np.int8 and not (tensor.zero_point.any() or tensor.offset.any())
    return kind if has_half_scales and is_symmetric else None
