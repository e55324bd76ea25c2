"""LLVM text to object code, and object code into this process."""

import functools
import itertools
import threading

from llvmlite import binding as llvm

from mstrain.kernels.target import Target

_lock = threading.RLock()
_library_numbers = itertools.count()


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def compile_module(text: str, target: Target) -> bytes:
    """Return the object code of an LLVM module.

    The generator has already unrolled and vectorised, so variables are put into registers and nothing more is run
    before code generation.
    """
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(target.triple, target.cpu, target.features)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        with (
            llvm.create_pipeline_tuning_options(speed_level=1) as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.run(module, builder)
        return machine.emit_object(module)


def link(object_code: bytes, *symbols: str) -> llvm.ResourceTracker:
    """Load object code. The result maps `symbols` to addresses, and the code is freed with it."""
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    with _lock:
        return builder.link(_linker(), f"library{next(_library_numbers)}")
