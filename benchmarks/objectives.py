"""Objectives beside eager PyTorch: python -m benchmarks.objectives [distillation] [contrastive]

A MobileNetV2 learns from a ResNet-18, and MiniLM learns to match pairs of texts. Each side runs in a process of its own,
and no teacher's output is cached. PyTorch runs channels-last, with a fused optimizer and the teacher's BatchNorm folded,
and takes the faster of two passes and one over both texts.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

from benchmarks.process import KEEP_HEAP, apart, serve_call
from benchmarks.workloads import MOMENTUM, VOCABULARY, WEIGHT_DECAY

PARTS = ["distillation", "contrastive"]
IMAGES, TEXTS, STEPS = (16, 3, 128, 128), (16, 64), 12
RATES = {"distillation": 1e-3, "contrastive": 2e-5}
TEMPERATURE, SCALE = 2.0, 20.0


def setting(part: str):
    """The batch, the network that trains, and any teacher."""
    import torch

    from benchmarks import networks

    rng = np.random.default_rng(0)
    if part == "contrastive":
        network = networks.build("minilm")
        network.head = torch.nn.Identity()
        return tuple(rng.integers(VOCABULARY, size=(2, *TEXTS))), network, None
    teacher = networks.build("resnet18_tail").eval().requires_grad_(False)
    return (rng.standard_normal(IMAGES, np.float32),), networks.build("mobilenetv2"), teacher


def timed(step: Callable[[], float]) -> dict:
    losses, times = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)
    return {"milliseconds": 1e3 * statistics.median(times[2:]), "losses": losses}


def in_pytorch(part: str, joined: bool, threads: int) -> dict:
    import torch
    import torch.nn.functional as F

    from benchmarks import networks

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    batch, network, teacher = setting(part)
    if teacher:
        network, teacher = (
            net.to(memory_format=torch.channels_last) for net in (network, networks.fold_frozen(teacher))
        )
        optimizer = torch.optim.SGD(network.parameters(), RATES[part], momentum=MOMENTUM, fused=True)
    else:
        optimizer = torch.optim.AdamW(network.parameters(), RATES[part], weight_decay=WEIGHT_DECAY, fused=True)

    def distil(x):
        x = x.to(memory_format=torch.channels_last)
        with torch.no_grad():
            targets = (teacher(x) / TEMPERATURE).softmax(1)
        return F.kl_div((network(x) / TEMPERATURE).log_softmax(1), targets, reduction="batchmean")

    def contrast(*texts):
        left, right = network(torch.cat(texts)).chunk(2) if joined else map(network, texts)
        return F.cross_entropy(SCALE * F.normalize(left) @ F.normalize(right).T, torch.arange(len(left)))

    def step() -> float:
        loss = (distil if teacher else contrast)(*map(torch.from_numpy, batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return timed(step)


def in_mstrain(part: str) -> dict:
    import jax
    import jax.numpy as jnp
    import optax

    from mstrain import Model, Objective

    batch, network, teacher = setting(part)
    model, other = (net and Model.from_torch(net, batch[0][:2]) for net in (network, teacher))

    def distil(net, batch):
        (x,) = batch
        targets = jax.nn.softmax(net.call(other, x) / TEMPERATURE)
        return optax.losses.kl_divergence(jax.nn.log_softmax(net(x) / TEMPERATURE), targets)

    def contrast(net, batch):
        left, right = (z / jnp.linalg.norm(z, axis=1, keepdims=True) for z in map(net, batch))
        return optax.softmax_cross_entropy_with_integer_labels(SCALE * left @ right.T, jnp.arange(len(left)))

    model.compile("momentum" if other else "adamw", Objective(distil if other else contrast), learning_rate=RATES[part])
    return timed(lambda: model.train_step(batch))


def main(parts: list[str]) -> None:
    threads = len(os.sched_getaffinity(0))
    for part in parts:
        ways = (False, True) if part == "contrastive" else (False,)
        runs = [apart(in_pytorch, part, joined, threads, **KEEP_HEAP) for joined in ways]
        theirs, ours = min(runs, key=lambda run: run["milliseconds"]), apart(in_mstrain, part)
        gap = np.abs(np.divide(ours["losses"][:3], theirs["losses"][:3]) - 1).max()
        print(
            f"{part}: PyTorch {theirs['milliseconds']:.0f} ms, mstrain {ours['milliseconds']:.0f} ms a step "
            f"({theirs['milliseconds'] / ours['milliseconds']:.2f}x); first losses {gap:.0e} apart",
            flush=True,
        )


if __name__ == "__main__" and not serve_call(globals()):
    if set(sys.argv[1:]) - set(PARTS):
        sys.exit(__doc__)
    main(sys.argv[1:] or PARTS)
