"""What is compared with what. Each suite prints its tables and notes every disagreement of results."""

import math
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.driver import Driver, Entrant, Result
from benchmarks.report import COMPILED, EAGER, OURS, draw_chart, print_table
from benchmarks.workloads import FAMILIES, TUNED, UNPROFILED, UNTUNED, WIDE

_FIRST_TOLERANCE = 1e-4
# Rounding alone moves later losses of deep networks this far; tests/extended/test_workloads.py is the strict check.
_LATER_TOLERANCE = 5e-2
_OTHER_PEERS = {"ONNX Runtime": "ort", "MNN": "mnn"}
_SMALL = ("mlp", "lenet", "dscnn")
_LARGE = ("resnet20", "mobilenetv2", "dscnn", "resnet18_tail", "minilm")
_AVX2 = {
    OURS: {"MSTRAIN_KERNELS": "avx2", "XLA_FLAGS": "--xla_cpu_max_isa=AVX2"},
    EAGER: {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"},
}


def _times(results: Mapping[str, Result]) -> dict[str, float]:
    return {label: result.step_ms for label, result in results.items()}


@dataclass
class Suites:
    """The suites, as methods.

    Attributes:
        only: The workloads to run, if not all.
        graphs: A folder of stored `.ms` training graphs with 10 classes.
        faults: Results that disagree.
    """

    driver: Driver
    only: list[str]
    graphs: Path | None
    chart: Path | None
    faults: list[str] = field(default_factory=list)

    def _chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.only or name in self.only]

    def _entrants(self, name: str, mode: str = "train", *, compiled: bool = False) -> dict[str, Entrant]:
        jobs = {OURS: ("ours", mode), EAGER: ("pytorch", mode)}
        if compiled and shutil.which("g++"):
            jobs[COMPILED] = ("pytorch", "compiled")
        return {label: Entrant(self.driver.job(*job, name)) for label, job in jobs.items()}

    def _other_peers(self, name: str) -> dict[str, Entrant]:
        installed = {label: runner for label, runner in _OTHER_PEERS.items() if runner in self.driver.pythons}
        return {label: Entrant(self.driver.job(runner, "train", name)) for label, runner in installed.items()}

    def _checked(self, name: str, results: dict[str, Result], reference: str = EAGER) -> dict[str, Result]:
        wanted = results[reference].losses
        for label, result in results.items():
            tolerances = [_FIRST_TOLERANCE] + [_LATER_TOLERANCE] * (len(wanted) - 1) * (label not in _OTHER_PEERS)
            if not all(
                math.isclose(a, b, rel_tol=tolerance) for a, b, tolerance in zip(result.losses, wanted, tolerances)
            ):
                self.faults.append(f"{name}: {label} gave {result.losses}, but {reference} gave {wanted}")
        return results

    def _against_eager(self, title: str, entrants: Mapping[str, Mapping[str, Entrant]]) -> None:
        times = {name: _times(self._checked(name, self.driver.race(pair))) for name, pair in entrants.items()}
        if times:
            print_table(
                title, {name: row | {"ratio": row[EAGER] / row[OURS]} for name, row in times.items()}, ["ratio"]
            )

    def steps(self) -> None:
        """The seven workloads, on every installed peer."""
        results = {}
        for name in self._chosen(TUNED):
            entrants = self._entrants(name, compiled=True) | self._other_peers(name)
            results[name] = self._checked(name, self.driver.race(entrants))
        if not results:
            return
        times = {name: _times(row) for name, row in results.items()}
        best = {name: min(time for label, time in row.items() if label != OURS) for name, row in times.items()}
        rows = {name: row | {"best peer / ours": best[name] / row[OURS]} for name, row in times.items()}
        print_table("Milliseconds per training step", rows, ["best peer / ours"])
        losses = {
            name: {label: f"{result.losses[0]:.5f}" for label, result in row.items()}
            | {f"fifth, {label}": f"{row[label].losses[-1]:.5f}" for label in (OURS, EAGER)}
            for name, row in results.items()
        }
        print_table("First losses, and the fifth", losses)
        print("\n" + ", ".join(f"{label} {result.version}" for label, result in next(iter(results.values())).items()))
        if self.chart:
            draw_chart(times, self.chart)

    def bfloat16(self) -> None:
        """Steps in bfloat16, beside PyTorch at each precision. The other peers train in float32 alone."""
        rows = {}
        for name in self._chosen(_LARGE):
            jobs = {f"{OURS}, bfloat16": ("ours", "bfloat16"), f"{EAGER}, bfloat16": ("pytorch", "bfloat16")}
            if shutil.which("g++"):
                jobs[f"{COMPILED}, bfloat16"] = ("pytorch", "compiled bfloat16")
            narrow = {label: Entrant(self.driver.job(*job, name)) for label, job in jobs.items()}
            results = self.driver.race(self._entrants(name, compiled=True) | self._other_peers(name) | narrow)
            for label in narrow:
                if not math.isclose(results[label].losses[0], results[EAGER].losses[0], rel_tol=_LATER_TOLERANCE):
                    self.faults.append(f"{name}: {label} gave {results[label].losses}, far from float32's")
            row = _times(results)
            best = min(time for label, time in row.items() if not label.startswith(OURS))
            rows[name] = row | {"best peer / ours": best / row[f"{OURS}, bfloat16"]}
        if rows:
            print_table("Milliseconds per training step at each precision", rows, ["best peer / ours"])

    def start(self) -> None:
        """Start-up time and peak memory."""
        cold, seconds, memory = f"{OURS}, cold", {}, {}
        for name in self._chosen(TUNED):
            entrants = self._entrants(name, compiled=True)
            results = self._checked(name, self.driver.start_up({cold: entrants[OURS], **entrants}, cold))
            row = seconds[name] = {label: result.start_seconds for label, result in results.items()}
            row["PyTorch / warm"] = row[EAGER] / row[OURS]
            if COMPILED in row:
                row["torch.compile / cold"] = row[COMPILED] / row[cold]
            memory[name] = {label: result.peak_rss_mib for label, result in results.items()}
            memory[name]["PyTorch / warm"] = memory[name][EAGER] / memory[name][OURS]
        if seconds:
            print_table("Seconds from process start to the end of the first step", seconds)
            print_table("Peak RSS in MiB", memory)

    def trainer(self) -> None:
        """The exported trainer: its steps beside `Model`'s, and its start-up and memory beside ONNX Runtime's."""
        own, peer = "C trainer", "ONNX Runtime"
        steps, seconds, memory = {}, {}, {}
        for name in self._chosen(TUNED):
            folder = self.driver.artifacts / name / "trainer"
            shutil.rmtree(folder, ignore_errors=True)  # it holds the code of the mstrain that exported it
            runners = {own: "trainer", OURS: "ours", peer: "ort"}
            entrants = {label: Entrant(self.driver.job(runner, "train", name)) for label, runner in runners.items()}
            raced = self.driver.race({label: entrants[label] for label in (own, OURS)})
            if raced[own].losses != raced[OURS].losses:
                self.faults.append(f"{name}: {own} gave {raced[own].losses}, but {OURS} gave {raced[OURS].losses}")
            steps[name] = _times(raced) | {"ratio": raced[OURS].step_ms / raced[own].step_ms}
            started = self._checked(name, self.driver.start_up({label: entrants[label] for label in (own, peer)}), own)
            seconds[name] = {label: result.start_seconds for label, result in started.items()}
            memory[name] = {label: result.peak_rss_mib for label, result in started.items()}
            for row in (seconds[name], memory[name]):
                row["ratio"] = row[peer] / row[own]
            memory[name]["program, kB"] = (folder / "worker").stat().st_size / 1000
        if steps:
            print_table("Milliseconds per training step", steps, ["ratio"])
            print_table("Seconds from process start to the end of the first step", seconds, ["ratio"])
            print_table("Peak RSS in MiB", memory, ["ratio"])

    def _train_and_predict(self, names: Iterable[str]) -> None:
        for mode, title in (("train", "training step"), ("predict", "prediction of a batch")):
            self._against_eager(
                f"Milliseconds per {title}", {name: self._entrants(name, mode) for name in self._chosen(names)}
            )

    def families(self) -> None:
        """Other architectures that the kernels were profiled on."""
        self._train_and_predict(FAMILIES)

    def untuned(self) -> None:
        """Architectures that they were not."""
        self._train_and_predict(UNTUNED)

    def _train(self, names: Iterable[str]) -> None:
        entrants = {name: self._entrants(name) for name in self._chosen(names)}
        self._against_eager("Milliseconds per training step with clipped AdamW", entrants)

    def wide(self) -> None:
        """Published architectures of all kinds, at their real sizes."""
        self._train(WIDE)

    def unprofiled(self) -> None:
        """More of them, which the kernels were not profiled on."""
        self._train(UNPROFILED)

    def predict(self) -> None:
        """Prediction of one example and of a training batch, beside the runtimes that ship models."""
        runners = {OURS: "ours", "ONNX Runtime": "ort_inference", "LiteRT": "litert"}
        for mode, title in (("call", "one example"), ("predict", "a batch")):
            rows = {}
            for name in self._chosen(TUNED):
                entrants = {label: Entrant(self.driver.job(runner, mode, name)) for label, runner in runners.items()}
                row = _times(self._checked(name, self.driver.race(entrants), OURS))
                rows[name] = row | {f"{label} / ours": row[label] / row[OURS] for label in runners if label != OURS}
            if rows:
                print_table(f"Milliseconds to predict {title}", rows, ["ONNX Runtime / ours", "LiteRT / ours"])

    def int8(self) -> None:
        """Prediction of a batch in full int8, as a frozen backbone's features take it."""
        jobs = {
            f"{OURS}, float32": ("ours", "predict"),
            OURS: ("ours", "int8"),
            "ONNX Runtime": ("ort_inference", "int8"),
        }
        rows = {}
        for name in self._chosen(_LARGE):
            row = _times(self.driver.race({label: Entrant(self.driver.job(*job, name)) for label, job in jobs.items()}))
            rows[name] = row | {"ONNX Runtime / ours": row["ONNX Runtime"] / row[OURS]}
        if rows:
            print_table("Milliseconds to predict a batch in int8", rows, ["ONNX Runtime / ours"])

    def avx2(self) -> None:
        """The seven workloads with both sides held to AVX2."""
        entrants = {
            name: {label: Entrant(entrant.job, _AVX2[label]) for label, entrant in self._entrants(name).items()}
            for name in self._chosen(TUNED)
        }
        self._against_eager("Milliseconds per training step under AVX2", entrants)

    def fit(self) -> None:
        """`fit`, with the progress bar and a metric, against a bare loop of `train_step` over the same data."""
        rows = {}
        for name in self._chosen(_SMALL):
            modes = {"train_step": "steps", "fit": "fit"}
            row = _times(
                self.driver.race({label: Entrant(self.driver.job("ours", mode, name)) for label, mode in modes.items()})
            )
            rows[name] = row | {"ratio": row["fit"] / row["train_step"]}
        if rows:
            print_table("Milliseconds per step in fit", rows)

    def stored(self) -> None:
        """Stored training graphs, against the same networks differentiated by mstrain."""
        rows = {}
        for path in sorted(self.graphs.resolve().glob("*.ms")) if self.graphs else ():
            modes = {"as stored": "stored", "autodiff": "restated"}
            entrants = {
                label: Entrant(self.driver.job("ours", mode, path.stem, str(path))) for label, mode in modes.items()
            }
            row = _times(self._checked(path.stem, self.driver.race(entrants), "autodiff"))
            rows[path.stem] = row | {"ratio": row["as stored"] / row["autodiff"]}
        if rows:
            print_table("Milliseconds per step of a stored training graph", rows)
