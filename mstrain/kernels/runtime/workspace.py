"""The memory in which values live that only kernels touch.

XLA allocates its temporaries afresh for every run, which costs a page fault for each 4 KiB. The runtime keeps its
workspace from step to step. It holds the running phase's arguments, then the shared buffers, then each thread's own.
"""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mstrain.kernels.runtime.description import Description
from mstrain.kernels.sizes import FLOAT_BYTES, round_up
from mstrain.kernels.target import APART

ARGUMENT_BYTES = 32 << 10
_SKEW = 384  # keeps large buffers of round sizes from meeting in the same cache sets
_TOLERATED_WASTE = 1.05


class Launch(NamedTuple):
    """One run of a kernel, with the names of its buffers."""

    kernel: Description
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    scratch: tuple[str, ...]

    @property
    def overwritten(self) -> dict[str, str]:
        """Each output that is written in place, with the input whose place it takes."""
        return {self.outputs[output]: self.inputs[operand] for output, operand in self.kernel.overwrites.items()}


@dataclass(frozen=True)
class Workspace:
    """Where the buffers of some launches lie.

    Attributes:
        offsets: The start of each shared buffer, in bytes.
        shared_bytes: Where the threads' local buffers start.
        local_stride: Bytes of local buffers for each thread.
        threads: Threads that may share a phase.
    """

    offsets: Mapping[str, int]
    shared_bytes: int
    local_stride: int
    threads: int

    @property
    def nbytes(self) -> int:
        return self.shared_bytes + self.threads * self.local_stride

    def local_offsets(self, kernel: Description) -> list[int]:
        """Return where the first thread has each of a kernel's local buffers."""
        return list(itertools.accumulate(map(_aligned, kernel.local_sizes), initial=self.shared_bytes))[:-1]


@dataclass
class _MemoryBlock:
    """Memory that is in use from one launch to another, both included."""

    size: int
    first: int
    last: int


def plan_workspace(launches: Sequence[Launch], external: set[str]) -> Workspace:
    """Place all that `launches` write, except the values that lie outside the workspace."""
    blocks, numbers = _blocks(launches, external)
    starts = _lay_out(blocks)
    return Workspace(
        offsets={name: starts[number] for name, number in numbers.items()},
        shared_bytes=_end(blocks, starts),
        local_stride=max((sum(map(_aligned, launch.kernel.local_sizes)) for launch in launches), default=0),
        threads=max((launch.kernel.target.threads for launch in launches), default=1),
    )


def _aligned(size: int) -> int:
    """Round a number of bytes up, so that buffers share no cache line."""
    return round_up(size, FLOAT_BYTES * APART)


def _blocks(launches: Sequence[Launch], external: set[str]) -> tuple[list[_MemoryBlock], dict[str, int]]:
    """Return the blocks in the order of their first use, and the number of each buffer's block."""
    last_use = {
        name: moment
        for moment, launch in enumerate(launches)
        for name in (*launch.inputs, *launch.outputs, *launch.scratch)
    }
    blocks: list[_MemoryBlock] = []
    numbers: dict[str, int] = {}
    for moment, launch in enumerate(launches):
        kernel = launch.kernel
        for output, operand in kernel.reuses.items():
            name, donor = launch.outputs[output], numbers.get(launch.inputs[operand])
            if donor is not None and blocks[donor].last == moment and name not in external and last_use[name] > moment:
                numbers[name] = donor
                blocks[donor].last = last_use[name]
        sizes = [*(kind.nbytes for kind in kernel.outputs), *kernel.scratch_sizes]
        for name, size in zip((*launch.outputs, *launch.scratch), sizes):
            if name not in external and name not in numbers:
                numbers[name] = len(blocks)
                skew = _SKEW if size >= 4096 else 0
                blocks.append(_MemoryBlock(_aligned(max(size, 1)) + skew, moment, last_use[name]))
    return blocks, numbers


def _lay_out(blocks: Sequence[_MemoryBlock]) -> list[int]:
    """Return each block's offset.

    In the order of time, activations pile up and come off like a stack, so what is reused is still cached. Largest first
    leaves fewer holes, and is chosen where that saves much.
    """
    stacked = _first_fit(blocks, range(len(blocks)))
    if _end(blocks, stacked) <= _TOLERATED_WASTE * _peak(blocks):
        return stacked
    packed = _first_fit(blocks, sorted(range(len(blocks)), key=lambda number: -blocks[number].size))
    return stacked if _end(blocks, stacked) <= _TOLERATED_WASTE * _end(blocks, packed) else packed


def _end(blocks: Sequence[_MemoryBlock], starts: Sequence[int]) -> int:
    return max((start + block.size for block, start in zip(blocks, starts)), default=ARGUMENT_BYTES)


def _peak(blocks: Sequence[_MemoryBlock]) -> int:
    """Return the most bytes that are in use at once, which no layout can beat."""
    changes = sorted([*((b.first, b.size) for b in blocks), *((b.last + 1, -b.size) for b in blocks)])
    return max(itertools.accumulate((change for _, change in changes), initial=ARGUMENT_BYTES))


def _first_fit(blocks: Sequence[_MemoryBlock], order: Iterable[int]) -> list[int]:
    """Give each block in turn the lowest offset that is free during its life."""
    starts = [0] * len(blocks)
    placed = np.empty((4, len(blocks)), np.int64)  # start, end, first and last moment; ordered by start
    for count, number in enumerate(order):
        block = blocks[number]
        lows, highs, firsts, lasts = placed[:, :count]
        meets = np.flatnonzero((firsts <= block.last) & (lasts >= block.first))
        gaps = np.maximum.accumulate(np.append(ARGUMENT_BYTES, highs[meets]))
        start = starts[number] = int(gaps[np.append(lows[meets] - gaps[:-1] >= block.size, True).argmax()])
        position = bisect.bisect(lows, start)
        placed[:, position + 1 : count + 1] = placed[:, position:count]
        placed[:, position] = start, start + block.size, block.first, block.last
    return starts
