import numpy as np
import pytest

import mstrain
from mstrain.formats import Written, ms
from mstrain.formats.ms import wire
from tests.formats.export_cases import CASES
from tests.formats.ms.cases import normal
from tests.formats.ms.files import primitives
from tests.formats.ms.models import (
    assert_exports,
    assert_loads_again,
    assert_same_outputs,
    export,
    from_text,
    predict_here,
)
from tests.formats.ms.training import assert_goes_on_training
from tests.helpers import LITE, op_types

CNN = """(float[N, 3, 7, 7] x) => (float[N, 5] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w)
    n = BatchNormalization (a, scale, offset, mean, var)
    r = Clip (n, zero, six)
    p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (r)
    q = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (p)
    f = Flatten (q)
    z = Gemm <transB = 1> (f, dense)
    y = Softmax (z) }"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ms"


def cnn():
    vectors = {name: 1 + normal(4, seed=seed) ** 2 for seed, name in enumerate(("scale", "offset", "mean", "var"))}
    return from_text(
        CNN, w=normal(4, 3, 3, 3), dense=normal(5, 64) / 20, zero=np.float32(0), six=np.float32(6), **vectors
    )


@pytest.mark.parametrize("name", ["resnet_sgd", "lstm_nn", "transformer_adamw", "mlp_dropout"])
def test_a_step_is_written_as_it_was_read(name, path):
    model = ms.read((LITE / f"{name}.ms").read_bytes())
    assert ms.write(model, path) == Written(paths=(path,))
    before, after = model.training.step, ms.read(path.read_bytes()).training.step
    assert (after.inputs, after.outputs, after.updates.keys()) == (before.inputs, before.outputs, before.updates.keys())
    assert {op for op in op_types(before) if "Grad" in op or "Train" in op} <= set(op_types(after))
    np.testing.assert_equal(
        {key: after.tensors[key] for key in before.updates}, {key: before.tensors[key] for key in before.updates}
    )


@pytest.mark.parametrize("name", ["resnet_sgd", "mlp_dropout", "onnx_cnn"])
def test_an_inference_export_keeps_names_and_results_without_labels_or_dropout(name, path):
    model = mstrain.Model.load(LITE / f"{name}.ms")
    model.metadata["classes"] = ["één", "two"]
    assert not model.export(path).notes
    again, x = mstrain.Model.load(path), normal(3, *model.inputs[0].shape[1:])
    assert (again.inputs, again.outputs, again.metadata) == (model.inputs[:1], model.outputs, model.metadata)
    assert again.get_weights().keys() == model.get_weights().keys()
    assert "Dropout" not in primitives(path.read_bytes())
    assert_same_outputs(again.predict(x), model.predict(x))


def test_an_onnx_model_gets_lites_fused_forms_and_nhwc_images(path):
    model, x = cnn(), normal(2, 3, 7, 7)
    with pytest.warns(UserWarning, match="input 'x' is NHWC"):
        model.export(path)
    expected = ["Conv2DFusion", "MaxPoolFusion", "AvgPoolFusion", "Transpose", "Flatten", "MatMulFusion", "Softmax"]
    assert primitives(path.read_bytes()) == expected
    assert_same_outputs(mstrain.Model.load(path)(x.transpose(0, 2, 3, 1)), model(x))


@pytest.mark.parametrize("name", ["loop", "any length"])
def test_control_flow_and_dynamic_sizes(name, path):
    assert_loads_again(name, path)


@pytest.mark.parametrize("name", ["dilated average pool", "padded to a multiple", "two lengths", "roots of integers"])
def test_against_onnx_runtime(name, path):
    assert_exports(CASES[name], path, predict_here)


def test_a_dynamic_size_that_has_only_one_value_is_fixed_with_a_note(path):
    model = from_text("(float[N, T] x) => (float[N, 2] y) { y = MatMul (x, w) }", w=normal(7, 2))
    with pytest.warns(UserWarning, match=r"input 'x' has the shape \(.*, 7\)"):
        model.export(path)
    assert_same_outputs(predict_here(path, normal(3, 7)), model(normal(3, 7)))


def test_a_class_token_that_is_expanded_to_a_batch_of_one_keeps_its_name(path):
    text = """(float[1, 2, 4] x) => (float[1, 3, 4] y) {
        tokens = Expand (token, shape)
        y = Concat <axis = 1> (tokens, x) }"""
    model = from_text(text, token=normal(1, 1, 4), shape=[1, 1, 4])
    model.compile("sgd", "mse", trainable=["token"])
    model.export(path)
    assert "token" in ms.read(path.read_bytes()).graph.tensors


def test_what_lite_lacks_is_refused_by_node_and_the_old_file_stays(path):
    model = from_text("(float[N, 3] x) => (float[N, 3] y) { a = Asin (x) y = Atan (a) }")
    path.write_bytes(b"old")
    with pytest.raises(mstrain.ModelError, match=r"'a' \(Asin\).*\n.*'y' \(Atan\)"):
        model.export(path)
    assert path.read_bytes() == b"old"


def test_int8_weights_are_encoded_as_lites_converter_does(path):
    """Both give one parameter for each output channel, and mark the same nodes."""
    model = mstrain.Model.load(LITE / "cnn_infer.ms")
    weights = model.get_weights()
    model.export(path, quantize="int8")
    ours, theirs = (wire.decode(file.read_bytes()) for file in (path, LITE / "cnn_weight_int8.ms"))
    tensors = {tensor["name"]: tensor for tensor in ours["allTensors"]}
    for tensor in filter(lambda tensor: tensor["quantParams"], theirs["allTensors"]):
        own = tensors[tensor["name"]]
        assert (own["dataType"], own["dims"], len(own["data"])) == (32, tensor["dims"], len(tensor["data"]))
        scale, zero_point = (np.array([[param[key]] for param in own["quantParams"]]) for key in ("scale", "zeroPoint"))
        assert len(scale) == len(tensor["quantParams"])
        decoded = (np.frombuffer(own["data"], np.int8).reshape(len(scale), -1) - zero_point) * scale
        assert (np.abs(decoded - weights[tensor["name"]].reshape(decoded.shape)) <= 0.501 * scale).all()
    assert all(
        own["quantType"] == node["quantType"]
        for own, node in zip(ours["nodes"], theirs["nodes"])
        if node["quantType"] != "QUANT_NONE"
    )
    x = normal(1, 16, 16, 3)
    np.testing.assert_allclose(mstrain.Model.load(path)(x), model(x), atol=0.05)


@pytest.mark.parametrize("name", ["cnn_weight_int4", "lenet_momentum_export_infer_quant"])
def test_quantised_weights_are_written_exactly(name, path):
    model = ms.read((LITE / f"{name}.ms").read_bytes())
    ms.write(model, path)
    again = ms.read(path.read_bytes()).graph.tensors
    for key, tensor in model.graph.tensors.items():
        assert type(again[key]) is type(tensor)
        np.testing.assert_array_equal(again[key], tensor)


@pytest.mark.parametrize(("kind", "code"), [("int8", 32), ("float16", 42)])
def test_a_filter_keeps_its_storage_through_the_change_of_layout(kind, code, path):
    model, x = cnn(), normal(2, 3, 7, 7)
    adapted = export(model, path, quantize=kind)
    types = {tensor["name"]: tensor["dataType"] for tensor in wire.decode(path.read_bytes())["allTensors"]}
    assert types["w"] == types["dense"] == code
    np.testing.assert_allclose(mstrain.Model.load(path)(*adapted(x)), model(x), atol=0.02)


def test_a_compiled_cnn_goes_on_training_and_still_predicts_probabilities(path):
    model = cnn()
    model.compile("adamw", "cross_entropy", learning_rate=0.01)
    stored = assert_goes_on_training(model, [(normal(4, 3, 7, 7, seed=seed), np.arange(4)) for seed in range(4)], path)
    assert stored.learning_rate == pytest.approx(0.01)
