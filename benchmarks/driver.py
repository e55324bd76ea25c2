"""Starting workers and timing them in turns."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.job import Job
from benchmarks.process import KEEP_HEAP

ROOT = Path(__file__).parent.parent
_FILES = {"ours": "model.onnx", "trainer": "trainer", "ort": "ort", "mnn": "mnn", "litert": "model.tflite"}
_FILES["int8"] = "int8.onnx"
_SETTLE_SECONDS = 0.03  # for the last worker's threads to stop spinning


class Entrant(NamedTuple):
    """A job, and the environment variables that it runs under."""

    job: Job
    environment: Mapping[str, str] = {}


@dataclass
class Result:
    """What was measured of one entrant. Times are medians."""

    version: str
    losses: list[float]
    start_seconds: float
    step_ms: float = 0.0
    peak_rss_mib: float = 0.0


@dataclass
class Driver:
    """Runs entrants.

    Attributes:
        pythons: The interpreter of each runner that has an environment of its own.
        rounds: How many turns each entrant gets.
        seconds: The length of a turn.
        starts: How many times each entrant is started for its start-up time.
    """

    artifacts: Path
    threads: int
    rounds: int
    seconds: float
    starts: int
    pythons: Mapping[str, str] = field(default_factory=dict)

    def job(self, runner: str, mode: str, name: str, file: str = "") -> Job:
        """Return a job, after making the files that it starts from."""
        job, kind = Job(runner, mode, name, self.threads, str(self.artifacts), file), mode if mode == "int8" else runner
        if kind in _FILES and not file and not (path := job.folder / _FILES[kind]).exists():
            python = self.pythons["ort"] if runner == "ort" else sys.executable
            command = [python, "-m", "benchmarks.prepare", kind, name, str(path)]
            environment = os.environ | {"MSTRAIN_THREADS": str(self.threads)}
            if (done := subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)).returncode:
                raise RuntimeError(f"preparing {name} for {runner} failed:\n{done.stderr}")
        return job

    def _command(self, job: Job) -> list[str]:
        if job.runner == "trainer":
            files = (str(job.folder / "trainer" / name) for name in ("worker", "trainer.state", "batches"))
            return [*files, str(job.threads)]
        return [self.pythons.get(job.runner, sys.executable), "-m", "benchmarks.worker", json.dumps(job)]

    @contextlib.contextmanager
    def _started(self, entrant: Entrant, extra: Mapping[str, str]) -> Iterator[tuple[Result, Any]]:
        """Run a worker through its first steps. Gives their result, and a function that times a turn."""
        environment = os.environ | {
            "MSTRAIN_THREADS": str(self.threads),
            "MSTRAIN_CACHE_DIR": str(self.artifacts / "mstrain-cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.artifacts / "inductor-cache"),
            "JAX_PLATFORMS": "cpu",
            **entrant.environment,
            **extra,
        }
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        command, began = self._command(entrant.job), time.monotonic()
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, cwd=ROOT, env=environment, stderr=log, **pipes) as process,
        ):

            def reply() -> dict[str, Any]:
                if line := process.stdout.readline():
                    return json.loads(line)
                log.seek(0)
                raise RuntimeError(f"{entrant.job} failed:\n{log.read()}")

            def turn(seconds: float) -> dict[str, Any]:
                time.sleep(_SETTLE_SECONDS)
                print(seconds, file=process.stdin, flush=True)
                return reply()

            first = reply()
            yield Result(first["version"], first["losses"], first["first_step_at"] - began), turn

    def race(self, entrants: Mapping[str, Entrant]) -> dict[str, Result]:
        """Time the entrants' steps. All stay loaded, and one at a time gets the machine."""
        with contextlib.ExitStack() as stack:
            workers = {
                label: stack.enter_context(self._started(entrant, KEEP_HEAP if entrant.job.runner == "pytorch" else {}))
                for label, entrant in entrants.items()
            }
            medians: dict[str, list[float]] = {label: [] for label in workers}
            for _ in range(self.rounds):
                for label, (result, turn) in workers.items():
                    answer = turn(self.seconds)
                    medians[label].append(statistics.median(answer["times"]))
                    result.step_ms, result.peak_rss_mib = (
                        1e3 * statistics.median(medians[label]),
                        answer["peak_rss_mib"],
                    )
        return {label: result for label, (result, _) in workers.items()}

    def start_up(self, entrants: Mapping[str, Entrant], cold: str = "") -> dict[str, Result]:
        """Time from process start to the end of the first step. The entrant `cold` gets an empty cache each time."""
        runs: dict[str, list[Result]] = {label: [] for label in entrants}
        for label, entrant in entrants.items():
            if label != cold:
                with self._started(entrant, {}):  # fills its cache, and the operating system's
                    pass
        for _ in range(self.starts):
            for label, entrant in entrants.items():
                with (
                    tempfile.TemporaryDirectory() as empty,
                    self._started(entrant, {"MSTRAIN_CACHE_DIR": empty} if label == cold else {}) as (result, turn),
                ):
                    result.peak_rss_mib = turn(0)["peak_rss_mib"]
                    runs[label].append(result)
        for results in runs.values():
            results[0].start_seconds = statistics.median(result.start_seconds for result in results)
            results[0].peak_rss_mib = statistics.median(result.peak_rss_mib for result in results)
        return {label: results[0] for label, results in runs.items()}
