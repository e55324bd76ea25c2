"""The CPU that kernels are generated for: vector width, registers, caches and threads."""

import functools
import os
import platform
from dataclasses import dataclass, replace
from pathlib import Path

from mstrain.kernels.loading import llvm
from mstrain.kernels.sizes import ceil_div

LINE = 16  # floats in a cache line
APART = 2 * LINE  # floats between what different threads write, since lines are fetched in pairs

_MODES = ("", "auto", "xla", "avx2")
_MAX_THREADS = 256
_CGROUP = Path("/sys/fs/cgroup")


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
        l2: Bytes of second-level cache of one core.
        threads: Threads that share a kernel's tasks.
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


AVX512 = Target("avx512", 16, 32, "x86-64-v4", "-prefer-256-bit")
AVX2 = Target("avx2", 8, 16, "x86-64-v3", "")
NEON = Target("neon", 4, 32, "generic", "+neon")


def current_target() -> Target | None:
    """Return the target that this machine and the environment select, or None if kernels are off.

    Raises:
        ValueError: If `MSTRAIN_KERNELS` or `MSTRAIN_THREADS` holds something unknown.
    """
    mode = os.environ.get("MSTRAIN_KERNELS", "").strip().lower()
    if mode not in _MODES:
        raise ValueError(f"MSTRAIN_KERNELS: expected 'auto', 'xla' or 'avx2', got {mode!r}.")
    target = None if mode == "xla" else _host_target(mode == "avx2")
    return target and replace(target, threads=thread_count())


def describe_host() -> tuple[str, ...]:
    """Return LLVM's version and its description of this processor."""
    binding = llvm()
    features = binding.get_host_cpu_features().flatten()
    return str(binding.llvm_version_info), binding.get_process_triple(), binding.get_host_cpu_name(), features


def baseline_target() -> Target:
    """Return the least capable target of this machine's architecture."""
    return NEON if platform.machine().lower() in ("aarch64", "arm64") else AVX2


def thread_count() -> int:
    """Return the number of CPUs that the process may use, or `MSTRAIN_THREADS` if that is fewer."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    text = os.environ.get("MSTRAIN_THREADS", "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"MSTRAIN_THREADS: expected a positive whole number, got {text!r}.")
    return min(usable, int(text) if text else _quota(_CGROUP), _MAX_THREADS)


@functools.cache
def _quota(cgroup: Path) -> int:
    """Return the CPUs' worth of time that a container is allowed. More threads would only use it up by spinning."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # versions 2 and 1
        try:
            allowed, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
        except (OSError, ValueError):  # absent, or "max"
            continue
        if allowed > 0:
            return ceil_div(allowed, period)
    return _MAX_THREADS


@functools.cache
def _host_target(hold_to_avx2: bool) -> Target | None:
    if os.name != "posix":  # the thread pool is built on pthreads
        return None
    target = baseline_target()
    if target is AVX2:
        features = llvm().get_host_cpu_features()
        if not all(features.get(name) for name in ("avx2", "fma", "bmi", "bmi2", "lzcnt", "movbe", "f16c")):
            return None
        wide = all(features.get(f"avx512{name}") for name in ("f", "vl", "dq", "bw", "cd"))
        target = AVX512 if wide and not hold_to_avx2 else AVX2
    sizes = _cache_sizes()
    return replace(target, l1=sizes.get(1, target.l1), l2=sizes.get(2, target.l2))


def _cache_sizes() -> dict[int, int]:
    """Return bytes of data cache by level, as far as Linux reports them."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and (kilobytes := int(size.removesuffix("K"))):
                sizes[int(level)] = kilobytes << 10
        except (OSError, ValueError):  # many ARM boards list their caches without sizes
            continue
    return sizes
