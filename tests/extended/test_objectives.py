"""Objectives against the same recipes in PyTorch."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mstrain import Model, Objective
from mstrain.callbacks import Callback

STEPS, BATCH, RATE = 5, 6, 0.05


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def images(seed=0):
    return normal(STEPS * BATCH, 2, 6, 6, seed=seed)


def convolutional(width=4):
    return nn.Sequential(
        nn.Conv2d(2, width, 3, bias=False), nn.BatchNorm2d(width), nn.Tanh(), nn.Flatten(), nn.Linear(16 * width, 5)
    )


def teacher():
    torch.manual_seed(1)
    module = nn.Sequential(convolutional(8), nn.Dropout(0.5))
    module(torch.from_numpy(3 * images() + 1))
    return module


def unit(z):
    return z / jnp.linalg.norm(z, axis=1, keepdims=True)


def distil(net, batch, other):
    x, y = batch
    logits = net(x)
    soft = optax.losses.kl_divergence(jax.nn.log_softmax(logits / 2), jax.nn.softmax(net.call(other, x) / 2))
    return 4 * soft + optax.softmax_cross_entropy_with_integer_labels(logits, y)


def distil_in_torch(module, batch, other, reference):
    x, y = batch
    logits = module(x)
    soft = F.kl_div((logits / 2).log_softmax(1), (other(x) / 2).softmax(1), reduction="batchmean")
    return 4 * soft + F.cross_entropy(logits, y)


def contrast(net, batch, other):
    scores = 5 * unit(net(batch[0])) @ unit(net(batch[1])).T
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(scores)))


def contrast_in_torch(module, batch, other, reference):
    scores = 5 * F.normalize(module(batch[0])) @ F.normalize(module(batch[1])).T
    return F.cross_entropy(scores, torch.arange(len(scores)))


def triplet(net, batch, other):
    anchor, near, far = map(net, batch)
    return jax.nn.relu(jnp.linalg.norm(anchor - near, axis=1) - jnp.linalg.norm(anchor - far, axis=1) + 1).mean()


def triplet_in_torch(module, batch, other, reference):
    return F.triplet_margin_loss(*map(module, batch), eps=0)


def prefer(net, batch, other):
    def gain(x):
        return (jax.nn.log_softmax(net(x)) - jax.nn.log_softmax(net.reference(x)))[:, 0]

    return -jax.nn.log_sigmoid(gain(batch[0]) - gain(batch[1]))


def prefer_in_torch(module, batch, other, reference):
    def gain(x):
        return (module(x).log_softmax(1) - reference(x).log_softmax(1))[:, 0]

    return -F.logsigmoid(gain(batch[0]) - gain(batch[1])).mean()


def autoencoder():
    return nn.Sequential(
        nn.Conv2d(2, 3, 2, 2, bias=False), nn.BatchNorm2d(3), nn.Tanh(), nn.ConvTranspose2d(3, 2, 2, 2)
    )


def reconstruct(net, x, other):
    """The second pass and the teacher both hand gradients back through their inputs."""
    once = net(x[..., ::-1])
    perceived = jnp.square(net.call(other, once) - net.call(other, x)).mean(1)
    return jnp.square(net(once) - x).mean((1, 2, 3)) + perceived


def reconstruct_in_torch(module, x, other, reference):
    once = module(x.flip(-1))
    return F.mse_loss(other(once), other(x)) + F.mse_loss(module(once), x)


class Recipe(NamedTuple):
    module: Callable[[], nn.Module]
    data: Any
    ours: Callable[..., Any]
    theirs: Callable[..., Any]

    def model(self, module):
        other, model = (Model.from_torch(each, images()[:2]) for each in (teacher(), module))
        model.compile("momentum", Objective(lambda net, batch: self.ours(net, batch, other)), learning_rate=RATE)
        return model


RECIPES = {
    "distillation": Recipe(convolutional, (images(), np.arange(STEPS * BATCH) % 5), distil, distil_in_torch),
    "contrastive": Recipe(convolutional, (images(), images(1)), contrast, contrast_in_torch),
    "triplet": Recipe(convolutional, (images(), images(1), images(2)), triplet, triplet_in_torch),
    "preference": Recipe(convolutional, (images(), images(1)), prefer, prefer_in_torch),
    "autoencoder": Recipe(autoencoder, images(), reconstruct, reconstruct_in_torch),
}


@pytest.mark.parametrize("name", RECIPES)
def test_five_steps_match_pytorch(name):
    recipe = RECIPES[name]
    torch.manual_seed(0)
    module = recipe.module()
    model = recipe.model(module)
    history = model.fit(recipe.data, batch_size=BATCH, shuffle=False, verbose=False)

    module, other = module.double(), teacher().double().eval()
    reference, losses = copy.deepcopy(module).eval(), []
    optimizer = torch.optim.SGD(module.parameters(), RATE, momentum=0.9)
    data = jax.tree.map(lambda x: torch.from_numpy(x.astype(float) if x.ndim > 1 else x), recipe.data)
    for start in range(0, STEPS * BATCH, BATCH):
        optimizer.zero_grad()
        loss = recipe.theirs(module, jax.tree.map(lambda x, at=start: x[at : at + BATCH], data), other, reference)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert history["loss"] == pytest.approx([np.mean(losses)], rel=1e-4)
    for key, weight in model.get_weights().items():
        expected = module.state_dict()[key].numpy()
        np.testing.assert_allclose(weight, expected, atol=1e-4 * np.abs(expected).max(), err_msg=key)


class Interrupt(Callback):
    def on_train_step_end(self, run):
        if (run.epoch, run.step) == (1, 2):
            raise KeyboardInterrupt


@pytest.mark.parametrize("name", RECIPES)
def test_resume_is_exact_with_dropout(name, tmp_path):
    recipe = RECIPES[name]
    torch.manual_seed(0)
    module = nn.Sequential(nn.Dropout(0.2), recipe.module())
    whole = recipe.model(module)
    stopped, resumed = copy.deepcopy(whole), copy.deepcopy(whole)
    options = {"epochs": 2, "batch_size": BATCH, "verbose": False}
    expected = whole.fit(recipe.data, **options)
    options |= {"checkpoint": tmp_path, "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(recipe.data, callbacks=[Interrupt()], **options)
    assert resumed.fit(recipe.data, **options)["loss"] == expected["loss"]
    np.testing.assert_equal(resumed.get_weights(), whole.get_weights())
