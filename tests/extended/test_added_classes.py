"""A model that knows eight classes of Zalando's Fashion-MNIST learns the other two from a few pictures."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from mstrain import Model
from mstrain.cli import main
from tests.extended.test_fashion_mnist import part

NAMES = np.array(["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"])
PRETRAINED_ON = 30_000


@pytest.fixture(scope="module")
def fashion():
    return part("train"), part("t10k")


def apply(weights, x):
    for name in ("conv1", "conv2"):
        x = jax.lax.conv_general_dilated(x, weights[name], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        x = jax.nn.relu(x)
    return jax.nn.relu(x.reshape(x.shape[0], -1) @ weights["hidden"]) @ weights["last"] + weights["bias"]


def pretrained(x, names, old):
    rng = np.random.default_rng(0)
    shapes = {"conv1": (3, 3, 1, 16), "conv2": (3, 3, 16, 32), "hidden": (2048, 128), "last": (128, 8)}
    weights = {name: rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape) for name, shape in shapes.items()}
    model = Model.from_jax(apply, weights | {"bias": np.zeros(8)}, x[:2])
    model.metadata["classes"] = old
    model.compile("adam", "cross_entropy", learning_rate=0.002)
    known = np.isin(names, old)
    model.fit(x[known], names[known], epochs=3, batch_size=64, verbose=False)
    return model


def hits(model, x, names):
    return np.array(model.metadata["classes"])[model.predict(x, batch_size=250).argmax(axis=1)] == names


def save_some(folder, x, names, classes, count, rng):
    for name in classes:
        Path(folder, name).mkdir(parents=True)
        for index in rng.choice(np.flatnonzero(names == name), count, replace=False):
            Image.fromarray(np.uint8(x[index, ..., 0] * 255 + 0.5)).save(Path(folder, name, f"{index}.png"))


# Coats and shirts are hard to tell from pullovers and T-shirts, even with all the pictures.
@pytest.mark.parametrize(
    ("pair", "least"),
    [
        ("bag+boot", 0.75),
        ("t-shirt+trouser", 0.7),
        ("dress+sandal", 0.55),
        ("pullover+sneaker", 0.55),
        ("coat+shirt", 0.25),
    ],
)
def test_two_classes_are_learnt_and_the_old_ones_kept(pair, least, fashion, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    new = pair.split("+")
    (x, y), (test_x, test_y) = fashion
    old, is_old = [name for name in NAMES.tolist() if name not in new], ~np.isin(NAMES[test_y], new)
    model = pretrained(x[:PRETRAINED_ON], NAMES[y[:PRETRAINED_ON]], old)
    model.export("shipped.onnx")
    before = hits(model, test_x, NAMES[test_y])[is_old].mean()
    assert before > 0.8
    for seed in range(3):
        rng = np.random.default_rng(seed)
        save_some(f"new{seed}", x, NAMES[y], new, 100, rng)
        save_some(f"replay{seed}", x, NAMES[y], old, 20, rng)
        command = f"train shipped.onnx new{seed} replay{seed} --add-classes --seed {seed} --out grown.onnx --json"
        assert main(command.split()) == 0
        assert json.loads(capsys.readouterr().out)["classes"] == old + sorted(new)
        after = hits(Model.load("grown.onnx"), test_x, NAMES[test_y])
        with capsys.disabled():
            print(
                f"{new}: old classes {before:.1%} to {after[is_old].mean():.1%}, new ones {after[~is_old].mean():.1%}"
            )
        assert before - after[is_old].mean() <= 0.05
        assert after[~is_old].mean() >= least
