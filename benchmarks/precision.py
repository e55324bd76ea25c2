"""Accuracy after training in bfloat16, beside float32: python -m benchmarks.precision [images] [text]

On AVX2, which has no dot products of bfloat16, the kernels spell them out. That rounds as they do, and takes longer.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import optax
import torch
from torch import nn

import mstrain
from benchmarks.language import MODEL, RANK
from benchmarks.report import print_table
from mstrain.data import IdxFile
from mstrain.kernels import current_target
from mstrain.kernels.target import generating_for

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
EPOCHS, IMAGES = 2, 64
STEPS, ROWS, TOKENS, HELD_OUT = 60, 4, 64, 256


def images(precision: str) -> dict[str, float]:
    """A network with BatchNorm, from scratch on Zalando's Fashion-MNIST."""

    def layer(inputs: int, outputs: int, window: int, stride: int = 1) -> tuple[nn.Module, ...]:
        return nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    torch.manual_seed(0)
    layers = *layer(1, 32, 5, 2), *layer(32, 64, 3, 2), *layer(64, 64, 1), *layer(64, 128, 3, 2)
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, 10))
    model = mstrain.Model.from_torch(network, torch.zeros(2, 1, 28, 28))
    train, test = (IdxFile(FASHION_MNIST / f"{part}-images-idx3-ubyte.gz") for part in ("train", "t10k"))
    rate = optax.cosine_decay_schedule(2e-3, EPOCHS * len(train) // IMAGES)
    model.compile("adam", "cross_entropy", learning_rate=rate, metrics=["accuracy"], precision=precision)
    model.fit(train, epochs=EPOCHS, batch_size=IMAGES, verbose=False)
    return model.evaluate(test, verbose=False)


def text(precision: str) -> dict[str, float]:
    """LoRA on the reference manual that Python's `help` shows, scored by the next tokens of other passages."""
    model = mstrain.Model.load(f"hf://{MODEL}")
    ids = np.array(model.tokenizer.encode("\n".join(dict.fromkeys(topics.values()))).ids)
    rows = np.random.default_rng(0).permutation(ids[: len(ids) // (TOKENS + 1) * (TOKENS + 1)].reshape(-1, TOKENS + 1))

    def examples(rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        return {"input_ids": rows[:, :-1], "attention_mask": np.ones_like(rows[:, 1:])}, rows[:, 1:]

    rate, lora = optax.cosine_decay_schedule(1e-3, STEPS), mstrain.LoRA(rank=RANK)
    model.compile("adamw", "cross_entropy", learning_rate=rate, lora=lora, metrics=["accuracy"], precision=precision)
    before = model.evaluate(*examples(rows[-HELD_OUT:]), batch_size=ROWS, verbose=False)
    model.fit(*examples(rows[: STEPS * ROWS]), batch_size=ROWS, verbose=False)
    after = model.evaluate(*examples(rows[-HELD_OUT:]), batch_size=ROWS, verbose=False)
    return after | {"accuracy before": before["accuracy"]}


RUNS = {run.__name__: run for run in (images, text)}

if __name__ == "__main__":
    if not RUNS.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    target = current_target()
    if not target or not (target.has_bfloat16 or target.name == "avx2"):
        sys.exit("This CPU has no dot products of bfloat16. On x86, set MSTRAIN_KERNELS=avx2.")
    with generating_for(replace(target, has_bfloat16=True)):
        for name in sys.argv[1:] or RUNS:
            scores = {precision: RUNS[name](precision) for precision in ("float32", "bfloat16")}
            print_table(name, {kind: {key: f"{x:.4f}" for key, x in row.items()} for kind, row in scores.items()})
