"""Kernels as a JAX primitive that lowers to a call of the runtime through XLA's FFI."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mstrain.kernels.program import (
    ARGUMENT_BYTES,
    Place,
    Placed,
    aligned,
    consecutive,
    encode,
    local_bytes,
)
from mstrain.kernels.runtime import HANDLER

if TYPE_CHECKING:
    from mstrain.kernels.kernel import Kernel

kernel_call = Primitive("mstrain_kernel")
kernel_call.multiple_results = True


def call_kernel(kernel: "Kernel", operands: Sequence[Any]) -> list[jax.Array]:
    """Apply a kernel to arrays or tracers."""
    return kernel_call.bind(*map(jax.numpy.asarray, operands), kernel=kernel)


def _call_alone(*operands: jax.Array, kernel: "Kernel") -> Sequence[jax.Array]:
    places = [Place(index) for index in range(len(operands) + len(kernel.outputs))]
    scratch = consecutive(kernel.scratch_sizes, ARGUMENT_BYTES)
    call = Placed(kernel, places[: len(operands)], places[len(operands) :], scratch)
    program = encode([call], ARGUMENT_BYTES + sum(map(aligned, kernel.scratch_sizes)), local_bytes(kernel))
    aliases = {operand: result for result, operand in kernel.overwrites.items()}
    return jax.ffi.ffi_call(HANDLER, kernel.outputs, input_output_aliases=aliases)(*operands, program=program)


kernel_call.def_impl(lambda *operands, kernel: jax.jit(functools.partial(kernel_call.bind, kernel=kernel))(*operands))
kernel_call.def_abstract_eval(lambda *_, kernel: [jax.core.ShapedArray(o.shape, o.dtype) for o in kernel.outputs])
mlir.register_lowering(kernel_call, mlir.lower_fun(_call_alone, multiple_results=True), platform="cpu")
