"""The memory of this process, as Linux reports it."""

from pathlib import Path

KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
"""PyTorch is fastest when glibc keeps its heap. That costs memory, so start-up and RSS are measured without it."""


def megabytes(field: str) -> float:
    """Return a field of the process's status, such as "VmRSS", "VmHWM" or "RssAnon"."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def forget_peak() -> None:
    """Start "VmHWM" again from the current size."""
    Path("/proc/self/clear_refs").write_text("5")
