"""Small models with seeded weights, and data for them."""

import numpy as np

from mstrain import Model
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Builder, TensorSpec

FLOAT = np.dtype(np.float32)
FIRST = {"layout": "channels_first"}


class Sketch(Builder):
    """Layers in the style of an ONNX file."""

    def __init__(self, seed=0, **inputs):
        super().__init__(inputs)
        self.rng = np.random.default_rng(seed)
        self.specs = [
            TensorSpec(name, ("batch", *shape), np.dtype(np.int64) if name in ("ids", "attention_mask") else FLOAT)
            for name, shape in inputs.items()
        ]

    def weight(self, name, *shape, scale=0.3):
        return self.store(name, self.rng.normal(0, scale, shape))

    def dense(self, x, name, inputs, outputs):
        weights = self.weight(f"{name}.weight", outputs, inputs), self.weight(f"{name}.bias", outputs)
        return self.add("MatMul", x, *weights, name=name, transpose_b=True)

    def conv(self, x, name, inputs, outputs, size=3):
        w = self.weight(f"{name}.weight", outputs, inputs, size, size, scale=(inputs * size * size) ** -0.5)
        return self.add("Conv", x, w, name=name, pads="same", filter_layout="ois", **FIRST)

    def norm(self, x, name, channels):
        values = {"weight": 1.0, "bias": 0.1, "mean": 0.2, "var": 1.5}
        names = [self.store(f"{name}.{key}", np.full(channels, value)) for key, value in values.items()]
        return self.add("BatchNorm", x, *names, name=name, epsilon=1e-5, momentum=0.1, **FIRST)

    def act(self, x, kind="tanh"):
        return self.add("Activation", x, kind=kind)

    def model(self, *outputs):
        specs = tuple(TensorSpec(name, ("batch", None), FLOAT) for name in outputs)
        return Model(ModelFile(self.graph(self.specs, outputs), specs))


def linear(outputs=3, ending=None):
    s = Sketch(x=(4,))
    y = s.dense("x", "fc", 4, outputs)
    return s.model(s.add("Softmax", y) if ending == "softmax" else s.act(y, ending) if ending else y)


def mlp(dropout=0.0, norm=False):
    s = Sketch(x=(4,))
    y = s.dense("x", "fc1", 4, 8)
    y = s.act(s.norm(y, "bn", 8) if norm else y)
    return s.model(s.dense(s.add("Dropout", y, rate=dropout), "fc2", 8, 3))


def cnn(width=8, depth=1, size=6, norm=True, dropout=0.0):
    s = Sketch(x=(2, size, size))
    y = "x"
    for layer in range(1, depth + 1):
        z = s.conv(y, f"conv{layer}", 2 if y == "x" else width, width)
        z = s.add("Dropout", s.act(s.norm(z, f"bn{layer}", width) if norm else z, "relu"), rate=dropout)
        y = s.add("Add", y, z) if layer % 2 == 0 else z
    return s.model(s.dense(s.add("Reduce", y, kind="mean", axes=(2, 3), output="features"), "fc", width, 3))


def examples(count=10, shape=(4,), classes=3, seed=1):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, *shape)).astype(np.float32), rng.integers(classes, size=count)


def compiled(model, optimizer="adam", loss="cross_entropy", **options):
    model.compile(optimizer, loss, **options)
    return model


def assert_same(first, second, tolerance=0.0):
    """Two models, or two dicts of arrays, hold the same values."""
    first, second = (side.get_weights() if isinstance(side, Model) else side for side in (first, second))
    assert list(first) == list(second)
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=tolerance, atol=tolerance, err_msg=name)
