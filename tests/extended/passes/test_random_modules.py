"""Random networks, exported at one batch size and used at another, against PyTorch and ONNX Runtime."""

import numpy as np
import pytest

from mstrain import LoRA, Model
from tests.formats.onnx.files import assert_near, run_onnxruntime

torch = pytest.importorskip("torch")

from tests.extended.architectures import export_module  # noqa: E402
from tests.extended.passes.random_modules import RandomModule  # noqa: E402

DEPTH, EXAMPLES = 8, 5


def torch_gradients(seed, x, y, moving, dtype):
    """The gradients of the squared error. A BatchNorm with a weight in `moving` uses the batch's statistics."""
    module = RandomModule(seed, DEPTH).to(dtype).eval()
    for name, layer in module.named_modules():
        if hasattr(layer, "running_mean"):
            layer.train(f"{name}.weight" in moving or f"{name}.bias" in moving)
    torch.nn.functional.mse_loss(module(torch.tensor(x).to(dtype)), torch.tensor(y).to(dtype)).backward()
    return {name: weight.grad.numpy() for name, weight in module.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("seed", range(16))
def test_predictions_gradients_and_adapters(seed, tmp_path):
    module, rng = RandomModule(seed, DEPTH).eval(), np.random.default_rng(seed)
    x = rng.normal(size=(EXAMPLES, *module.shape)).astype(np.float32)
    model = Model.load(export_module(module, [x[: 1 + seed % 3]], tmp_path / "model.onnx", dynamic=False))
    expected = module(torch.tensor(x)).detach().numpy()
    assert_near(model(x), expected, 1e-4)

    y = rng.normal(size=expected.shape).astype(np.float32)
    trainable = list(model.get_weights().keys() & dict(module.named_parameters()))
    trainable = sorted(trainable)[:: 1 + seed % 2]
    model.compile("sgd", "mse", trainable=trainable)
    exact, rounded = (torch_gradients(seed, x, y, trainable, dtype) for dtype in (torch.float64, torch.float32))
    largest = max(np.abs(gradient).max() for gradient in exact.values())
    for name, gradient in model.gradients(x, y).items():
        allowed = max(1e-4 * largest, 3 * np.abs(rounded[name] - exact[name]).max())
        assert np.abs(gradient - exact[name]).max() <= allowed, name

    model.compile("adam", "mse", learning_rate=0.05, lora=LoRA(rank=2, alpha=4))
    model.fit(x, y, epochs=2, verbose=False)
    model.export(tmp_path / "adapted.onnx")
    assert_near(run_onnxruntime(tmp_path / "adapted.onnx", x)[0], model(x), 1e-4)
