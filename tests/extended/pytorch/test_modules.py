"""`Model.from_torch` on small modules."""

import copy
import random
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mstrain import Model, ModelError
from tests.extended.modules import Net, assert_close, integers, normal
from tests.extended.pytorch.judge import (
    assert_taken_over,
    assert_trains_alike,
    learned,
    shapes,
)

X = normal(4, 6)


def test_parameters_train_and_buffers_do_not_whatever_they_look_like():
    def forward(m, x):
        x = x * m.gain + m.noise
        gated = x * torch.sigmoid(m.beta * x)
        return m.frozen(gated.abs() ** m.power @ m.projection * m.linear)

    lookalikes = {"beta": torch.tensor(1.0), "power": torch.tensor(2.0), "gain": torch.tensor([0.0, 1, 1, 0, 1, 1])}
    module = Net(
        forward,
        **{name: nn.Parameter(values) for name, values in lookalikes.items()},
        linear=learned(5),
        unused=learned(3),
        noise=torch.randn(6),
        projection=torch.randn(6, 5),
        frozen=nn.Linear(5, 2).requires_grad_(False),
    )
    model = assert_taken_over(module, X)
    assert set(model.get_weights()) == {"beta", "power", "gain", "linear", "frozen.weight", "frozen.bias"}
    np.testing.assert_array_equal(model.get_weights()["frozen.weight"], module.frozen.weight)
    model.compile("sgd", "mse", trainable=["frozen.*"])
    assert set(model.trainable_names) == {"frozen.weight", "frozen.bias"}


def test_tied_weights_and_padding_rows():
    module = Net(
        lambda m, ids: m.out(m.words(ids) + m.kinds(ids % 3)),
        words=nn.Embedding(7, 4, padding_idx=2),
        kinds=nn.Embedding(3, 4, padding_idx=-1),
        out=nn.Linear(4, 7),
    )
    module.out.weight = module.words.weight
    model = assert_taken_over(module, integers(7, 4, 5))
    model.compile("sgd", "mse", trainable=["out.weight"])
    assert model.trainable_names == ("words.weight",)


@pytest.mark.parametrize("in_training_mode", [False, True])
def test_batch_norm_moves_as_in_pytorch(in_training_mode):
    layers = [nn.BatchNorm1d(6, momentum=0.3), nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 4)]
    module = nn.Sequential(*layers, nn.BatchNorm1d(4, track_running_stats=False), nn.BatchNorm1d(4, affine=False))
    module.train(in_training_mode)[2].eval()
    model, y = Model.from_torch(module, X[:2]), normal(4, 4, seed=1)
    assert_trains_alike(model, module, (X,))

    model.compile("sgd", "mse")
    model.train_step(X, y)
    (module if in_training_mode else module.train())(torch.tensor(X))
    moving = ["0", "6"] if in_training_mode else ["0", "2", "6"]
    assert set(model.statistic_names) == {f"{layer}.running_{part}" for layer in moving for part in ("mean", "var")}
    for name in model.statistic_names:
        assert_close(model.get_weights()[name], module.get_buffer(name), what=name)


def drop_path_of_timm(x, keep):
    return x * x.new_empty(x.shape[0], 1, 1).bernoulli_(keep).div_(keep)


def drop_path_of_transformers(x, keep):
    return x.div(keep) * (keep + torch.rand((x.shape[0], 1, 1))).floor_()


def test_every_kind_of_dropout_draws_masks_of_its_own_shape_and_rate():
    """With a gain of ones and a linear loss, the gradient is the mask."""

    def forward(m, x):
        ways = [m.plain, m.in_place, m.channels, lambda x: F.dropout(x, 0.4, training=False), m.off]
        for drop_path in (drop_path_of_timm, drop_path_of_transformers):
            ways.append(lambda x, drop_path=drop_path: drop_path(x, 0.6) if m.training else x)
        ways.append(lambda x: x * (torch.rand_like(x) > 0.2).float() / 0.8 if m.training else x)
        return torch.stack([way(x * gain) for way, gain in zip(ways, m.gains)], 1)

    layers = {"plain": nn.Dropout(0.1), "in_place": nn.Dropout(0.5, inplace=True), "channels": nn.Dropout1d(0.3)}
    module = Net(forward, **layers, off=nn.Dropout(0.9).eval(), gains=nn.Parameter(torch.ones(8, 400, 5, 4)))
    x = np.ones((400, 5, 4), np.float32)
    model = Model.from_torch(module, x)
    assert_close(model(x), np.ones((400, 8, 5, 4)))
    model.compile("sgd", lambda y_pred, y: 400 * y_pred.sum((1, 2, 3)))
    masks = model.gradients(x, np.zeros(400, np.float32))["gains"]
    shared_axes = [(), (), (2,), (), (), (1, 2), (1, 2), ()]
    for mask, rate, axes in zip(masks, [0.1, 0.5, 0.3, 0, 0, 0.4, 0.4, 0.2], shared_axes):
        assert_close(mask, (mask > 0.5) / (1 - rate))
        assert abs((mask < 0.5).mean() - rate) < 0.08
        assert [axis for axis in (1, 2) if not np.ptp(mask, axis).any()] == (list(axes) if rate else [1, 2])


def test_gradients_stop_where_pytorch_stops_them():
    def forward(m, x):
        hidden = m.first(x)
        with torch.no_grad():
            target = m.second(hidden).relu_() + m.second.weight.T[0]
        rounded = hidden + (hidden.round() - hidden).detach()
        gated = hidden * torch.sigmoid(hidden).data
        return m.second(rounded) * target + gated + checkpoint(m.second, hidden, use_reentrant=True)

    assert_taken_over(Net(forward, first=nn.Linear(6, 4), second=nn.Linear(4, 4)), X)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return (x > 0).to(x.dtype)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()) ** 2


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-10, 10)


def test_custom_functions_keep_their_gradients():
    spike = Spike.apply

    def forward(m, x):
        hidden = m.first(x)
        return Product.apply(spike(hidden) + Reversal.apply(hidden.tanh(), 0.5), m.weight)

    assert_taken_over(Net(forward, first=nn.Linear(6, 4), weight=learned(4, 3)), X)


def hooked(m, x):
    hidden = m.layer(x)
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: 2 * gradient)
    return hidden


def clamped_in_place(m, x):
    m.layer.weight.data.clamp_(-1, 1)
    return m.layer(x)


@pytest.mark.parametrize(
    ("forward", "layer", "message"),
    [
        (lambda m, x: ClippedGradient.apply(m.layer(x)), None, "custom autograd function ClippedGradient"),
        (hooked, None, "hook"),
        (clamped_in_place, None, "in place through .data"),
        (lambda m, x: m.layer(x) + np.random.rand(), None, "other results in each call"),
        (lambda m, x: m.layer(x if x.sum() > 0 else -x), None, r"depends on the data, at .*test_modules.py:\d+"),
        (lambda m, x: m.layer(x), nn.Linear(5, 2), "fails on the examples.*4x6 and 5x2"),
        (lambda m, x: m.layer(x), nn.LazyLinear(2), "'layer.weight' has no shape yet"),
        (lambda m, x: m.layer(x), nn.BatchNorm1d(6, momentum=None), "layer 'layer' .* momentum=None"),
        (lambda m, x: m.layer((x > 0).long()), nn.Embedding(2, 3, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda m, x: m.layer(x) / len(x), None, "differs from the module"),
        (lambda m, x: torch.cond(x.sum() > 0, m.layer, lambda x: -m.layer(x), (x,)), None, "choose with torch.where"),
        (lambda m, x: None, None, "returns no tensor"),
    ],
)
def test_refusals_name_the_cause(forward, layer, message, capfd):
    with pytest.raises(ModelError, match=message):
        Model.from_torch(Net(forward, layer=nn.Linear(6, 2) if layer is None else layer), X)
    assert capfd.readouterr() == ("", "")


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"module: expected a torch\.nn\.Module"):
        Model.from_torch(nn.Linear(6, 2).state_dict(), X)
    with pytest.raises(TypeError, match=r"do not fit forward\(input\)"):
        Model.from_torch(nn.Linear(6, 2), X, X)
    with pytest.raises(ValueError, match=r"outputs.*'output'"):
        Model.from_torch(nn.Linear(6, 2), X, outputs="logits")


def test_the_module_is_left_as_it_was(capfd):
    def forward(m, x):
        m.seen.append(x.shape)
        m.last = m.body(x.mul_(2))
        return m.last

    body = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3), nn.Dropout(0.5).eval()).to(torch.bfloat16)
    module, x = Net(forward, body=body), torch.tensor(X).to(torch.bfloat16)
    module.seen, module.lock = [], threading.Lock()
    tensors, values = module.state_dict(keep_vars=True), copy.deepcopy(module.state_dict())
    generators = torch.get_rng_state(), random.getstate()
    with torch.inference_mode():
        model = Model.from_torch(module, x)

    assert [layer.training for layer in module.modules()] == [True, True, True, True, False]
    assert module.seen == [] and not hasattr(module, "last") and not body._forward_hooks
    for name, tensor in module.state_dict(keep_vars=True).items():
        assert tensor is tensors[name] and tensor.dtype == values[name].dtype and torch.equal(tensor, values[name])
    assert all(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert torch.equal(x, torch.tensor(X).to(torch.bfloat16))
    assert capfd.readouterr() == ("", "")
    assert_close(model(X), body.float().eval()(torch.tensor(2 * X)))


def test_names_of_inputs_and_outputs():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 2)

        def forward(self, image, extras, double=False, *, offset=None):
            scores = self.layer(image + extras["depth"]) * (2 if double else 1) + offset
            return {"scores": scores, "box": namedtuple("Box", "low high")(scores, scores + 1), "loss": None}

    model = Model.from_torch(Detector(), X, {"depth": X.astype(np.float64)}, True, {"offset": torch.zeros(4, 2)})
    assert shapes(model.inputs) == {"image": ("batch", 6), "depth": ("batch", 6), "offset": ("batch", 2)}
    assert shapes(model.outputs) == dict.fromkeys(["scores", "box.low", "box.high"], ("batch", 2))
    assert {spec.dtype for spec in model.inputs} == {np.dtype(np.float32)}
