"""`Model.quantize`."""

import gguf
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

from mstrain import LoRA, Model, ModelError
from tests.models import cnn, examples

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 64)).astype(np.float32), np.arange(6) % 3


def dense(gain=1.0):
    shapes = {"rows": (40, 64), "columns": (40, 3), "bias": (3,)}
    params = {name: np.float32(gain * np.random.default_rng(1).normal(size=shape)) for name, shape in shapes.items()}
    return Model.from_jax(lambda p, x: jnp.tanh(x @ p["rows"].T / 8) @ p["columns"] + p["bias"][None], params, X)


def packed(model):
    return {name for name in model.get_weights() if model._network.store.is_quantized(name)}


@pytest.mark.parametrize(("kind", "levels"), [("int8", 127), ("int4", 8)])
@pytest.mark.parametrize("gain", [1e-9, 1, 1e9])
def test_each_weight_moves_by_at_most_a_level(kind, levels, gain):
    model = dense(gain)
    before, small = model.get_weights(), model.quantize(kind)
    after = small.get_weights()
    assert (packed(small), packed(model)) == ({"rows", "columns"}, set())
    np.testing.assert_equal(model.get_weights(), before)
    np.testing.assert_array_equal(after["bias"], before["bias"])
    for name in packed(small):
        error, step = np.abs(after[name] - before[name]), np.abs(before[name]).max() / levels
        assert 0 < error.max() <= step * 1.01
        assert error.mean() < step / 4


def test_int4_is_as_close_as_q4_0_and_as_small():
    model = dense()
    rows, small = model.get_weights()["rows"], model.quantize("int4")
    blocks = gguf.quantize(rows, gguf.GGMLQuantizationType.Q4_0)
    theirs = np.linalg.norm(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0) - rows)
    assert np.linalg.norm(small.get_weights()["rows"] - rows) <= theirs
    assert small._network.store.values["rows"].nbytes <= blocks.nbytes + 8


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("network", ["dense", "cnn"])
def test_the_copy_predicts_trains_and_exports_as_its_rounded_weights_do(tmp_path, kind, network):
    floats, (x, y) = (dense(), (X, Y)) if network == "dense" else (cnn(width=20, depth=2), examples(6, (2, 6, 6)))
    small = floats.quantize(kind)
    names = packed(small)
    assert len(names) >= 2
    floats.set_weights(small.get_weights())
    small.export(tmp_path / "m.onnx")
    # ONNX Runtime's fused products would round the activations too.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx", options).run(None, {small.inputs[0].name: x})
    np.testing.assert_allclose(exported, floats.predict(x), atol=1e-4)
    for model in (floats, small):
        model.compile("sgd", "cross_entropy", learning_rate=0.1, lora=LoRA(rank=2))
        model.fit(x, y, epochs=2, verbose=False)
    assert packed(small) == names
    np.testing.assert_allclose(small.predict(x), floats.predict(x), atol=1e-4)


def test_a_weight_that_trains_becomes_float32():
    model = dense().quantize("int4")
    rounded = model.get_weights()
    model.compile("sgd", "cross_entropy", learning_rate=1e-3, trainable="columns")
    model.train_step(X, Y)
    assert packed(model) == {"rows"}
    assert 0 < np.abs(model.get_weights()["columns"] - rounded["columns"]).max() < 1e-2


def test_a_transfer_model_keeps_its_head_and_metadata():
    model = dense().replace_head(5)
    model.metadata["classes"] = list("abcde")
    small = model.quantize("int8")
    assert (small.trainable_names, small.metadata) == (model.trainable_names, model.metadata)


def test_a_weight_is_not_rounded_twice_for_nothing():
    small = dense().quantize("int4")
    for kind in ("int8", "int4"):
        np.testing.assert_equal(small.quantize(kind).get_weights(), small.get_weights())


def test_refusals():
    with pytest.raises(ValueError, match=r"kind: .*int8.*int4"):
        dense().quantize("float16")
    with pytest.raises(ModelError, match="not finite"):
        dense(np.inf).quantize("int8")
