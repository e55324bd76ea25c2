"""Lite's own LeNet on Zalando's Fashion-MNIST, from Debian's dataset-fashion-mnist."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest

from mstrain import Model

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def part(name):
    if not FOLDER.exists():
        pytest.skip(f"{FOLDER} is absent")
    images, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{name}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for kind, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return np.pad(images.reshape(-1, 28, 28, 1), ((0, 0), (2, 2), (2, 2), (0, 0))).astype(np.float32) / 255, labels


@pytest.mark.parametrize(("optimizer", "least"), [(None, 0.78), ("adam", 0.84)])
def test_five_epochs(optimizer, least, upstream_fixture):
    model = Model.load(upstream_fixture("upstream_lenet_tod.ms"))
    model.compile(optimizer, learning_rate=0.001, metrics=["accuracy"])
    model.fit(*part("train"), epochs=5)
    assert model.evaluate(*part("t10k"))["accuracy"] >= least
