"""Measuring in a process of its own, and that process's memory as Linux reports it."""

import inspect
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

KEEP_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
"""PyTorch is fastest when glibc keeps its heap. That costs memory, so start-up and RSS are measured without it."""


def megabytes(field: str) -> float:
    """Return a field of the process's status, such as "VmRSS", "VmHWM" or "RssAnon"."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def forget_peak() -> None:
    """Start "VmHWM" again from the current size."""
    Path("/proc/self/clear_refs").write_text("5")


def apart(function, *arguments, **environment: str):
    """Call a function of a benchmark in a new process, with an empty compile cache. Its module must `serve_call`."""
    source = Path(inspect.getfile(function)).resolve()
    command = [sys.executable, "-m", f"benchmarks.{source.stem}", "--call", json.dumps([function.__name__, *arguments])]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | environment | {"MSTRAIN_CACHE_DIR": cache}
        return json.loads(subprocess.check_output(command, env=environment, cwd=source.parents[1]))


def serve_call(functions: dict) -> bool:
    """If `apart` started this process, make its call. Return whether it did."""
    if sys.argv[1:2] != ["--call"]:
        return False
    name, *arguments = json.loads(sys.argv[2])
    print(json.dumps(functions[name](*arguments)))
    return True
