"""The time and memory that loading GGUF files takes: `python -m benchmarks.gguf_loading FILE...`."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(path: str) -> list[float]:
    """The seconds of CPU time, and the resident memory that the model adds at its peak and afterwards."""
    import jax

    from mstrain import Model

    jax.device_put(0.0)
    before, start = megabytes("VmRSS"), time.process_time()
    model = Model.load(path)
    figures = [time.process_time() - start, megabytes("VmHWM") - before, megabytes("VmRSS") - before]
    del model
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    print("| File | Size | Load | Peak | Afterwards |\n|---|---|---|---|---|")
    for path in parser.parse_args().files:
        script = f"from benchmarks.gguf_loading import measure; print(measure({path!r}))"
        seconds, peak, held = json.loads(subprocess.check_output([sys.executable, "-c", script]))
        print(
            f"| {Path(path).name} | {os.path.getsize(path) / 1e6:.0f} MB | {seconds:.1f} s | {peak:.0f} MB | {held:.0f} MB |"
        )


if __name__ == "__main__":
    main()
