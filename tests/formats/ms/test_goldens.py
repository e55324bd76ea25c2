"""Lite's own results for real files, through the public API."""

import numpy as np
import pytest

import mstrain
from mstrain.formats import ms
from tests.helpers import LITE, run_graph

TRAINING = """
mlp_adam lenet_momentum resnet_sgd mobilenet_momentum transformer_momentum transformer_adamw lstm_adam lstm_nn regress_mse
transfer_head mlp_adam_export_train lenet_momentum_export_train resnet_sgd_export_train upstream_lenet_tod
upstream_lenet_train_v120 upstream_lenet_train_v211 upstream_mix_lenet_tod upstream_conv_train_model
"""
INFERENCE = """
cnn_infer cnn_fp16 cnn_weight_int8 cnn_weight_int4 cnn_full_int8 control_flow transfer_backbone onnx_cnn onnx_bilstm
lenet_momentum_export_infer resnet_sgd_export_infer transformer_momentum_export_infer mlp_dropout_export_infer
lenet_momentum_export_infer_quant upstream_lenet_tod_infer
"""
INT8_STEP = 0.008778


@pytest.fixture
def fixture(upstream_fixture):
    def find(name):
        path = upstream_fixture(f"{name}.ms") if name.startswith("upstream") else LITE / f"{name}.ms"
        with np.load(path.with_suffix(".npz")) as goldens:
            return path, dict(goldens)

    return find


def assert_close(found, expected, atol=1e-5, label=""):
    np.testing.assert_allclose(np.reshape(found, -1), np.reshape(expected, -1), rtol=1e-4, atol=atol, err_msg=label)


def under(goldens, prefix):
    return {key.removeprefix(prefix): values for key, values in goldens.items() if key.startswith(prefix)}


def assert_tensors_match(path, expected, atol=1e-5):
    """The file holds every weight, statistic and slot, so its tensors are compared rather than `get_weights`."""
    tensors = ms.read(path.read_bytes()).training.step.tensors
    for name, values in expected.items():
        # The true gradient of a key's bias is zero, and Adam amplifies its rounding noise.
        assert_close(tensors[name], values, 1e-3 if name.endswith("k.bias") else atol, name)


@pytest.mark.parametrize("name", TRAINING.split())
def test_five_steps_as_stored(name, fixture, tmp_path):
    path, goldens = fixture(name)
    model, (x, y), atol = (
        mstrain.Model.load(path),
        (goldens["x"], goldens["y"]),
        1e-4 if "upstream_lenet" in name else 1e-5,
    )
    assert [spec.name for spec in model.outputs] == list(goldens.get("eval_names", [model.outputs[0].name]))
    assert_close(model.predict(x[0]), goldens["eval_before"])
    losses = [model.train_step(x[0], y[0])]
    weights = model.get_weights()
    for weight, values in under(goldens, "w1/").items():
        if weight in weights:
            assert_close(weights[weight], values, atol, weight)
    losses += [model.train_step(*batch) for batch in zip(x[1:], y[1:])]
    assert_close(losses, goldens["loss"])
    assert_close(model.predict(x[0]), goldens["eval_after"], atol)
    model.export(tmp_path / "saved.ms", training=True)
    assert_tensors_match(tmp_path / "saved.ms", under(goldens, "w5/"), atol)


@pytest.mark.parametrize("name", INFERENCE.split())
def test_predictions(name, fixture):
    path, goldens = fixture(name)
    model = mstrain.Model.load(path)
    outputs = model(*under(goldens, "in/").values())
    assert [spec.name for spec in model.outputs] == list(goldens["out_names"])
    atol = {"cnn_full_int8": 2 * INT8_STEP, "upstream_lenet_tod_infer": 1e-8}.get(name, 1e-5)
    for found, expected in zip(outputs if isinstance(outputs, tuple) else [outputs], under(goldens, "out/").values()):
        assert found.shape == expected.shape
        assert_close(found, expected, atol)


def test_every_path_through_the_control_flow(fixture):
    """In cases 2 to 4 the goldens take the other branch: Lite 2.0 sums only column 0 there, where the network sums all."""
    path, goldens = fixture("control_flow")
    model, tensors = mstrain.Model.load(path), ms.read(path.read_bytes()).graph.tensors
    assert_close(model(goldens["case1/in/0"], goldens["case1/in/1"]), goldens["case1/out/0"])
    for case in (2, 3, 4):
        x = start = goldens[f"case{case}/in/0"]
        for _ in range(int((rounds := goldens[f"case{case}/in/1"])[0])):
            x = np.tanh(x @ tensors["Default/data-4"])
        branches = {True: x @ tensors["Default/data-2"], False: x * x - 1}
        assert_close(model(start, rounds), branches[x.sum() > 0])
        assert_close(goldens[f"case{case}/out/0"], branches[x[:, 0].sum() > 0])


def test_a_step_with_lites_own_dropout_mask(fixture):
    path, goldens = fixture("mlp_dropout")
    assert_close(mstrain.Model.load(path).predict(goldens["x"][0]), goldens["eval_before"])
    step = ms.read(path.read_bytes()).training.step
    (node,) = (node for node in step.nodes if node.op == "DropoutTraining")
    masked = node.replace(
        op="DropoutGrad",
        inputs=(node.inputs[0], node.outputs[1]),
        outputs=node.outputs[:1],
        attrs={"rate": node.attrs["rate"]},
    )
    expected = under(goldens, "w1/")
    step = step.replace(
        nodes=tuple(masked if other is node else other for other in step.nodes),
        tensors={**step.tensors, node.outputs[1]: goldens["dropout_mask"]},
        inputs=step.inputs[:2],
        outputs=(step.outputs[0], *map(step.updates.get, expected)),
    )
    for found, values in zip(run_graph(step, goldens["x"][0], goldens["y"][0]), [goldens["loss"], *expected.values()]):
        assert_close(found, values)


def test_a_new_learning_rate_reaches_the_step_and_the_file(fixture, tmp_path):
    (path, goldens), api = fixture("mlp_adam"), np.load(LITE / "mlp_adam_api.npz")
    model = mstrain.Model.load(path)
    model.learning_rate = 0.001
    assert_close([model.train_step(*batch) for batch in zip(goldens["x"], goldens["y"])], api["lr0.001/loss"])
    assert_close(model.predict(goldens["x"][0]), api["lr0.001/eval_after"])
    model.export(tmp_path / "saved.ms", training=True)
    assert_tensors_match(tmp_path / "saved.ms", under(api, "lr0.001/w5/") | {"learning_rate": 0.001})
    api.close()


def test_gradients_and_optimizer_parameters(fixture):
    path, goldens = fixture("mlp_adam")
    model, step = mstrain.Model.load(path), ms.read(path.read_bytes()).training.step
    weights = {node.inputs[1]: node.inputs[0] for node in step.nodes if node.op == "Adam"}
    first, second = (model.gradients(goldens["x"][index], goldens["y"][index]) for index in (0, 1))
    with np.load(LITE / "mlp_adam_api.npz") as api:
        for index, name in enumerate(map(weights.get, api["grads1_names"])):
            assert_close(first[name], api[f"grads1/{index}"])
        for index, name in enumerate(map(weights.get, api["grads2_names"])):
            assert_close(first[name] + second[name], api[f"grads2/{index}"])
        state = model.get_optimizer_state()
        for index, name in enumerate(api["optimizer_params_names"]):
            assert_close(state[name], api[f"optimizer_params/{index}"], 0)


def test_adam_weight_decay_is_an_optimizer_like_any_other(fixture):
    path, goldens = fixture("transformer_adamw")
    model = mstrain.Model.load(path)
    before = model.get_weights()
    assert model.learning_rate == pytest.approx(0.005)
    assert np.abs(model.gradients(goldens["x"][0], goldens["y"][0])["pos"]).max() > 0
    model.learning_rate = 0.0
    model.train_step(goldens["x"][0], goldens["y"][0])
    np.testing.assert_equal(model.get_weights(), before)
