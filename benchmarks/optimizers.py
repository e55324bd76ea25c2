"""What an optimizer's options cost, beside plain AdamW: python -m benchmarks.optimizers [NETWORK[:BATCH]...]

All weights train. The optimizers take their steps in turn, so that a change in the machine's load meets them all.
"""

import copy
import os
import statistics
import sys
import tempfile
import time

import optax

from benchmarks.networks import build, export_onnx
from benchmarks.workloads import WORKLOADS, batches
from mstrain import Model, Optimizer

RATE, ROUNDS = 1e-5, 15
WORKLOAD_OF = {"resnet18": "resnet18_tail"}
USUAL = ("resnet18", "resnet18:2", "minilm", "minilm:1")


def optimizers(names: tuple[str, ...]) -> dict:
    """The groups are those of layer-wise rate decay: no decay on biases, and a rate for each layer."""
    layers = list(dict.fromkeys(name.rpartition(".")[0] for name in names if "." in name))
    groups = {"*.bias": {"weight_decay": 0}}
    groups |= {f"{layer}.*": {"rate_scale": 0.98**depth} for depth, layer in enumerate(reversed(layers))}
    return {
        "adamw": "adamw",
        "clip_norm, groups, ema": Optimizer("adamw", clip_norm=1.0, groups=groups, ema=0.999),
        "optax: clip_by_global_norm, adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE)),
    }


def seconds(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure(network: str, batch_size: int, folder: str) -> None:
    workload = WORKLOAD_OF.get(network, network)
    export_onnx(workload, build(workload).eval(), path := f"{folder}/{network}.onnx")
    data = [(x[: batch_size or None], y[: batch_size or None]) for x, y in batches(workload)]
    source, models, first = Model.load(path), {}, {}
    for label, optimizer in optimizers(source.trainable_names).items():
        models[label] = model = copy.deepcopy(source)
        start = time.perf_counter()
        model.compile(optimizer, "cross_entropy", learning_rate=None if label.startswith("optax") else RATE)
        model.train_step(*data[0])
        first[label] = time.perf_counter() - start
    times = {label: [] for label in models}
    for turn in range(ROUNDS):
        for label, model in models.items():
            model.train_step(*data[turn % len(data)])
            times[label].append(seconds(model.train_step, *data[(turn + 1) % len(data)]))
    for label, own in times.items():
        ratio = statistics.median(ours / plain for ours, plain in zip(own, times["adamw"]))
        cells = network, len(data[0][1]), label, f"{1e3 * statistics.median(own):.1f}", f"{ratio:.2f}"
        print("|", *(f"{cell} |" for cell in (*cells, f"{first[label]:.1f}")), flush=True)


if __name__ == "__main__":
    cases = [argument.partition(":")[::2] for argument in sys.argv[1:] or USUAL]
    if not all(name in WORKLOADS | WORKLOAD_OF and (size or "0").isdecimal() for name, size in cases):
        sys.exit(__doc__)
    print("| Network | Batch | Optimizer | ms a step | Beside adamw | Seconds to the first step |\n" + "|---" * 6 + "|")
    for name, size in cases:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MSTRAIN_CACHE_DIR"] = scratch
            measure(name, int(size or 0), scratch)
