"""LLVM text to object code, and object code into this process."""

import functools
import itertools
import threading
import weakref
from typing import TYPE_CHECKING

from mstrain.kernels.loading import explaining_failure, llvm
from mstrain.kernels.target import Target

if TYPE_CHECKING:
    from llvmlite.binding import LLJIT, ResourceTracker, TargetMachine

_LIBRARIES_PER_LINKER = 256
_lock = threading.RLock()
_library_numbers = itertools.count()


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> "TargetMachine":
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()
    target = llvm().Target.from_triple(triple or llvm().get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small")


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> "LLJIT":
    """A linker keeps some memory for each library that it ever loaded, so a new one takes over from time to time."""
    llvm().initialize_native_target()
    llvm().initialize_native_asmprinter()
    # JITLink maps a library's code and constants together; the default may put them further apart than an offset reaches.
    return llvm().create_lljit_compiler(use_jit_link=True)


@explaining_failure("generating code")
def compile_module(text: str, target: Target) -> bytes:
    """Return the object code of an LLVM module.

    The generator has already unrolled and vectorised, so variables are put into registers and nothing more is run
    before code generation.
    """
    with _lock, llvm().create_context() as context, llvm().parse_assembly(text, context) as module:
        machine = _machine(target.triple, target.cpu, target.features)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        with (
            llvm().create_pipeline_tuning_options(speed_level=1) as options,
            llvm().create_pass_builder(machine, options) as builder,
            llvm().create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.run(module, builder)
        return machine.emit_object(module)


class Library:
    """Object code, loaded into this process until this object goes."""

    @explaining_failure("linking code into this process")
    def __init__(self, object_code: bytes, *symbols: str) -> None:
        self.object_code = object_code
        builder = llvm().JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        with _lock:
            number = next(_library_numbers)
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            tracker = builder.link(linker, f"library{number}")
        self.addresses = {symbol: tracker[symbol] for symbol in symbols}
        weakref.finalize(self, _unload, tracker, linker).atexit = False  # a step may still be running at exit


def _unload(tracker: "ResourceTracker", linker: "LLJIT") -> None:
    """Holding `linker` until now keeps it from going before its library."""
    tracker.close()
