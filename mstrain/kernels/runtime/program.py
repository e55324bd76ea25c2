"""Kernels, with a place for each of their buffers, as one call of the runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from mstrain.kernels.runtime.description import Description
from mstrain.kernels.runtime.handler import IMMEDIATE, WORKSPACE, Header
from mstrain.kernels.runtime.library import note_workspace, require_routine
from mstrain.kernels.sizes import round_up
from mstrain.kernels.target import APART

ARGUMENT_BYTES = 32 << 10  # the start of the workspace holds the arguments of the running phase


class Address(NamedTuple):
    """Where a buffer lies: at `offset` bytes in one of the call's buffers, or in the workspace."""

    source: int
    offset: int = 0


@dataclass
class Placed:
    """A kernel and the places of its inputs, outputs and scratch buffers."""

    kernel: Description
    inputs: Sequence[Address]
    outputs: Sequence[Address]
    scratch: Sequence[Address]


def aligned(size: int) -> int:
    """Round a number of bytes up, so that buffers share no cache line."""
    return round_up(size, 4 * APART)


def consecutive(sizes: Sequence[int], start: int) -> list[Address]:
    """Lay buffers out in the workspace, one after another."""
    return [Address(WORKSPACE, start + sum(map(aligned, sizes[:index]))) for index in range(len(sizes))]


def local_bytes(kernel: Description) -> int:
    """Return the workspace that each thread needs for a kernel's local buffers."""
    return sum(map(aligned, kernel.local_sizes))


@dataclass(eq=False)
class KernelProgram:
    """What one call of the runtime does.

    Attributes:
        calls: The kernels, in the order in which they run.
        results: The types of the call's results.
        aliases: For each operand that is overwritten, the result that it becomes.
        shared_bytes: Where in the workspace the threads' local buffers start.
        local_stride: Bytes of local buffers for each thread.
        threads: Threads that may share a phase.
        lease: The header's `lease_from` and `lease_to`.
    """

    calls: Sequence[Placed]
    results: Sequence[jax.ShapeDtypeStruct]
    aliases: dict[int, int]
    shared_bytes: int
    local_stride: int
    threads: int
    lease: tuple[int, int] = (-1, -1)

    def __repr__(self) -> str:
        return repr([call.kernel for call in self.calls])

    @classmethod
    def of(cls, kernel: Description) -> "KernelProgram":
        """Return the program of a single kernel, whose inputs and outputs are the call's operands and results."""
        count = len(kernel.inputs)
        places = [Address(index) for index in range(count + len(kernel.outputs))]
        call = Placed(kernel, places[:count], places[count:], consecutive(kernel.scratch_sizes, ARGUMENT_BYTES))
        aliases = {operand: result for result, operand in kernel.overwrites.items()}
        shared_bytes = ARGUMENT_BYTES + sum(map(aligned, kernel.scratch_sizes))
        return cls([call], kernel.outputs, aliases, shared_bytes, local_bytes(kernel), kernel.target.threads)

    def encode(self) -> np.ndarray:
        """Compile the routines that are not loaded yet, and return the words that the runtime reads."""
        words: list[int] = []
        for call in self.calls:
            kernel = call.kernel
            local = consecutive(kernel.local_sizes, self.shared_bytes)
            places = {"input": call.inputs, "output": call.outputs, "scratch": call.scratch, "local": local}
            for phase in kernel.phases:
                code = phase.generate(kernel.target)
                if 8 * len(code.arguments) > ARGUMENT_BYTES:
                    raise ValueError(f"kernel {kernel.name}: a phase takes at most {ARGUMENT_BYTES // 8} arguments.")
                words += [require_routine(code.module(), kernel.target), phase.tasks, len(code.arguments)]
                for argument in code.arguments:
                    words += (
                        (IMMEDIATE, argument) if isinstance(argument, int) else places[argument.kind][argument.index]
                    )
        workspace = self.shared_bytes + self.threads * self.local_stride
        note_workspace(workspace)
        phases = sum(len(call.kernel.phases) for call in self.calls)
        return np.array([*Header(phases, self.threads, workspace, self.local_stride, *self.lease), *words], np.int64)
