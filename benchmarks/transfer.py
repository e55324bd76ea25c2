"""Transfer learning, memory budgets and 16-bit precision: python -m benchmarks.transfer [head] [budget] [precision]

Each measurement runs in a process of its own, with an empty compile cache.
"""

import re
import statistics
import sys
import tempfile
import time
import warnings

import numpy as np

from benchmarks.process import KEEP_HEAP, apart, forget_peak, megabytes, serve_call

PARTS = ["head", "budget", "precision"]
IMAGES, EPOCHS, STEPS = 512, 20, 6
FINE_TUNED = {"mobilenetv2": ((16, 3, 224, 224), "momentum"), "minilm": ((32, 128), "adamw")}


def data(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32) if len(shape) == 4 else rng.integers(30000, size=shape)
    return x, rng.integers(10, size=len(x))


def export(folder: str) -> None:
    import torch

    from benchmarks import networks
    from benchmarks.networks.tuned import MiniLM

    for name, network in (("mobilenetv2", networks.build("mobilenetv2")), ("minilm", MiniLM(length=128))):
        example = torch.from_numpy(data((2, *FINE_TUNED[name][0][1:]))[0])
        with torch.no_grad():  # stands in for pretraining: the running statistics become real ones
            for _ in range(30 * (name == "mobilenetv2")):
                network(example)
        with warnings.catch_warnings(action="ignore"):
            options = {
                "input_names": ["x"],
                "dynamic_axes": {"x": {0: "batch"}},
                "do_constant_folding": False,
                "dynamo": False,
            }
            torch.onnx.export(network.eval(), (example,), f"{folder}/{name}.onnx", **options)


def head_in_pytorch(folder: str) -> float:
    """Seconds for two epochs, scaled to all: every epoch does the same work."""
    import torch

    from benchmarks import networks

    network = networks.build("mobilenetv2").eval().requires_grad_(False).to(memory_format=torch.channels_last)
    network.head[-1] = torch.nn.Linear(1280, 10)
    optimizer = torch.optim.Adam(network.head.parameters())
    x, y = map(torch.from_numpy, data((IMAGES, 3, 224, 224)))
    start = time.perf_counter()
    for _ in range(2):
        for rows in torch.randperm(IMAGES).split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                network(x[rows].to(memory_format=torch.channels_last)), y[rows]
            ).backward()
            optimizer.step()
    return (time.perf_counter() - start) * EPOCHS / 2


def head(folder: str, cache_features: bool) -> dict:
    from mstrain import Model

    x, y = data((IMAGES, 3, 224, 224))
    start = time.perf_counter()
    model = Model.load(f"{folder}/mobilenetv2.onnx").replace_head(10)
    model.compile("adam", "cross_entropy")
    model.fit(x, y, epochs=EPOCHS, cache_features=cache_features, verbose=False)
    return {"seconds": time.perf_counter() - start, "weights": model.get_weights()["head.weight"].tolist()}


def fine_tune(folder: str, name: str, options: dict) -> dict:
    """Growth counts from the end of compilation, plus the optimizer's state, which exists by then."""
    from mstrain import Model

    shape, optimizer = FINE_TUNED[name]
    model, (x, y) = Model.load(f"{folder}/{name}.onnx"), data(shape)
    model.compile(optimizer, "cross_entropy", learning_rate=1e-4, **options)
    session = model._session  # the public API compiles only as part of the first step
    session.steps.for_batch(session.goal, session.check(x, y))
    state = sum(session.network.store.values[variable].nbytes for variable in session.optimizer.names)
    forget_peak()
    before, losses, times = megabytes("VmRSS") - state / 1e6, [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        losses.append(model.train_step(x, y))
        times.append(time.perf_counter() - start)
    plan, stated = re.findall(r"Plan for batches of \d+: (.*)\n +(\S+)", model.summary())[0]
    growth, milliseconds = megabytes("VmHWM") - before, 1e3 * statistics.median(times[1:])
    return {"growth": growth, "milliseconds": milliseconds, "losses": losses, "plan": plan, "stated": stated}


def main(parts: list[str], folder: str) -> None:
    apart(export, folder)
    if "head" in parts:
        theirs = apart(head_in_pytorch, folder, **KEEP_HEAP)
        cached, uncached = apart(head, folder, True), apart(head, folder, False)
        gap = np.abs(np.subtract(cached["weights"], uncached["weights"])).max()
        print(
            f"new head: PyTorch {theirs:.1f} s, mstrain {cached['seconds']:.1f} s ({theirs / cached['seconds']:.1f}x);",
            end=" ",
        )
        print(f"{uncached['seconds']:.1f} s without the cache, with weights {gap:.1e} apart", flush=True)
    for name in FINE_TUNED if {"budget", "precision"} & set(parts) else ():
        free = apart(fine_tune, folder, name, {})
        variants = [{}] + [{"memory_budget": f"{free['growth'] / 2:.0f}MB"}] * ("budget" in parts)
        for options in variants + [{"precision": kind} for kind in ("bfloat16", "float16") if "precision" in parts]:
            found = apart(fine_tune, folder, name, options) if options else free
            gap = np.abs(np.divide(found["losses"], free["losses"]) - 1).max()
            print(f"{name} {options}: grew by {found['growth']:.0f} MB (stated {found['stated']}),", end=" ")
            print(f"{found['milliseconds']:.0f} ms a step, losses {gap:.0e} apart; {found['plan']}", flush=True)


if __name__ == "__main__" and not serve_call(globals()):
    if set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:] or PARTS, scratch)
