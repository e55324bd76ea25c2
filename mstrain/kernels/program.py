"""Kernels, with a place for each of their buffers, as one call of the runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mstrain.kernels.library import note_workspace, require_routine
from mstrain.kernels.runtime import IMMEDIATE, WORKSPACE, Header

if TYPE_CHECKING:
    from mstrain.kernels.kernel import Kernel

ALIGNMENT = 128
ARGUMENT_BYTES = 32 << 10  # the start of the workspace holds the arguments of the running phase


class Place(NamedTuple):
    """Where a buffer lies: at `offset` bytes in one of the call's buffers, or in the workspace."""

    source: int
    offset: int = 0


@dataclass
class Placed:
    """A kernel and the places of its inputs, outputs and scratch buffers."""

    kernel: "Kernel"
    inputs: Sequence[Place]
    outputs: Sequence[Place]
    scratch: Sequence[Place]


def aligned(size: int) -> int:
    """Round a number of bytes up, so that buffers share no cache line."""
    return -(-size // ALIGNMENT) * ALIGNMENT


def consecutive(sizes: Sequence[int], start: int) -> list[Place]:
    """Lay buffers out in the workspace, one after another."""
    return [Place(WORKSPACE, start + sum(map(aligned, sizes[:index]))) for index in range(len(sizes))]


def local_bytes(kernel: "Kernel") -> int:
    """Return the workspace that each thread needs for a kernel's local buffers."""
    return sum(map(aligned, kernel.local_sizes))


def encode(
    calls: Sequence[Placed], shared_bytes: int, local_stride: int, lease: tuple[int, int] = (-1, -1)
) -> np.ndarray:
    """Compile what the calls need and return their program.

    Args:
        calls: The kernels, in the order in which they run.
        shared_bytes: Where in the workspace the threads' local buffers start.
        local_stride: Bytes of local buffers for each thread.
        lease: The header's `lease_from` and `lease_to`.
    """
    words: list[int] = []
    for call in calls:
        kernel = call.kernel
        local = consecutive(kernel.local_sizes, shared_bytes)
        places = {"input": call.inputs, "output": call.outputs, "scratch": call.scratch, "local": local}
        for phase in kernel.phases:
            code = phase.generate(kernel.target)
            if 8 * len(code.arguments) > ARGUMENT_BYTES:
                raise ValueError(f"kernel {kernel.name}: a phase takes at most {ARGUMENT_BYTES // 8} arguments.")
            words += [require_routine(code.module(), kernel.target), phase.tasks, len(code.arguments)]
            for argument in code.arguments:
                words += (IMMEDIATE, argument) if isinstance(argument, int) else places[argument.kind][argument.index]
    threads = calls[0].kernel.target.threads
    workspace = shared_bytes + threads * local_stride
    note_workspace(workspace)
    header = Header(sum(len(call.kernel.phases) for call in calls), threads, workspace, local_stride, *lease)
    return np.array([*header, *words], np.int64)
