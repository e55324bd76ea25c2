"""Whether long runs, many models and large files keep time and memory flat: python -m benchmarks.endurance"""

import gc
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import mstrain
from benchmarks.process import megabytes
from mstrain.callbacks import LambdaCallback
from tests.models import Sketch, compiled, examples, mlp


def long_run() -> None:
    model, (x, y) = compiled(mlp(dropout=0.1, norm=True), metrics=["accuracy"]), examples(4000)
    sizes, times = [], []
    for _ in range(200):
        start = time.perf_counter()
        model.fit(x, y, batch_size=8, verbose=False)
        times.append((time.perf_counter() - start) / 500 * 1e6)
        sizes.append(megabytes("VmRSS"))
    print(f"100,000 steps in 200 fits: RSS {sizes[5]:.1f} MB after five fits, {sizes[-1]:.1f} MB at the end;", end=" ")
    print(
        f"a step takes {statistics.median(times[5:45]):.0f} µs early and {statistics.median(times[-40:]):.0f} µs late"
    )


def many_models(folder: Path) -> None:
    sizes = []
    for width in range(8, 208):
        s = Sketch(x=(2, 6, 6))
        y = s.act(s.norm(s.conv("x", "conv", 2, width), "bn", width), "relu")
        s.model(s.dense(s.add("Reduce", y, kind="mean", axes=(2, 3)), "fc", width, 3)).export(folder / "model.onnx")
        compiled(mstrain.Model.load(folder / "model.onnx")).fit(*examples(8, (2, 6, 6)), verbose=False)
        sizes.append(megabytes("VmRSS"))
    print(f"200 models: RSS {sizes[0]:.0f} MB after one, {sizes[99]:.0f} MB after 100, {sizes[-1]:.0f} MB after 200")


def mapped_data(folder: Path) -> None:
    s = Sketch(x=(784,))
    model = compiled(s.model(s.dense(s.act(s.dense("x", "fc1", 784, 64), "relu"), "fc2", 64, 3)))
    block, labels = examples(6400, (784,))
    model.fit(block, labels, verbose=False)
    for blocks in (10, 100):
        x = np.lib.format.open_memmap(folder / f"{blocks}.npy", "w+", np.float32, (blocks * len(block), 784))
        x.reshape(blocks, *block.shape)[:] = block
        x.flush()
        x, y, private = np.load(folder / f"{blocks}.npy", mmap_mode="r"), np.tile(labels, blocks), []
        watch = LambdaCallback(
            on_train_step_end=lambda run, seen=private: run.step % 500 or seen.append(megabytes("RssAnon"))
        )
        gc.collect()
        start = time.perf_counter()
        model.fit(x, y, callbacks=[watch], verbose=False)
        print(f"{x.nbytes / 1e6:.0f} MB mapped: {time.perf_counter() - start:.2f} s, {max(private):.0f} MB private")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        long_run()
        mapped_data(Path(name))
        many_models(Path(name))
