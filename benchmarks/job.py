"""What the driver asks of a worker process, and what a runner gives that worker."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import WORKLOADS, Workload, batches


class Job(NamedTuple):
    """One runner on one workload.

    Attributes:
        runner: A module of `benchmarks.runners`.
        mode: What of that runner is timed; "train" for all, and others that the runner names.
        artifacts: The folder of every workload's files.
        file: A stored training graph, for the modes that take one.
    """

    runner: str
    mode: str
    name: str
    threads: int
    artifacts: str
    file: str = ""

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.name]

    @property
    def folder(self) -> Path:
        return Path(self.artifacts, self.name)

    @property
    def onnx(self) -> Path:
        return self.folder / ("int8.onnx" if self.mode == "int8" else "model.onnx")

    def batches(self) -> list[Any]:
        return batches(self.name)

    def predictor(self, version: str, predict: Callable, arrange: Callable = lambda x: x) -> "Subject":
        """Return the subject that predicts a batch, or one example in the mode "call"."""
        data = [(arrange(x[:1] if self.mode == "call" else x),) for x, _ in self.batches()]
        return Subject(version, lambda x: float(abs(predict(x)).max()), data, predict)


class Subject(NamedTuple):
    """Something to time.

    Attributes:
        step: Takes one item of `data` and gives a number that peers can compare: the loss, in training.
        timed_step: The same without that number, where reading it costs extra.
        steps: How many steps one call makes.
    """

    version: str
    step: Callable[..., float]
    data: Sequence[Any]
    timed_step: Callable[..., Any] | None = None
    steps: int = 1
