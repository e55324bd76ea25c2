"""The process in which one job runs. It answers each line of its input with one line of JSON.

It first reports its start-up, and then times steps for as many seconds as each line says.
"""

import importlib
import itertools
import json
import os
import sys
import time

from benchmarks.job import Job
from benchmarks.process import megabytes

COMPARED_STEPS = 5


def peak_rss_mib() -> float:
    """Return VmHWM, because `ru_maxrss` inherits the parent's peak across exec."""
    return megabytes("VmHWM") * 1e6 / 2**20


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some peers print from C++
    job = Job(*json.loads(sys.argv[1]))
    subject = importlib.import_module(f"benchmarks.runners.{job.runner}").start(job)
    data, step = itertools.cycle(subject.data), subject.timed_step or subject.step
    losses = [subject.step(*next(data))]
    first_step_at = time.monotonic()
    losses += [subject.step(*next(data)) for _ in range(COMPARED_STEPS - 1)]
    print(json.dumps({"version": subject.version, "losses": losses, "first_step_at": first_step_at}), file=replies)
    for line in sys.stdin:
        step(*next(data))  # another process has had the caches
        times: list[float] = []
        while len(times) < 2 or sum(times) * subject.steps < float(line):
            batch, start = next(data), time.perf_counter()
            step(*batch)
            times.append((time.perf_counter() - start) / subject.steps)
        print(json.dumps({"times": times, "peak_rss_mib": peak_rss_mib()}), file=replies)


if __name__ == "__main__":
    main()
