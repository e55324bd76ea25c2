"""Time mstrain beside the installed peers, in turns, and check that their losses agree. Linux only."""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.driver import ROOT, Driver
from benchmarks.suites import Suites
from benchmarks.workloads import WORKLOADS

SUITES = ("steps", "start", "bfloat16", "untuned", "families", "predict", "wide", "unprofiled")
SUITES += ("int8", "avx2", "fit", "stored", "trainer")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES[:2], help="default: steps start")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[], help="default: all of each suite")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: all CPUs")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each runner gets (default: 7)")
    parser.add_argument("--seconds", type=float, default=0.3, help="length of a turn (default: 0.3)")
    parser.add_argument("--starts", type=int, default=3, help="starts of each runner in the suite start (default: 3)")
    parser.add_argument("--artifacts", type=Path, default=ROOT / "build/benchmarks", help="for models and caches")
    parser.add_argument("--ort-python", type=Path, help="a Python with onnxruntime-training-cpu, torch and onnx")
    parser.add_argument("--mnn-python", type=Path, help="a Python with MNN")
    parser.add_argument("--graphs", type=Path, help="a folder of .ms training graphs, for the suite stored")
    parser.add_argument("--chart", type=Path, help="draw the suite steps into this image; needs matplotlib")
    return parser


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    if not find_spec("torch"):
        parser.error("the workloads are written in PyTorch, which is not installed")
    if "stored" in given.suites and not (given.graphs and any(given.graphs.glob("*.ms"))):
        parser.error("the suite stored needs --graphs, a folder with .ms files")
    if min(given.threads, given.rounds, given.starts) < 1:
        parser.error("--threads, --rounds and --starts must be positive")
    artifacts, pythons = given.artifacts.resolve(), {}
    for runner, python in (("ort", given.ort_python), ("mnn", given.mnn_python)):
        if (python := python or artifacts / runner / "bin/python").exists():
            pythons[runner] = str(python.absolute())
        elif getattr(given, f"{runner}_python"):
            parser.error(f"{python} does not exist")
    if "trainer" in given.suites and "ort" not in pythons:
        parser.error("the suite trainer needs --ort-python")
    driver = Driver(artifacts, given.threads, given.rounds, given.seconds, given.starts, pythons)
    suites = Suites(driver, given.workloads, given.graphs, given.chart)
    for name in given.suites:
        getattr(suites, name)()
    if suites.faults:
        sys.exit("\nResults disagree:\n" + "\n".join(suites.faults))


main()
