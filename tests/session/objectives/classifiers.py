"""Small ONNX classifiers with any last steps."""

import re

import numpy as np
from onnx import helper, numpy_helper

from tests.formats.onnx.files import model_of, run_onnxruntime

FEATURES = 4
X = np.random.default_rng(0).normal(size=(8, FEATURES)).astype(np.float32)

_NUMBERS = {"zero": 0, "small": 0.05, "half": 0.5, "large": 0.9, "one": 1, "step": 1 / 255, "lowest": -np.inf}
_NUMBERS |= {"shares": [[0.25], [0.75]], "twice": [1, 1, 2, 2]}
_INTEGERS = {"last": [-1], "second": [1], "start": [0], "three": [3], "index": 1, "column": [-1, 1], "ones": [1, 1]}
_INTEGERS |= {"image": [-1, 3, 3, 3], "rows": [-1, 3], "grid": [0, 3, -1]}


def onnx_model(signature, steps, **tensors):
    """ONNX bytes from text. The constants above are there for `steps` to name."""
    used = set(re.findall(r"\w+", steps))
    proto = model_of(f"{signature} {{ {steps} }}", 17, **{name: tensors[name] for name in tensors if name in used})
    constants = {name: np.float32(value) for name, value in _NUMBERS.items()}
    constants |= {name: np.int64(value) for name, value in _INTEGERS.items()}
    for name in used.intersection(constants):
        proto.graph.node.insert(
            0, helper.make_node("Constant", [], [name], value=numpy_helper.from_array(constants[name]))
        )
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    return proto.SerializeToString()


def weights(seed=1, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def classifier(steps, x=X, classes=3, outputs="float y"):
    """A model for inputs like `x`, whose `steps` make `y` of the results `z` and `other` of two dense layers."""
    shape = ", ".join(["n", *map(str, x.shape[1:])])
    layers = "product = MatMul(x, w) z = Add(product, bias) " + "other = MatMul(x, v) " * ("other" in steps)
    tensors = weights(w=(FEATURES, classes), v=(FEATURES, classes), bias=(classes,), square=(classes, classes))
    return onnx_model(f"(float[{shape}] x) => ({outputs})", layers + steps, **tensors)


def in_runtime(source, *inputs):
    """The first output, by ONNX Runtime."""
    return run_onnxruntime(source, *inputs)[0]


def scores(model, loss, x, y):
    model.compile("sgd", loss, metrics=["accuracy"])
    return model.evaluate(x, y, verbose=False)
