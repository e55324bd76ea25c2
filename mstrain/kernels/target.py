"""The CPU that kernels are generated for: vector width, registers, caches and threads."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace

from mstrain.kernels import machine
from mstrain.kernels.loading import llvm

LINE = 16  # floats in a cache line
APART = 2 * LINE  # floats between what different threads write, since lines are fetched in pairs
MAX_THREADS = 256

_MODES = ("", "auto", "xla", "avx2")
_BFLOAT16_FEATURES = {"avx512": "+avx512bf16", "neon": "+bf16"}
_BYTE_DOT_FEATURES = {"avx512": "avx512vnni", "avx2": "avxvnni", "neon": "dotprod"}
# By a part of a triple or of `sys.platform`. Android's triple also names Linux.
_SYSTEMS = {"android": "android", "linux": "linux", "apple": "darwin", "darwin": "darwin", "win32": "windows"}


@dataclass(frozen=True)
class Target:
    """What the generator knows about a CPU.

    Attributes:
        name: The instruction set: "avx512", "avx2" or "neon".
        width: Floats in a vector register.
        registers: Number of vector registers.
        cpu: LLVM's name of the processor to schedule for.
        features: LLVM's list of the instructions that may be used.
        triple: LLVM's target triple; empty for this process's own.
        l1: Bytes of first-level data cache of one core.
        l2: Bytes of second-level cache of one core, or its part of a shared one.
        threads: Threads that a kernel's tasks are cut for. Any number may run them, with the same results.
        has_bfloat16: The CPU has dot products of bfloat16, and they beat its float32 arithmetic.
        uses_bfloat16: Products may round their operands for those instructions.
        has_byte_dots: The CPU has dot products of four bytes: VNNI or SDOT.
    """

    name: str
    width: int
    registers: int
    cpu: str
    features: str
    triple: str = ""
    l1: int = 32 << 10
    l2: int = 512 << 10
    threads: int = 1
    has_bfloat16: bool = False
    uses_bfloat16: bool = False
    has_byte_dots: bool = False

    def in_bfloat16(self) -> "Target":
        """Return the target of a training step whose precision is bfloat16."""
        if not self.has_bfloat16 or self.uses_bfloat16:
            return self
        return replace(self, features=self._features_and(_BFLOAT16_FEATURES.get(self.name)), uses_bfloat16=True)

    def with_byte_dots(self) -> "Target":
        return replace(self, features=self._features_and(f"+{_BYTE_DOT_FEATURES[self.name]}"), has_byte_dots=True)

    def _features_and(self, feature: str | None) -> str:
        return ",".join(filter(None, (self.features, feature)))

    @property
    def levels_per_word(self) -> int:
        """How many integers of 32 bits in all the CPU multiplies faster than as many floats; 0 if it cannot."""
        if self.has_byte_dots:
            return 4
        return 0 if self.is_arm else 2

    @property
    def is_arm(self) -> bool:
        return self.name == "neon"

    @property
    def system(self) -> str:
        """One of "linux", "android", "darwin" for all of Apple's systems, "windows", or "posix" for any other."""
        return next((system for part, system in _SYSTEMS.items() if part in (self.triple or sys.platform)), "posix")


AVX512 = Target("avx512", 16, 32, "x86-64-v4", "-prefer-256-bit")
AVX2 = Target("avx2", 8, 16, "x86-64-v3", "")
NEON = Target("neon", 4, 32, "generic", "+neon", l2=256 << 10)  # many boards do not tell; this is a Pi 4 core's part

# Those that do not depend on the exporting machine. Each takes the least that its platform's processors have.
_ARMV8 = "+neon,+fix-cortex-a53-835769"
_IOS = replace(NEON, triple="arm64-apple-ios13.0", cpu="apple-a7", l1=64 << 10, l2=1 << 20, threads=2)
_MACOS = replace(NEON, triple="arm64-apple-macos11.0", cpu="apple-m1", l1=128 << 10, l2=2 << 20, threads=8)
_PLATFORMS = {
    "linux-x86_64": replace(AVX2, triple="x86_64-unknown-linux-gnu", threads=4),
    "linux-arm64": replace(NEON, triple="aarch64-unknown-linux-gnu", features=_ARMV8, threads=4),
    "android-arm64": replace(
        NEON, triple="aarch64-unknown-linux-android24", features=f"{_ARMV8},+reserve-x18", threads=4
    ),
    "ios-arm64": _IOS,
    "ios-simulator-arm64": replace(_IOS, triple="arm64-apple-ios14.0-simulator"),
    "macos-arm64": _MACOS.with_byte_dots(),
}
TARGET_NAMES = ("host", *_PLATFORMS)

_chosen: ContextVar[Target | None] = ContextVar("target", default=None)


def current_target() -> Target | None:
    """Return the target that this machine and the environment select, or None if kernels are off.

    Raises:
        ValueError: If `MSTRAIN_KERNELS` or `MSTRAIN_THREADS` holds something unknown.
    """
    return _chosen.get() or (None if _mode() == "xla" else _host_with_threads())


@contextlib.contextmanager
def generating_for(target: Target) -> Iterator[None]:
    """Make `target` the current one in this block. Kernels may be described and compiled there, but not run."""
    token = _chosen.set(target)
    try:
        yield
    finally:
        _chosen.reset(token)


def export_target(name: str) -> Target:
    """Return the target of one of `TARGET_NAMES`.

    Raises:
        ValueError: If the name is unknown, or is "host" on a machine for which no trainer can be written.
    """
    if name not in TARGET_NAMES:
        raise ValueError(f"target: expected one of {', '.join(map(repr, TARGET_NAMES))}, got {name!r}.")
    target = _host_with_threads() if name == "host" else _PLATFORMS[name]
    if target is None or target.system not in ("linux", "android", "darwin"):
        raise ValueError(
            "target 'host': a trainer needs Linux, Android or one of Apple's systems, on 64-bit Arm or on x86-64 with "
            f"AVX2 and FMA. Name the device's platform: {', '.join(map(repr, _PLATFORMS))}."
        )
    return target


def describe_host() -> tuple[str, ...]:
    """Return LLVM's version and its description of this processor."""
    binding = llvm()
    features = binding.get_host_cpu_features().flatten()
    return str(binding.llvm_version_info), binding.get_process_triple(), binding.get_host_cpu_name(), features


def baseline_target() -> Target:
    """Return the least capable target of this machine's architecture."""
    return NEON if machine.is_arm() else AVX2


def thread_count() -> int:
    """Return `MSTRAIN_THREADS`, up to the number of CPUs that the process may use, or else the machine's default."""
    text = os.environ.get("MSTRAIN_THREADS", "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"MSTRAIN_THREADS: expected a positive whole number, got {text!r}.")
    threads = min(int(text), len(machine.usable_cpus())) if text else machine.default_threads()
    return min(threads, MAX_THREADS)


def _mode() -> str:
    mode = os.environ.get("MSTRAIN_KERNELS", "").strip().lower()
    if mode not in _MODES:
        raise ValueError(f"MSTRAIN_KERNELS: expected 'auto', 'xla' or 'avx2', got {mode!r}.")
    return mode


def _host_with_threads() -> Target | None:
    target = _host_target(_mode() == "avx2")
    return target and replace(target, threads=thread_count())


@functools.cache
def _host_target(hold_to_avx2: bool) -> Target | None:
    target = baseline_target()
    if target is AVX2:
        features = llvm().get_host_cpu_features()
        if not all(features.get(name) for name in ("avx2", "fma", "bmi", "bmi2", "lzcnt", "movbe", "f16c")):
            return None
        wide = all(features.get(f"avx512{name}") for name in ("f", "vl", "dq", "bw", "cd"))
        target = AVX512 if wide and not hold_to_avx2 else AVX2
    if _has_byte_dots(target, hold_to_avx2):
        target = target.with_byte_dots()
    sizes = machine.cache_sizes()
    return replace(
        target, l1=sizes.get(1, target.l1), l2=sizes.get(2, target.l2), has_bfloat16=_has_fast_bfloat16(target)
    )


def _has_byte_dots(target: Target, hold_to_avx2: bool) -> bool:
    if target.is_arm:
        return machine.has_arm_byte_dots()
    return not hold_to_avx2 and bool(llvm().get_host_cpu_features().get(_BYTE_DOT_FEATURES[target.name]))


def _has_fast_bfloat16(target: Target) -> bool:
    """Intel's and Apple's cores have the instructions too, but are reported to run them no faster than float32."""
    if target.is_arm:
        return machine.has_arm_bfloat16() and not llvm().get_host_cpu_name().startswith("apple")
    features = llvm().get_host_cpu_features()
    is_amd = bool(features.get("sse4a"))  # a virtual machine may hide the processor's name
    return target.name == "avx512" and is_amd and bool(features.get("avx512bf16"))
