import numpy as np
import onnx
import pytest
import torch

from mstrain import Model
from tests.extended.architectures import ARCHITECTURES, build, example, export
from tests.formats.onnx.files import assert_near, run_onnxruntime

pytestmark = [
    pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"]),
    pytest.mark.parametrize("name", ARCHITECTURES),
]


def outputs_of(name, arrays):
    with torch.no_grad():
        return build(name)(*map(torch.from_numpy, arrays)).numpy()


def gradients_of(name, arrays, targets, dtype):
    module = build(name).to(dtype).train()
    *inputs, y = (t.to(dtype) if t.is_floating_point() else t for t in map(torch.from_numpy, (*arrays, targets)))
    torch.nn.functional.mse_loss(module(*inputs), y).backward()
    return {key: parameter.grad.numpy() for key, parameter in module.named_parameters()}


def test_unfolded_export_has_pytorchs_outputs_and_gradients(name, dynamo, tmp_path):
    model = Model.load(export(name, tmp_path / "in.onnx", dynamo=dynamo))
    arrays = example(name, 3)
    expected = outputs_of(name, arrays)
    assert_near(model(*arrays), expected)

    targets = np.random.default_rng(0).normal(size=expected.shape).astype(np.float32)
    model.compile("sgd", "mse")
    found = model.gradients(arrays, targets)
    exact, rounded = (gradients_of(name, arrays, targets, dtype) for dtype in (torch.float64, torch.float32))
    assert found.keys() == exact.keys()
    # A gradient that is zero in theory, such as that of a bias before BatchNorm, is rounding noise in float32.
    noise = 1e-6 * max(np.abs(gradient).max() for gradient in exact.values())
    for key, gradient in exact.items():
        allowed = max(1e-4 * np.abs(gradient).max(), 3 * np.abs(rounded[key] - gradient).max(), noise)
        assert np.abs(found[key] - gradient).max() <= allowed, key


def test_default_export_at_batch_one_predicts_trains_and_leaves_again(name, dynamo, tmp_path):
    model = Model.load(export(name, tmp_path / "in.onnx", dynamo=dynamo, fold=True, dynamic=False))
    arrays = example(name, 3)
    expected = outputs_of(name, arrays)
    assert_near(model(*arrays), expected)

    model.compile("adam", "mse")
    losses = [model.train_step(arrays, expected + 1) for _ in range(4)]
    assert losses[-1] < losses[0]

    model.export(tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    trained = model(*arrays)
    assert_near(run_onnxruntime(tmp_path / "out.onnx", *arrays)[0], trained)
    assert_near(run_onnxruntime(tmp_path / "out.onnx", *(array[:1] for array in arrays))[0], trained[:1])
    assert Model.load(tmp_path / "out.onnx").get_weights().keys() == model.get_weights().keys()
