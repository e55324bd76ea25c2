import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mstrain
from tests.formats.coreml import evaluator
from tests.helpers import LITE

RNG = np.random.default_rng(0)


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def kinds(path):
    return [layer.WhichOneof("layer") for layer in evaluator.parse(path.read_bytes()).neuralNetwork.layers]


@pytest.mark.parametrize("name", ["lenet_momentum", "cnn_weight_int8"])
def test_a_lite_file_keeps_its_input_and_takes_any_batch(name, tmp_path):
    model, path = mstrain.Model.load(LITE / f"{name}.ms"), tmp_path / "m.mlmodel"
    model.metadata["classes"] = ["ü", 2]
    model.export(path)
    x = RNG.normal(size=(3, *model.inputs[0].shape[1:])).astype(np.float32)
    assert_close(evaluator.run_file(path, x)[0], model.predict(x))
    assert kinds(path).count("transpose") <= 2
    description = evaluator.parse(path.read_bytes()).description
    assert (description.input[0].name, description.output[0].name) == (model.inputs[0].name, model.outputs[0].name)
    assert json.loads(description.metadata.userDefined["mstrain.metadata"]) == {"classes": ["ü", 2]}


@pytest.mark.parametrize(("quantize", "share", "tolerance"), [("float16", 0.52, 2e-3), ("int8", 0.3, 3e-2)])
def test_quantised_weights_stay_small(quantize, share, tolerance, tmp_path):
    def apply(p, ids):
        x = jax.lax.conv_general_dilated(p["table"][ids], p["filter"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))
        return jax.nn.relu(x + p["bias"]) @ p["dense"]

    shapes = {"table": (300, 64), "filter": (3, 64, 96), "bias": (96,), "dense": (96, 128)}
    ids = RNG.integers(300, size=(2, 5))
    params = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    model = mstrain.Model.from_jax(apply, params, ids)
    small = model.export(tmp_path / "small.mlmodel", quantize=quantize)
    assert small.size < share * model.export(tmp_path / "float.mlmodel").size
    assert_close(evaluator.run_file(tmp_path / "small.mlmodel", ids)[0], np.asarray(apply(params, ids)), tolerance)


@pytest.fixture(scope="module")
def with_gaps():
    def apply(p, x):
        hidden = jnp.tanh(x @ p["w"])
        products = jnp.cumprod(hidden, 1) + jnp.arange(x.shape[0])[:, None]
        return jax.nn.softmax(products @ p["w"] + hidden), jnp.cumprod(products, 0).sum() > 0

    x = RNG.normal(size=(3, 4)).astype(np.float32)
    return mstrain.Model.from_jax(apply, {"w": RNG.normal(size=(4, 4))}, x), x


def test_a_graph_splits_around_what_core_ml_lacks(with_gaps, tmp_path):
    model, x = with_gaps
    with pytest.raises(mstrain.ModelError, match="Accumulate"):
        model.export(tmp_path / "m.mlmodel")
    assert not list(tmp_path.iterdir())
    served = []
    plan = mstrain.coreml.partition(model, runtime=lambda data: served.append(data) or evaluator.load(data))
    assert [part.name for part in plan.parts] == [
        "CoreMLGraph0",
        "CPUGraph0",
        "CoreMLGraph1",
        "CPUGraph1",
        "CoreMLGraph2",
    ]
    assert "running products" in str(plan)
    for batch in (x, x[:1]):
        for actual, expected in zip(plan.run(batch), model(batch), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(np.float32(actual), np.float32(expected))
    assert [path.read_bytes() for path in plan.save(tmp_path / "parts")] == served


@pytest.mark.skipif(sys.platform == "darwin", reason="Apple's runtime serves the parts")
def test_a_plan_runs_without_apples_runtime(with_gaps):
    model, x = with_gaps
    plan = mstrain.coreml.partition(model)
    assert_close(plan.run(x)[0], model(x)[0])
    with pytest.raises(ValueError, match="expected shape"):
        plan.run(x.T)
    with pytest.raises(TypeError, match="inputs"):
        plan.run(x, x)
