"""PyTorch's random numbers, by way of both exporters and of `from_torch`."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from mstrain import Model
from tests.extended.modules import Net, assert_close, in_torch, load, normal
from tests.session.training.test_random import assert_follows

X = normal(4096, 4)
ROUTES = {
    "TorchScript": lambda module: load(module, X[:2]),
    "dynamo": lambda module: load(module, X[:2], dynamo=True),
    "from_torch": lambda module: Model.from_torch(module, X[:2]),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_module_that_always_draws(route):
    def forward(m, x):
        mean = m.mean(x)
        noise = torch.randn_like(mean), torch.randn(x.shape[0], 3), torch.rand_like(mean), torch.rand(x.shape[0], 3)
        return mean + noise[0] * m.spread, *noise, torch.bernoulli(mean * 0 + 0.25)

    module = Net(forward, mean=nn.Linear(4, 3), spread=nn.Parameter(torch.full((3,), 0.5)))
    model, means = route(module), in_torch(module.mean, X).detach().numpy()
    sample, *noise, ones = model(X)
    assert_close(sample, means + 0.5 * noise[0])
    for drawn, distribution in zip(noise, [stats.norm()] * 2 + [stats.uniform()] * 2):
        assert_follows(drawn, distribution)
    assert ones.mean() == pytest.approx(0.25, abs=0.02)
    # The expected loss is the mean of the spread's squares.
    model.compile("sgd", {model.outputs[0].name: "mse"})
    assert model.gradients(X, means)["spread"] == pytest.approx(np.full(3, 2 * 0.5 / 3), rel=0.1)


def test_noise_of_training_alone_is_its_mean_elsewhere_and_travels_with_exports(tmp_path):
    ways = {
        lambda x: torch.randn_like(x): stats.norm(),
        lambda x: torch.distributions.Normal(x * 0, 2.0, validate_args=False).rsample(): stats.norm(0, 2),
        lambda x: torch.rand(x.shape) - 0.5: stats.uniform(-0.5, 1),
        lambda x: torch.empty_like(x).uniform_(-2, 2): stats.uniform(-2, 4),
    }

    def forward(m, x):
        return torch.stack([x + way(x) if m.training else x for way in ways]).mul(m.gains).sum(0)

    source = Model.from_torch(Net(forward, gains=nn.Parameter(torch.ones(4, 1, 1))), X[:2])
    models = [source]
    for name in ("m.onnx", "m.ms"):
        source.export(tmp_path / name)
        models.append(Model.load(tmp_path / name))
    for model in models:
        assert_close(model(X), 4 * X)
        model.compile("sgd", "mse")
        assert model.evaluate(X, 4 * X, batch_size=4096, verbose=False)["loss"] < 1e-9
        # The gradient of a gain is twice the variance of its noise.
        variances = model.gradients(X * 0, X * 0)["gains"].ravel() / 2
        assert variances == pytest.approx([each.var() for each in ways.values()], rel=0.1, abs=0.03)


def test_stochastic_depth_that_was_exported_in_training_mode_draws():
    def forward(m, x):
        """As torchvision and timm spell it."""
        return x * m.gain * torch.empty(x.shape[0], 1).bernoulli_(0.75).div_(0.75)

    module = Net(forward, gain=nn.Parameter(torch.ones(4)))
    for route in ROUTES.values():
        kept = route(module)(np.ones_like(X))
        assert_close(kept, (kept[:, :1] > 0).repeat(4, 1) / 0.75)
        assert (kept > 0).mean() == pytest.approx(0.75, abs=0.03)
