"""Kernels that run in turn, as one call of the runtime through XLA's FFI."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from mstrain.graph import TensorType
from mstrain.kernels.runtime.description import Description
from mstrain.kernels.runtime.handler import HANDLER, IMMEDIATE, WORKSPACE, Header
from mstrain.kernels.runtime.library import KernelSet, Routine
from mstrain.kernels.runtime.workspace import ARGUMENT_BYTES, Launch, Workspace, plan_workspace

HANDLE_TYPE = TensorType((2,), np.dtype(np.uint32))
"""Of the workspace's address, which one program of a step hands to the next."""


@dataclass(frozen=True)
class KernelProgram:
    """What one call of the runtime does. A buffer that is neither an operand nor a result lies in the workspace.

    Attributes:
        operands: The values that XLA hands in.
        results: The values that it gets back, with their types.
        aliases: For each result that overwrites an operand, that operand.
        handle_in: The operand that holds the workspace's address. Without one, the program takes a workspace.
        handle_out: The result that receives that address. Without one, the program gives the workspace back.
    """

    launches: Sequence[Launch]
    operands: Sequence[str]
    results: Mapping[str, TensorType]
    aliases: Mapping[str, str]
    handle_in: str = ""
    handle_out: str = ""

    def encode(self, workspace: Workspace, routines: Mapping[Description, Sequence[Routine]]) -> np.ndarray:
        """Return the words that the runtime reads; see `handler`."""
        numbers = {name: number for number, name in enumerate((*self.operands, *self.results))}

        def addresses(names: Sequence[str]) -> list[tuple[int, int]]:
            return [(numbers[name], 0) if name in numbers else (WORKSPACE, workspace.offsets[name]) for name in names]

        words: list[int] = []
        for launch in self.launches:
            buffers = {
                "input": addresses(launch.inputs),
                "output": addresses(launch.outputs),
                "scratch": addresses(launch.scratch),
                "local": [(WORKSPACE, offset) for offset in workspace.local_offsets(launch.kernel)],
            }
            for key, tasks, arguments in routines[launch.kernel]:
                if 8 * len(arguments) > ARGUMENT_BYTES:
                    raise ValueError(f"kernel {launch.kernel}: a phase takes at most {ARGUMENT_BYTES // 8} arguments.")
                words += key, tasks, len(arguments)
                for argument in arguments:
                    words += (
                        (IMMEDIATE, argument) if isinstance(argument, int) else buffers[argument.kind][argument.index]
                    )
        header = Header(
            phases=sum(len(launch.kernel.phases) for launch in self.launches),
            threads=workspace.threads,
            workspace=workspace.nbytes,
            local_stride=workspace.local_stride,
            handle_in=numbers.get(self.handle_in, -1),
            handle_out=numbers.get(self.handle_out, -1),
        )
        return np.array([*header, *words], np.int64)

    def call(self, words: np.ndarray, operands: Sequence[Any]) -> Sequence[jax.Array]:
        """Run the encoded program on arrays, traced or concrete, and return its results."""
        operand_numbers = {name: number for number, name in enumerate(self.operands)}
        aliases = {
            operand_numbers[self.aliases[name]]: number
            for number, name in enumerate(self.results)
            if name in self.aliases
        }
        types = [jax.ShapeDtypeStruct(*kind) for kind in self.results.values()]
        return jax.ffi.ffi_call(HANDLER, types, input_output_aliases=aliases)(*operands, program=words)


def program_of(kernel: Description) -> tuple[KernelProgram, Workspace]:
    """Return the program of a single kernel, whose inputs and outputs are the call's operands and results."""
    inputs, outputs, scratch = (
        tuple(f"{kind} {number}" for number in range(len(buffers)))
        for kind, buffers in (("input", kernel.inputs), ("output", kernel.outputs), ("scratch", kernel.scratch_sizes))
    )
    launches = [Launch(kernel, inputs, outputs, scratch)]
    aliases = {outputs[output]: inputs[operand] for output, operand in kernel.overwrites.items()}
    program = KernelProgram(launches, inputs, dict(zip(outputs, kernel.outputs)), aliases)
    return program, plan_workspace(launches, set(outputs))


_outside_steps = KernelSet()


def run_alone(kernel: Description, operands: Sequence[Any]) -> list[jax.Array]:
    """Run one kernel on arrays. Its code stays loaded for good, so this is for trying a kernel out."""
    program, workspace = program_of(kernel)
    return list(program.call(program.encode(workspace, _outside_steps.compile([kernel])), operands))
