"""Builds digits.ms: an untrained convolutional network from [N, 8, 8, 1] images to 10 logits."""

from pathlib import Path

import numpy as np

from mstrain.formats import ms
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Builder, TensorSpec

FLOAT = np.dtype(np.float32)


def build():
    builder, rng = Builder(["image"]), np.random.default_rng(0)

    def weight(name, *shape, gain=2.0):
        return builder.store(name, rng.normal(0, np.sqrt(gain / np.prod(shape[1:])), shape).astype(FLOAT))

    def block(x, number, inputs, outputs):
        filters = weight(f"conv{number}.weight", outputs, 3, 3, inputs)
        x = builder.add("Conv", x, filters, name=f"conv{number}", pads="same", filter_layout="osi")
        starts = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        stored = [builder.store(f"bn{number}.{name}", np.full(outputs, start, FLOAT)) for name, start in starts.items()]
        x = builder.add("BatchNorm", x, *stored, name=f"bn{number}", epsilon=1e-5)
        return builder.add("Activation", x, name=f"relu{number}", kind="relu")

    x = block(block("image", 1, 1, 16), 2, 16, 32)
    x = builder.add("MaxPool", x, name="pool", window=(2, 2), strides=(2, 2))
    x = builder.add("Flatten", x, name="flatten")
    dense = weight("dense.weight", 10, 512, gain=0.1), builder.store("dense.bias", np.zeros(10, FLOAT))
    builder.add("MatMul", x, *dense, name="dense", output="logits", transpose_b=True)
    graph = builder.graph(
        [TensorSpec("image", (None, 8, 8, 1), FLOAT)], ["logits"], variables=frozenset(builder.tensors)
    )
    return ModelFile(graph, (TensorSpec("logits", (None, 10), FLOAT),))


if __name__ == "__main__":
    ms.write(build(), Path(__file__).with_name("digits.ms"))
