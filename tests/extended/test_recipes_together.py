"""Objectives, lists, loaders, carried states and averaging in combination, against PyTorch."""

import copy

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import soundfile
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from mstrain import Model, Objective, Optimizer
from mstrain.data import AudioFiles, Windows
from tests.extended.modules import integers, normal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
QUIET = {"verbose": False}


def assert_same_weights(model, module):
    weights = model.get_weights()
    for name, expected in module.named_parameters():
        np.testing.assert_allclose(weights[name], expected.detach(), atol=1e-5, err_msg=name)


def descend(module, loss):
    loss.backward()
    torch.optim.SGD(module.parameters(), 0.5).step()


class Encoder(nn.Module):
    def __init__(self, is_real):
        super().__init__()
        self.embed, self.head, self.is_real = nn.Embedding(10, 8), nn.Linear(8, 4), is_real

    def forward(self, ids, mask=None):
        x = self.embed(ids)
        scores = (x @ x.transpose(1, 2)).masked_fill(~self.is_real(ids, mask)[:, None], -1e9)
        return self.head((scores.softmax(-1) @ x)[:, 0])


def contrast(net, batch):
    left, right = map(net, batch)
    return optax.softmax_cross_entropy_with_integer_labels(left @ right.T, jnp.arange(len(left)))


MASKS = {
    "ones": (lambda ids, mask: mask != 0, lambda ids: [np.ones_like(ids)]),
    "true at padding": (lambda ids, mask: ~mask, lambda ids: [np.zeros_like(ids, bool)]),
    "pad id": (lambda ids, mask: ids != 1, lambda ids: []),
}


@pytest.mark.parametrize(("kind", "is_given"), [*((kind, False) for kind in MASKS), ("true at padding", True)])
def test_pairs_of_texts_of_different_lengths(kind, is_given):
    is_real, masks = MASKS[kind]
    sides = [
        [2 + integers(8, length, seed=seed) for seed, length in enumerate(lengths)]
        for lengths in ([9, 3, 14, 6], [5, 5, 5, 5] if kind == "ones" else [2, 7, 5, 4])
    ]
    module, example = Encoder(is_real), sides[0][0][None]
    model = Model.from_torch(module, example, *masks(example))
    model.compile("sgd", Objective(contrast), learning_rate=0.5)
    model.fit(tuple((side, [masks(ids)[0] for ids in side]) if is_given else side for side in sides), **QUIET)
    left, right = (
        torch.cat([module(*map(torch.from_numpy, (ids[None], *masks(ids[None])))) for ids in side]) for side in sides
    )
    descend(module, F.cross_entropy(left @ right.T, torch.arange(4)))
    assert_same_weights(model, module)


def test_a_batch_whose_texts_have_one_length_gets_its_masks_too():
    left, right = [[2, 3], [4, 5]], [np.array([6, 7, 8]), np.array([9, 2, 3])]
    model = Model.from_torch(Encoder(MASKS["ones"][0]), np.array(left), np.ones((2, 2), np.int64))
    model.compile("sgd", Objective(contrast))
    expected = model.evaluate((left, right), **QUIET)["loss"]
    assert model.evaluate([(left, right)], **QUIET)["loss"] == pytest.approx(expected)
    assert model.train_step((left, right)) == pytest.approx(expected)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(3, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


FRAMES = [normal(length, 3, seed=length) for length in (9, 3, 14, 6)]


def test_an_objective_and_its_metrics_leave_padded_labels_out():
    module, tags = Tagger(), [integers(3, len(frames), seed=1) for frames in FRAMES]
    model = Model.from_torch(module, FRAMES[0][None])
    tag = Objective(lambda net, batch: optax.softmax_cross_entropy_with_integer_labels(net(batch[0]), batch[1]))
    model.compile("sgd", tag, learning_rate=0.5, metrics=["accuracy", "auc"])
    history = model.fit(FRAMES, tags, **QUIET)
    scores, y = torch.cat([module(torch.from_numpy(x)) for x in FRAMES]), torch.from_numpy(np.concatenate(tags)).long()
    assert history["accuracy"][0] == pytest.approx((scores.argmax(1) == y).float().mean().item())
    descend(module, F.cross_entropy(scores, y))
    assert_same_weights(model, module)


def test_an_autoencoder_leaves_padded_positions_out():
    module = Tagger()
    model = Model.from_torch(module, FRAMES[0][None])
    model.compile("sgd", Objective(lambda net, x: (net(x) - x) ** 2), learning_rate=0.5)
    model.fit(FRAMES, **QUIET)
    descend(module, torch.cat([module(x) - x for x in map(torch.from_numpy, FRAMES)]).square().mean())
    assert_same_weights(model, module)


class Forecaster(Tagger):
    def forward(self, x, state):
        features, state = self.rnn(x, state)
        return {"forecast": self.head(features), "next_state": state}


def test_windows_carry_a_state_along_the_series_with_averaged_weights():
    module, series = Forecaster(), normal(65, 3)
    model = Model.from_torch(module, normal(4, 5, 3), np.zeros((1, 4, 8), np.float32))
    model.compile(Optimizer("adam", ema=0.5), "mse", learning_rate=0.05, carry={"state": "next_state"})
    with pytest.raises(ValueError, match="Give stride=5"):
        model.fit(Windows(series, 5, horizon=5), **QUIET)
    windows = Windows(series, 5, stride=5, horizon=5)
    with pytest.raises(ValueError, match="from one series to the next"):
        model.fit(windows + windows, **QUIET)
    model.fit(windows, batch_size=4, **QUIET)

    average, state = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.5)), torch.zeros(1, 4, 8)
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    x, y = (torch.from_numpy(rows).reshape(4, 3, 5, 3) for rows in (series[:-5], series[5:]))
    for step in range(3):
        optimizer.zero_grad()
        forecast, state = module(x[:, step], state.detach()).values()
        F.mse_loss(forecast, y[:, step]).backward()
        optimizer.step()
        average.update_parameters(module)
    assert_same_weights(model, average.module)


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 2)

    def forward(self, x, mask):
        mask = mask[..., None].float()
        return (self.head(x.abs()[..., None]) * mask).sum(1) / mask.sum(1)


def test_clips_of_one_length_get_their_mask(tmp_path):
    clips = [np.tanh(normal(length, seed=length)) for length in (50, 120, 80)]
    paths = [tmp_path / f"{len(clip)}.wav" for clip in clips]
    for path, clip in zip(paths, clips):
        soundfile.write(path, clip, 16000, "FLOAT")
    module = Listener()
    model = Model.from_torch(module, normal(2, 30), np.ones((2, 30), np.int64))
    data = AudioFiles(paths[:2], [0, 1], length=150) + AudioFiles(paths[2:], [1], length=150)
    expected = torch.cat([module(torch.from_numpy(clip)[None], torch.ones(1, len(clip))) for clip in clips])
    np.testing.assert_allclose(model.predict(data), expected.detach(), atol=1e-5)
    model.compile("sgd", "cross_entropy", learning_rate=0.5)
    model.fit(data, **QUIET)
    descend(module, F.cross_entropy(expected, torch.tensor([0, 1, 1])))
    assert_same_weights(model, module)


def test_averaged_weights_beside_the_reference_and_a_mean_teacher():
    module, x = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)), normal(8, 6)
    model, reference = Model.from_torch(module, x), copy.deepcopy(module).requires_grad_(False)
    objective = Objective(lambda net, x: (net(x) - net.reference(x) - 1) ** 2 + (net(x) - net.call(model, x)) ** 2)
    model.compile(Optimizer("adamw", ema=0.5, clip_norm=0.1), objective, learning_rate=0.05)
    model.fit(x, epochs=5, **QUIET)

    average = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.5)).requires_grad_(False)
    optimizer, x = torch.optim.AdamW(module.parameters(), 0.05), torch.from_numpy(x)
    for _ in range(5):
        optimizer.zero_grad()
        ((module(x) - reference(x) - 1) ** 2 + (module(x) - average(x)) ** 2).mean().backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        optimizer.step()
        average.update_parameters(module)
    assert_same_weights(model, average.module)
