"""Programs with their routines, the runner and the thread pool, as one object file for a platform's linker."""

from collections.abc import Mapping

import numpy as np

from mstrain.kernels.codegen.code import ENTRY
from mstrain.kernels.codegen.compiler import compile_object
from mstrain.kernels.codegen.procedures import Module
from mstrain.kernels.runtime.description import Description
from mstrain.kernels.runtime.library import Routine, routines_of
from mstrain.kernels.runtime.pool import define_pool
from mstrain.kernels.runtime.processor import define_processor
from mstrain.kernels.runtime.program import BufferOffset, KernelProgram
from mstrain.kernels.runtime.runner import run_phases
from mstrain.kernels.runtime.workspace import Workspace
from mstrain.kernels.target import Target

EXPORTED = (
    "cpu_is_supported",
    "default_threads",
    "flush_denormals",
    "restore_float_mode",
    "start_pool",
    "start_helpers",
    "stop_pool",
    "run_program",
    "built_in_data",
)


class ProgramArchive:
    """Collects programs. Equal routines, and equal programs, are kept once."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._routines: dict[str, int] = {}
        self._kernels: dict[Description, list[Routine]] = {}
        self._programs: dict[bytes, int] = {}

    def add(self, program: KernelProgram, workspace: Workspace, places: Mapping[str, BufferOffset]) -> int:
        """Return the number by which `run_program(number, buffers, workspace, pool, threads)` runs it."""
        for launch in program.launches:
            if launch.kernel not in self._kernels:
                self._kernels[launch.kernel] = routines_of(launch.kernel, self._number)
                if launch.kernel.target.uses_bfloat16:
                    self._target = self._target.in_bfloat16()
        words = program.encode(workspace, self._kernels, places).astype("<i8").tobytes()
        return self._programs.setdefault(words, len(self._programs))

    def _number(self, text: str) -> int:
        return self._routines.setdefault(text, len(self._routines))

    def object_file(self, prefix: str, data: bytes) -> bytes:
        """Compile it all. The functions `EXPORTED` get the prefix, and `built_in_data()` gives the address of `data`."""
        routines = (text.replace(f"@{ENTRY}(", f"@{ENTRY}{number}(", 1) for text, number in self._routines.items())
        exports = {name: prefix + name for name in EXPORTED}
        return compile_object([self._runtime(data), *routines], self._target, exports)

    def _runtime(self, data: bytes) -> str:
        module = Module()
        define_pool(module, self._target)
        define_processor(module, self._target)
        with module.define("built_in_data", 0) as p:
            p.give(p.address("@data"))
        with module.define("run_program", 5) as p:
            number, buffers, workspace, pool, threads = p.arguments
            run_phases(
                p,
                p.address("@programs") + p.read(p.address("@starts") + number * 8),
                workspace,
                pool=pool,
                threads=threads,
                routine_of=lambda key: p.read(p.address("@routines") + key * 8),
                buffer_of=lambda source: p.read(buffers + source * 8),
            )
        starts = np.cumsum([0, *map(len, self._programs)], dtype="<i8")
        names = [f"@{ENTRY}{number}" for number in self._routines.values()]
        table = ", ".join(f"ptr {name}" for name in names)
        return "\n".join(
            [
                str(module),
                _constant("data", data),
                _constant("programs", b"".join(self._programs)),
                _constant("starts", starts.tobytes()),
                f"@routines = private constant [{len(names)} x ptr] [{table}], align 8",
                *(f"declare void {name}(i64, ptr, i64)" for name in names),
            ]
        )


def _constant(name: str, data: bytes) -> str:
    escaped = "\\" + data.hex("\\") if data else ""
    return f'@{name} = private constant [{len(data)} x i8] c"{escaped}", align 128'
