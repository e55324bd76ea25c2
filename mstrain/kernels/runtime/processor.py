"""What generated code asks of the processor: its floating-point mode, its instructions and its cores."""

from collections.abc import Sequence

from mstrain.kernels.codegen.ir import Index, Int
from mstrain.kernels.codegen.procedures import Module, Procedure
from mstrain.kernels.machine import ARM_BFLOAT16, ARM_BYTE_DOTS
from mstrain.kernels.runtime.thread_choice import define_default_threads
from mstrain.kernels.target import Target

# XLA's mode: round to nearest, no traps, and denormals are zero.
_FLUSHING_MXCSR, _FLUSHING_FPCR = 0x9FC0, 1 << 24

# The bits of CPUID that x86-64-v3 and v4 stand for.
_BASIC = (0, 9, 12, 13, 19, 20, 22, 23, 27, 28, 29)  # SSE3 to 4.2, FMA, CX16, MOVBE, POPCNT, OSXSAVE, AVX, F16C
_EXTENDED = (0, 5)  # LAHF, LZCNT
_AVX2 = (3, 5, 8)  # with BMI1 and BMI2
_AVX512 = (16, 17, 28, 30, 31)  # F, DQ, CD, BW, VL
_AVX512_BFLOAT16, _AVX512_VNNI, _AVX_VNNI = (5,), (11,), (4,)
_YMM_STATE, _ZMM_STATE = (1, 2), (5, 6, 7)  # of XCR0: the registers that the system saves for a thread
_EAX, _EBX, _ECX = range(3)
_ANY_X86 = '"target-cpu"="x86-64" "target-features"="+xsave"'

# `cpuid(leaf, answer, subleaf)`. LLVM has no intrinsic for it, and llvmlite assembles only for the processor it runs on.
_CPUID = (
    "53",  # push rbx
    "89 f8",  # mov eax, edi
    "89 d1",  # mov ecx, edx
    "0f a2",  # cpuid
    "48 89 06",  # mov [rsi], rax
    "48 89 5e 08",  # mov [rsi + 8], rbx
    "48 89 4e 10",  # mov [rsi + 16], rcx
    "5b",  # pop rbx
    "c3",  # ret
)


def define_processor(module: Module, target: Target) -> None:
    """Add what a program needs that runs phases without XLA and Python.

    - `cpu_is_supported()` returns 1 or 0. No other procedure may run before it has returned 1.
    - `flush_denormals()` sets the mode that XLA runs kernels in, and returns the one before.
    - `restore_float_mode(mode)` sets that again.
    - `default_threads()` returns how many threads are worth running.
    """
    _define_cpu_check(module, target)
    define_default_threads(module, target)
    with module.define("flush_denormals", 0) as p:
        p.give(flush_denormals(p, target))
    with module.define("restore_float_mode", 1) as p:
        write_float_mode(p, target, *p.arguments)


def flush_denormals(p: Procedure, target: Target) -> Int:
    """Set the mode that XLA runs kernels in, and return the one before."""
    before = read_float_mode(p, target)
    write_float_mode(p, target, _FLUSHING_FPCR if target.is_arm else _FLUSHING_MXCSR)
    return before


def read_float_mode(p: Procedure, target: Target) -> Int:
    """Return this thread's rounding and handling of denormals."""
    if target.is_arm:
        return Int(p, "i64", p.call("i64", "llvm.aarch64.get.fpcr"))
    word = p.words(1)
    p.write(word, 0)
    p.call("void", "llvm.x86.sse.stmxcsr", p.pointer(word))
    return p.read(word)


def write_float_mode(p: Procedure, target: Target, mode: Index) -> None:
    """Set what `read_float_mode` returns."""
    if target.is_arm:
        p.call("void", "llvm.aarch64.set.fpcr", p.int(mode))
        return
    word = p.words(1)
    p.write(word, mode)
    p.call("void", "llvm.x86.sse.ldmxcsr", p.pointer(word))


def pause(p: Procedure, target: Target) -> None:
    """Idle for a moment in a loop that spins."""
    if target.is_arm:
        p.call("void", "llvm.aarch64.isb", "i32 15")  # `yield` takes no time on most cores
    else:
        p.call("void", "llvm.x86.sse2.pause")


def _define_cpu_check(module: Module, target: Target) -> None:
    if target.is_arm:  # but for these, each Arm target asks for no more than its system does
        needs = {ARM_BFLOAT16: target.uses_bfloat16, ARM_BYTE_DOTS: target.has_byte_dots and target.system != "darwin"}
        with module.define("cpu_is_supported", 0) as p:
            for (entry, bit), is_needed in needs.items():
                if is_needed:
                    _require(p, p.libc("getauxval", entry), (bit,))
            p.give(1)
        return
    features, registers = [*_AVX2], [*_YMM_STATE]
    if target.name == "avx512":
        features += _AVX512
        if target.system != "darwin":  # it turns the wide registers on at their first use
            registers += _ZMM_STATE
    module.machine_code("cpuid", 3, bytes.fromhex("".join(_CPUID)))
    with module.define("cpu_is_supported", 0, _ANY_X86) as p:
        with p.when(_cpuid(p, 0, _EAX) < 7):
            p.give(0)
        _require(p, _cpuid(p, 1, _ECX), _BASIC)
        _require(p, _cpuid(p, 0x80000001, _ECX), _EXTENDED)
        _require(p, _cpuid(p, 7, _EBX), features)
        if target.uses_bfloat16 and target.name == "avx512":
            _require(p, _cpuid(p, 7, _EAX, subleaf=1), _AVX512_BFLOAT16)
        if target.has_byte_dots and target.name == "avx512":
            _require(p, _cpuid(p, 7, _ECX), _AVX512_VNNI)
        if target.has_byte_dots and target.name == "avx2":
            _require(p, _cpuid(p, 7, _EAX, subleaf=1), _AVX_VNNI)
        _require(p, Int(p, "i64", p.call("i64", "llvm.x86.xgetbv", "i32 0")), registers)
        p.give(1)


def _cpuid(p: Procedure, leaf: int, register: int, subleaf: int = 0) -> Int:
    answer = p.words(3)
    p.run("cpuid", leaf, answer, subleaf)
    return p.read(answer + 8 * register)


def _require(p: Procedure, register: Int, bits: Sequence[int]) -> None:
    mask = sum(1 << bit for bit in bits)
    with p.when((register & mask).differs(mask)):
        p.give(0)
