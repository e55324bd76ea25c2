"""Kernels as JAX primitives, which lower to a call of the runtime through XLA's FFI."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mstrain.kernels.runtime.handler import HANDLER
from mstrain.kernels.runtime.program import KernelProgram


def _primitive(name: str, program_of: Callable[..., KernelProgram]) -> Primitive:
    def call(*operands: jax.Array, **parameters: Any) -> Sequence[jax.Array]:
        program = program_of(**parameters)
        function = jax.ffi.ffi_call(HANDLER, program.results, input_output_aliases=program.aliases)
        return function(*operands, program=program.encode())

    def result_types(*operands: Any, **parameters: Any) -> list[jax.core.ShapedArray]:
        return [jax.core.ShapedArray(result.shape, result.dtype) for result in program_of(**parameters).results]

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *operands, **given: jax.jit(functools.partial(primitive.bind, **given))(*operands))
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, mlir.lower_fun(call, multiple_results=True), platform="cpu")
    return primitive


kernel_call = _primitive("mstrain_kernel", KernelProgram.of)
program_call = _primitive("mstrain_program", lambda program: program)
