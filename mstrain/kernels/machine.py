"""What the operating system tells about this machine's CPUs: which are worth using, and their caches."""

import ctypes
import functools
import os
import platform
import struct
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath

from mstrain.kernels.sizes import ceil_div

# Generated code for Linux reads these too, whichever system wrote it.
CPUS: PurePath = PurePosixPath("/sys/devices/system/cpu")
CGROUP: PurePath = PurePosixPath("/sys/fs/cgroup")
# For versions 2 and 1 of control groups, the allowed time and its period: each a file, and a position in it.
QUOTA_FILES = (
    (("cpu.max", 0), ("cpu.max", 1)),
    (("cpu/cpu.cfs_quota_us", 0), ("cpu/cpu.cfs_period_us", 0)),
)
APPLE_FAST_CPUS = "hw.perflevel0.logicalcpu"  # since macOS 12 and iOS 15
FEWEST_FAST = 2  # beside fewer fast cores, little ones are worth their delay
ARM_BFLOAT16 = 26, 14  # Linux's AT_HWCAP2, and the bit HWCAP2_BF16
ARM_BYTE_DOTS = 16, 20  # AT_HWCAP and HWCAP_ASIMDDP

_SMALLEST_L2 = 128 << 10  # a virtual machine may claim that all its CPUs share one


def is_arm() -> bool:
    """Tell whether this process runs on 64-bit Arm."""
    if sys.platform == "win32":  # `platform` names the processor, also where it emulates x86 for this Python
        return sysconfig.get_platform() == "win-arm64"
    return platform.machine().lower() in ("aarch64", "arm64")


def has_arm_bfloat16() -> bool:
    """Tell whether Linux on Arm reports the BFDOT instruction."""
    return _has_capability(*ARM_BFLOAT16)


def has_arm_byte_dots() -> bool:
    """Tell whether a system on Arm reports the SDOT instruction."""
    if sys.platform in ("darwin", "ios"):
        return bool(_apple_number("hw.optional.arm.FEAT_DotProd"))
    return _has_capability(*ARM_BYTE_DOTS)


def _has_capability(entry: int, bit: int) -> bool:
    if sys.platform not in ("linux", "android"):
        return False
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)


def speed_files(arm: bool) -> list[tuple[str, int]]:
    """Return the files that rate a CPU, best first, each with the percentage of the fastest up to which one is little.

    Old Arm kernels give only the clock, which understates the difference. On x86, like cores differ in their clocks.
    """
    return [("cpu_capacity", 60), ("cpufreq/cpuinfo_max_freq", 90)] if arm else [("cpu_capacity", 60)]


def usable_cpus() -> tuple[int, ...]:
    """Return the CPUs that the process may use."""
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(0)))
    return _windows_affinity() or tuple(range(os.cpu_count() or 1))


def default_threads() -> int:
    """Return the number of usable CPUs without the little ones, or a container's quota if that is lower."""
    if sys.platform == "darwin":
        return _apple_number(APPLE_FAST_CPUS) or len(usable_cpus())
    count = len(_fast_cpus(CPUS, usable_cpus(), is_arm()))
    return min(count, _quota(CGROUP) or count)


def cache_sizes() -> dict[int, int]:
    """Return the bytes of data cache by level that the fastest core can count on, as far as the system reports them."""
    if sys.platform == "win32":
        caches = _windows_caches()
    elif sys.platform == "darwin":
        caches = _apple_caches()
    else:
        caches = _linux_caches(Path(CPUS, f"cpu{_fast_cpus(CPUS, usable_cpus(), is_arm())[0]}"))
    return {level: max(size // cores, min(size, _SMALLEST_L2)) for level, size, cores in caches}


@functools.cache
def _fast_cpus(root: PurePath, cpus: tuple[int, ...], arm: bool) -> list[int]:
    """Return `cpus`, fastest first, without the little ones: each phase would wait for the last task on one of those."""
    for file, percent in speed_files(arm):
        speeds = {cpu: _number(root / f"cpu{cpu}" / file) for cpu in cpus}
        slowest, ranked = min(speeds.values()), sorted(cpus, key=lambda cpu: -speeds[cpu])
        if slowest > 0:
            faster = [cpu for cpu in ranked if speeds[cpu] > slowest]
            are_little = 100 * slowest <= percent * speeds[ranked[0]]
            return faster if are_little and len(faster) >= FEWEST_FAST else ranked
    return list(cpus)


@functools.cache
def _quota(cgroup: PurePath) -> int | None:
    """Return the CPUs' worth of time that a container is allowed. More threads would only use it up by spinning."""
    for places in QUOTA_FILES:
        allowed, period = (_number(cgroup / file, position) for file, position in places)
        if allowed > 0 and period > 0:
            return ceil_div(allowed, period)
    return None


def _words(file: PurePath) -> list[str]:
    try:
        return Path(file).read_text().split()
    except OSError:
        return []


def _number(file: PurePath, position: int = 0) -> int:
    """Return a number in a file, or zero if it is absent, negative or "max"."""
    word = "".join(_words(file)[position : position + 1]).removesuffix("K")
    return int(word) if word.isdecimal() else 0


def _cpu_count(file: Path) -> int:
    """Return how many CPUs a list such as "0-3,8" names, or one if there is none."""
    spans = [span.split("-") for word in _words(file) for span in word.split(",")]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans) or 1


def _linux_caches(cpu: Path) -> Iterator[tuple[int, int, int]]:
    """Yield the level and bytes of a CPU's data caches, and how many cores share each."""
    threads_of_core = _cpu_count(cpu / "topology/thread_siblings_list")
    for cache in cpu.glob("cache/index*"):
        kilobytes = _number(cache / "size")  # many Arm boards list their caches without sizes
        if kilobytes and _words(cache / "type") != ["Instruction"]:
            cores = ceil_div(_cpu_count(cache / "shared_cpu_list"), threads_of_core)
            yield _number(cache / "level"), kilobytes << 10, cores


@functools.cache
def _apple_number(name: str) -> int:
    """Return a number that `sysctl` knows, or zero."""
    number, size = ctypes.c_int64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(number), ctypes.byref(size), None, ctypes.c_size_t(0))
    return number.value


def _apple_caches() -> Iterator[tuple[int, int, int]]:
    """Like `_linux_caches`, for a performance core."""
    if size := _apple_number("hw.perflevel0.l1dcachesize"):
        yield 1, size, 1
    if size := _apple_number("hw.perflevel0.l2cachesize"):
        yield 2, size, _apple_number("hw.perflevel0.cpusperl2") or 1


def _windows_affinity() -> tuple[int, ...]:
    """Return the CPUs that Windows holds the process to, if it does. A mask covers only one group of 64 CPUs."""
    this_process, allowed, present = ctypes.c_void_p(-1), ctypes.c_uint64(), ctypes.c_uint64()
    if sys.platform == "win32":
        ctypes.windll.kernel32.GetProcessAffinityMask(this_process, ctypes.byref(allowed), ctypes.byref(present))
    if allowed.value == present.value:
        return ()
    return tuple(cpu for cpu in range(64) if allowed.value >> cpu & 1)


def _windows_caches() -> Iterator[tuple[int, int, int]]:
    """Like `_linux_caches`, for the first CPU, which is a fast one."""
    record = struct.Struct("<QI4xB3xII4x")  # SYSTEM_LOGICAL_PROCESSOR_INFORMATION with its CACHE_DESCRIPTOR
    of_core, of_cache, for_instructions = 0, 2, 1
    buffer = ctypes.create_string_buffer(1024 * record.size)  # it describes at most 64 CPUs
    length = ctypes.c_uint32(len(buffer))
    if sys.platform != "win32" or not ctypes.windll.kernel32.GetLogicalProcessorInformation(
        buffer, ctypes.byref(length)
    ):
        return
    records = list(record.iter_unpack(buffer[: length.value]))
    cores = [cpus for cpus, relation, *_ in records if relation == of_core]
    for cpus, relation, level, size, kind in records:
        if relation == of_cache and cpus & 1 and size and kind != for_instructions:
            yield level, size, sum(1 for core in cores if core & cpus) or 1
