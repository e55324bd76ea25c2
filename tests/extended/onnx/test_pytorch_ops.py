"""What PyTorch's two exporters make of single layers and of scripted control flow."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mstrain import Model
from tests.extended.architectures import export_module
from tests.formats.onnx.files import assert_near, normal, run_onnxruntime


class Through(nn.Module):
    """A convolution, whose gradient has to come through `function`."""

    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 4, 1), function

    def forward(self, x):
        return self.function(self.conv(x))


def assigned(x):
    y = x.clone()
    y[:, 1:3, ::2] = x[:, :2, ::2] * 2
    y[y < 0] = 0.1
    return y


def resized(x):
    modes = [{"mode": "bicubic"}, {"mode": "bilinear"}, {"mode": "bicubic", "align_corners": True}, {"mode": "nearest"}]
    return sum(F.interpolate(x, size=(9, 4), **mode) for mode in modes)


def volumes():
    layers = (
        nn.Conv3d(1, 2, 2),
        nn.ConvTranspose3d(2, 2, 3, 2, 1, 1),
        nn.InstanceNorm3d(2),
        nn.AvgPool3d(2, ceil_mode=True),
    )
    return nn.Sequential(nn.Unflatten(1, (1, 4)), *layers, nn.Upsample(scale_factor=1.5, mode="trilinear"))


def encoder():
    return nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True))


class Cloning(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return (x @ self.table.clone()).tanh() @ self.table[:] @ self.table


FUNCTIONS = {
    "clones": Cloning,
    "activations": lambda: (
        lambda x: F.mish(x) + F.celu(x) + F.softplus(x) + F.logsigmoid(x) + F.hardtanh(x) + F.selu(x)
    ),
    "assignment": lambda: assigned,
    "resize": lambda: resized,
    "volumes": volumes,
    "encoder": encoder,
    "norms": lambda: nn.Sequential(
        nn.GroupNorm(2, 4), nn.LocalResponseNorm(3), nn.LayerNorm(6, elementwise_affine=False)
    ),
    "shuffles": lambda: lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).roll(1, 2).flip(3), 3).repeat(1, 2, 1, 1),
    "statistics": lambda: (
        lambda x: x.std(1) + x.logsumexp(1) + F.normalize(x).amax(1) + x.cumsum(2).topk(2, 1)[0].prod(1)
    ),
    "products": lambda: lambda x: torch.einsum("bchw,bdhw->bcd", x, x.tril()).masked_fill(torch.eye(4).bool(), 0),
    "windows": lambda: lambda x: F.fold(F.unfold(F.pad(x, (1, 1, 1, 1), "circular"), 3), 8, 3),
    "warp": lambda: lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False),
    "spectrum": lambda: (
        lambda x: torch.stft(x.flatten(1), 16, 8, window=torch.hann_window(16), return_complex=False).square().sum(-1)
    ),
    "pieces": lambda: lambda x: torch.stack(x.unbind(1)[::-1], 2).gather(1, x.argmax(2, True).transpose(1, 2)),
}


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(6, 6)

    def forward(self, x):
        h, states = x[:, 0], []
        for step in range(x.size(1)):
            h = torch.tanh(self.cell(h) + x[:, step])
            if step % 2 == 0:
                h = h * 2
            states.append(h)
        rounds = 0
        while rounds < 3:
            h, rounds = self.cell(h), rounds + 1
        return torch.stack(states, 1) + h.unsqueeze(1)


def check(module, path, **options):
    x = normal(3, 3, 6, 6)
    model = Model.load(export_module(module.eval(), (x[:2],), path, **options))
    y = module(torch.from_numpy(x))
    assert_near(model(x), y.detach().numpy())
    targets = normal(*y.shape)
    F.mse_loss(y, torch.from_numpy(targets)).backward()
    model.compile("sgd", "mse")
    gradients = model.gradients(x, targets)
    expected = {name: parameter.grad.numpy() for name, parameter in module.named_parameters()}
    assert gradients.keys() == expected.keys()
    largest = max(np.abs(gradient).max() for gradient in expected.values())
    for name, gradient in expected.items():
        np.testing.assert_allclose(gradients[name], gradient, rtol=0, atol=1e-4 * largest, err_msg=name)
    model.export(path)
    assert_near(run_onnxruntime(path, x)[0], y.detach().numpy())


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_layers(name, dynamo, tmp_path):
    torch.manual_seed(0)
    check(Through(FUNCTIONS[name]()), tmp_path / "m.onnx", dynamo=dynamo)


@pytest.mark.parametrize("opset", [9, 11, 13])
def test_old_opsets(opset, tmp_path):
    torch.manual_seed(0)
    layers = nn.LayerNorm(6), nn.GELU(), nn.Upsample(scale_factor=2), nn.ReLU6(), nn.Softmax(1), nn.Linear(12, 3)
    check(Through(nn.Sequential(*layers)), tmp_path / "m.onnx", opset=opset)


def test_scripted_loops(tmp_path):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.script(Through(Stepper()))
    check(module, tmp_path / "m.onnx")


@pytest.mark.parametrize("causal", [False, True])
def test_ops_that_onnx_defines_by_functions(causal, tmp_path):
    def attend(x):
        return F.scaled_dot_product_attention(
            F.rms_norm(x, (6,)), x[:, :2], x[:, 2:], is_causal=causal, enable_gqa=True
        )

    torch.manual_seed(0)
    check(Through(attend), tmp_path / "m.onnx", dynamo=True, opset=23)
