"""A model from PyTorch trains the same after an export, and the export predicts the same in its runtime."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mstrain import Model
from tests.extended.modules import Net, assert_close, integers, normal
from tests.extended.ms.conftest import wheel  # noqa: F401
from tests.extended.pytorch.judge import assert_exports_train_alike, call
from tests.formats.onnx.files import run_onnxruntime


def image_network():
    def forward(m, x):
        x = m.fixed(m.stem(x))
        branch = m.channels(m.branch(x))
        if m.training:
            branch = branch * x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.8).div_(0.8)
        pooled = (x + m.layer_scale * m.groups(branch)).mean((2, 3))
        return m.head(m.dropout(pooled)) * m.temperature.exp() + pooled.detach() @ m.projection

    module = Net(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, momentum=0.3), nn.ReLU()),
        fixed=nn.Sequential(nn.Conv2d(4, 4, 1).requires_grad_(False), nn.BatchNorm2d(4).eval()),
        branch=nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3, padding=1)),
        channels=nn.Dropout2d(0.25),
        groups=nn.GroupNorm(2, 4),
        layer_scale=nn.Parameter(torch.rand(4, 1, 1)),
        dropout=nn.Dropout(0.1),
        head=nn.Linear(4, 3),
        temperature=nn.Parameter(torch.tensor(0.0)),
        projection=torch.randn(4, 3),
    )
    return module, normal(4, 3, 7, 6)


def text_network():
    def forward(m, ids):
        x = m.dropout(m.words(ids) + m.positions.weight[: ids.shape[1]])
        x = m.layer(m.rnn(m.conv(x.transpose(1, 2)).transpose(1, 2))[0])
        return F.linear(x, m.words.weight, m.bias.detach() * m.bias)

    module = Net(
        forward,
        words=nn.Embedding(9, 8, padding_idx=1),
        positions=nn.Embedding(16, 8),
        dropout=nn.Dropout(0.15),
        conv=nn.Conv1d(8, 8, 3, padding=1),
        rnn=nn.LSTM(8, 8, batch_first=True),
        layer=nn.TransformerEncoderLayer(8, 2, 12, dropout=0.2, batch_first=True),
        bias=nn.Parameter(torch.randn(9)),
    )
    return module, integers(9, 4, 5)


@functools.cache
def taken_over(build):
    torch.manual_seed(0)
    module, x = build()
    return Model.from_torch(module, x[:1]), module, x


pytestmark = [
    pytest.mark.parametrize("build", [image_network, text_network]),
    pytest.mark.filterwarnings("ignore:.*in the file"),
]


@pytest.mark.parametrize("suffixes", [[".onnx"], [".onnx", ".ms", ".ms"]], ids=" to ".join)
def test_reloaded_exports_train_the_same(build, suffixes, tmp_path):
    model, module, x = taken_over(build)
    assert_exports_train_alike(model, module, (x,), [tmp_path / f"{i}{suffix}" for i, suffix in enumerate(suffixes)])


def test_onnx_runtime_runs_the_export(build, tmp_path):
    model, module, x = taken_over(build)
    model.export(tmp_path / "model.onnx")
    assert_close(run_onnxruntime(tmp_path / "model.onnx", x)[0], call(module, (x,), evaluating=True)[0], 1e-4)


def test_lite_runs_the_export(build, wheel, tmp_path):  # noqa: F811
    model, module, x = taken_over(build)
    model.export(tmp_path / "model.ms")
    found = wheel.predict(tmp_path / "model.ms", x.transpose(0, 2, 3, 1) if x.ndim == 4 else x.astype(np.int32))
    expected = call(module, (x,), evaluating=True)[0].detach().numpy()
    # The wheel's LayerNorm scales each row by a factor that is off by up to about 1.5e-4, however exact its input.
    # GroupNorm, which takes a reciprocal root too, gets the same allowance.
    norms = sum(isinstance(layer, nn.LayerNorm | nn.GroupNorm) for layer in module.modules())
    np.testing.assert_allclose(found[0], expected, rtol=0, atol=(1e-4 + 1.5e-4 * norms) * np.abs(expected).max())
