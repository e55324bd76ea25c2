"""Steps of segmentation and speech losses, beside eager PyTorch: python -m benchmarks.losses [WORD...]

Only the cases whose names hold one of the words run. A time is the shortest of several steps with Adam.
"""

import copy
import os
import sys
import time
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import mstrain

STEPS, BATCH = 7, 8
SIZE, CLASSES = 128, 8
FRAMES, LABELS, LETTERS = 400, 100, 32


def block(inputs: int, outputs: int) -> nn.Module:
    layers = [
        (nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()) for width in (inputs, outputs)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 32)])
        self.widen = nn.ModuleList([nn.ConvTranspose2d(32, 16, 2, 2), nn.ConvTranspose2d(16, 8, 2, 2)])
        self.up = nn.ModuleList([block(32, 16), block(16, 8)])
        self.head = nn.Conv2d(8, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for layer in self.down:
            skips.append(x := layer(F.max_pool2d(x, 2) if skips else x))
        for widen, layer, skip in zip(self.widen, self.up, skips[-2::-1]):
            x = layer(torch.cat([widen(x), skip], 1))
        return self.head(x)


def speech_model() -> nn.Module:
    return nn.Sequential(nn.Linear(80, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, LETTERS))


def dice(p: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (1 - (2 * (p * y).sum((2, 3)) + 1e-5) / ((p + y).sum((2, 3)) + 1e-5)).mean()


def ctc(z: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return F.ctc_loss(z.log_softmax(2).transpose(0, 1), y, (FRAMES,) * BATCH, (LABELS,) * BATCH)


def cases() -> dict[str, tuple]:
    """By name: the module, x, y, our loss and metrics, and PyTorch's loss."""
    rng = np.random.default_rng(0)
    images, pixels = rng.random((BATCH, 3, SIZE, SIZE), np.float32), rng.integers(CLASSES, size=(BATCH, SIZE, SIZE))
    masks = (pixels[:, None] > 4).astype(np.float32)
    shares = rng.dirichlet(np.ones(CLASSES), pixels.shape).transpose(0, 3, 1, 2).astype(np.float32, order="C")
    sounds, letters = rng.random((BATCH, FRAMES, 80), np.float32), rng.integers(1, LETTERS, (BATCH, LABELS))
    several, one = UNet(CLASSES), UNet(1)
    losses = {
        "dice": lambda z, y: dice(z.softmax(1), F.one_hot(y, CLASSES).movedim(-1, 1)),
        "kl": lambda z, y: F.kl_div(z.log_softmax(1), y, reduction="none").sum(1).mean(),
    }
    return {
        "U-Net, cross-entropy": (several, images, pixels, "cross_entropy", [], F.cross_entropy),
        "U-Net, cross-entropy with IoU": (several, images, pixels, "cross_entropy", ["iou"], F.cross_entropy),
        "U-Net, dice": (several, images, pixels, "dice", [], losses["dice"]),
        "U-Net, kl": (several, images, shares, "kl", [], losses["kl"]),
        "U-Net, dice of one mask": (one, images, masks, "dice", [], lambda z, y: dice(z.sigmoid(), y)),
        "Speech, cross-entropy": (
            speech_model(),
            sounds,
            letters.repeat(FRAMES // LABELS, 1),
            "cross_entropy",
            [],
            lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()),
        ),
        "Speech, ctc": (speech_model(), sounds, letters, "ctc", [], ctc),
    }


def milliseconds(step) -> float:
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def measure(
    module: nn.Module, x: np.ndarray, y: np.ndarray, loss: str, metrics: list[str], reference
) -> tuple[float, float]:
    with warnings.catch_warnings(action="ignore"):
        model = mstrain.Model.from_torch(module, x)
    model.compile("adam", loss, metrics=metrics)
    module = copy.deepcopy(module)
    optimizer, inputs, labels = torch.optim.Adam(module.parameters()), torch.from_numpy(x), torch.from_numpy(y)

    def torch_step() -> None:
        optimizer.zero_grad()
        reference(module(inputs), labels).backward()
        optimizer.step()

    return milliseconds(lambda: model.train_step(x, y)), milliseconds(torch_step)


if __name__ == "__main__":
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    print("| Step | mstrain ms | PyTorch ms | Times as fast |\n|---|---|---|---|")
    for name, case in cases().items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            ours, theirs = measure(*case)
            print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} |", flush=True)
