"""Running kernels without XLA: between guard pages, or as an AArch64 program under qemu."""

import ctypes
import mmap
import subprocess
import sys
from dataclasses import replace

import numpy as np

from mstrain.kernels import Kernel
from mstrain.kernels.codegen.code import ENTRY
from mstrain.kernels.codegen.compiler import Library, compile_module
from mstrain.kernels.codegen.procedures import Module
from mstrain.kernels.runtime.handler import HANDLER, runtime_module
from mstrain.kernels.runtime.library import routines_of
from mstrain.kernels.runtime.program import program_of
from mstrain.kernels.target import NEON

ARM = replace(NEON, triple="aarch64-unknown-linux-gnu")
ARM_TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")
_GUARD = 1 << 20
_IMAGE_ADDRESS = 0x2000000000


def run_with(monkeypatch, runner):
    """Make `Kernel.run` call `runner(kernel, inputs, outputs)` at once, with NumPy arrays; it fills the outputs."""

    def run(kernel):
        inputs = [np.ascontiguousarray(operand) for operand in kernel._operands]
        outputs = [_poisoned(kind) for kind in kernel.outputs]
        for output, operand in kernel.overwrites.items():
            outputs[output][...] = inputs[operand].reshape(outputs[output].shape)
        runner(kernel, inputs, outputs)
        return outputs

    monkeypatch.setattr(Kernel, "run", run)


def _poisoned(kind):
    """An array with all bits set, so that floats are NaN."""
    return np.full(kind.nbytes, 255, np.uint8).view(kind.dtype).reshape(kind.shape)


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def _guarded(contents, at_end):
    """A copy of some bytes that ends, or starts, right at memory that faults."""
    size = -(-contents.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * _GUARD), np.uint8)
    for start in (0, _GUARD + size):
        _forbid(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(_GUARD))
    view = memory[_GUARD + at_end * (size - contents.size) :][: contents.size]
    view[:] = contents
    return view


def between_guard_pages(kernel, inputs, outputs):
    """Scratch starts as NaN, and local memory again for each task; the tasks' order must not matter."""
    codes = [phase.generate(kernel.target) for phase in kernel.phases]
    libraries = [Library(compile_module(code.module(), kernel.target), ENTRY) for code in codes]
    results = []
    for at_end in (False, True):
        contents = {
            "input": [array.reshape(-1).view(np.uint8) for array in inputs],
            "output": [array.reshape(-1).view(np.uint8) for array in outputs],
            "scratch": [np.full(size, 255, np.uint8) for size in kernel.scratch_sizes],
            "local": [np.full(size, 255, np.uint8) for size in kernel.local_sizes],
        }
        buffers = {kind: [_guarded(array, at_end) for array in arrays] for kind, arrays in contents.items()}
        for phase, code, library in zip(kernel.phases, codes, libraries):
            words = [a if isinstance(a, int) else buffers[a.kind][a.index].ctypes.data for a in code.arguments]
            arguments = np.array(words, np.int64)
            routine = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.addresses[ENTRY])
            for task in range(phase.tasks)[:: -1 if at_end else 1]:
                for local in buffers["local"]:
                    local[:] = 255
                routine(task, arguments.ctypes.data, 0)
        assert all(map(np.array_equal, buffers["input"], contents["input"]))
        results.append(buffers["output"])
    for output, first, second in zip(outputs, *results):
        assert np.array_equal(first, second)
        output.reshape(-1).view(np.uint8)[:] = first


class Emulator:
    """Links a kernel's routines with the runtime, and has it called with a call frame like XLA's in a mapped file."""

    def __init__(self, folder, target=ARM):
        self.folder, self.target, self.routines = folder, target, {}
        self.runtime = self._compiled("runtime", runtime_module(ARM))

    def _number(self, text):
        return self.routines.setdefault(text, len(self.routines))

    def _compiled(self, name, text):
        path = self.folder / f"{name}.o"
        path.write_bytes(compile_module(text, self.target))
        return path

    def __call__(self, kernel, inputs, outputs):
        self.routines.clear()
        image = bytearray()

        def put(contents):
            image.extend(bytes(-len(image) % 16))
            address = _IMAGE_ADDRESS + len(image)
            image.extend((np.array(contents, np.int64) if isinstance(contents, list) else contents).tobytes())
            return address

        addresses = [put(array) for array in (*inputs, *outputs)]
        buffers = [put([48, 0, 11, address]) for address in addresses]
        program, workspace = program_of(kernel)
        words = program.encode(workspace, {kernel: routines_of(kernel, self._number)})
        operands, results = (
            [40, 0, len(inputs), 0, put(buffers[: len(inputs)])],
            [40, 0, len(outputs), 0, put(buffers[len(inputs) :])],
        )
        attributes = [48, 0, 1, 0, 0, put([put([5, words.size, put(words)])])]
        frame = put([168, 0, 0, 0, 3, *operands, *results, *attributes])
        path = self.folder / "image"
        path.write_bytes(image)
        objects = [
            self._compiled(key, text.replace(f"@{ENTRY}(", f"@routine{key}(")) for text, key in self.routines.items()
        ]
        objects += [self.runtime, self._compiled("main", self._main(len(image), frame))]
        subprocess.run([ARM_TOOLS[0], "-static", "-pthread", *objects, "-o", self.folder / "main"], check=True)
        with path.open("r+b") as file:
            subprocess.run([ARM_TOOLS[1], self.folder / "main"], stdin=file, check=True, timeout=120)
        image = path.read_bytes()
        for output, address in zip(outputs, addresses[len(inputs) :]):
            output.reshape(-1)[:] = np.frombuffer(image, output.dtype, output.size, address - _IMAGE_ADDRESS)

    def _main(self, size, frame):
        module, read_write, shared_and_fixed = Module(), 3, 0x11
        with module.define("main", 0) as p:
            p.libc("mmap", _IMAGE_ADDRESS, size, read_write, shared_and_fixed, 0, 0)
            p.libc("reset_pool")
            for key in self.routines.values():
                p.declarations[f"routine{key}"] = f"declare void @routine{key}()"
                p.libc("set_routine", key, p.address(f"@routine{key}"))
            p.give(p.libc(HANDLER, frame))
        return str(module)
