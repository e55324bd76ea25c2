"""Which layers of a quantised model multiply integers, and that a runtime agrees with them."""

import numpy as np
import onnxruntime
import pytest

from mstrain import Model, kernels
from mstrain.passes.fusion.packing import PACK
from mstrain.session.programs.lowering import lower
from tests.models import cnn, compiled, examples

pytestmark = pytest.mark.skipif(
    not (kernels.enabled() and kernels.current_target().levels_per_word), reason="no integer products on this machine"
)
X, Y = examples(4, (2, 2, 2))


def in_integers(model):
    graph = lower(model._network.spec((X.shape,)))
    return sum(dict(node.attrs["options"])["packing"].keeps_levels for node in graph.nodes if node.op == PACK)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "model.onnx"
    cnn(width=32, depth=3, size=2).export(path, quantize="int8", calibration=X)
    return path


def test_frozen_layers_multiply_integers_and_onnx_runtime_agrees(path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    model, (expected,) = Model.load(path), onnxruntime.InferenceSession(path, options).run(None, {"x": X})
    assert in_integers(model) == 2
    np.testing.assert_allclose(model(X), expected, atol=1.5 * np.ptp(expected) / 255)


def test_layers_that_train_and_weights_without_rounded_inputs_stay_in_floats(path):
    model = compiled(Model.load(path))
    model.train_step(X, Y)
    assert in_integers(model) == 0
    assert in_integers(cnn(width=32, depth=3, size=2).quantize("int8")) == 0


def test_nan_stays_in_its_example(path):
    x = X.copy()
    x[2, 1, 0, 0] = np.nan
    assert np.isnan(Model.load(path)(x)).any(1).tolist() == [False, False, True, False]
