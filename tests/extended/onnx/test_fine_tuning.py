"""Published models fine-tune from plain ONNX files, with default roles, as they do in PyTorch. Takes minutes."""

import functools
import warnings

import jax
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from transformers.audio_utils import mel_filter_bank

from mstrain import Model
from tests.extended.modules import Net, in_torch, integers, normal

STEPS, RATE = 50, 1e-5
EXPORTS = {
    "torchscript": {"dynamo": False},
    "torchscript without folding": {"dynamo": False, "do_constant_folding": False},
    "dynamo": {"dynamo": True, "verbose": False},
}


def detr():
    """Class scores and boxes of the 100 queries, side by side."""

    def forward(m, pixels):
        found = m.detr(pixels)
        return torch.cat([found.logits, found.pred_boxes], -1)

    return Net(forward, detr=transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50"))


def detection_loss(scores, y, log_softmax):
    """Cross-entropy and L1, with each query matched to a given target."""
    classes = -(log_softmax(scores[..., :-4], -1) * y[..., :-4]).sum(-1)
    return (classes + 5 * abs(scores[..., -4:] - y[..., -4:]).mean(-1)).mean(-1)


def whisper(frames):
    """Whisper's own log-mel features in front of the network, which is cut to `frames` frames."""
    network = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    encoder = network.model.encoder
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[: frames // 2])
    network.config.max_source_positions = frames // 2
    basis = torch.fft.rfft(torch.eye(400)).T * torch.hann_window(400)
    bank = mel_filter_bank(201, 80, 0.0, 8000.0, 16000, norm="slaney", mel_scale="slaney")

    def forward(m, wave, tokens):
        real, imaginary = nn.functional.conv1d(wave[:, None], m.dft, stride=160, padding=200)[..., :-1].chunk(2, 1)
        levels = (m.mel @ (real**2 + imaginary**2)).clamp(min=1e-10).log10()
        features = (torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8) + 4) / 4
        mask = torch.ones_like(tokens)
        return m.whisper(features, decoder_input_ids=tokens, decoder_attention_mask=mask, use_cache=False).logits

    return Net(
        forward, whisper=network, dft=torch.cat([basis.real, basis.imag])[:, None], mel=torch.tensor(bank.T).float()
    )


def detection_batch(seed):
    boxes = np.random.default_rng(seed).uniform(size=(1, 100, 4))
    targets = np.concatenate([np.eye(92)[integers(92, 1, 100, seed=seed)], boxes], -1)
    return (normal(1, 3, 128, 128, seed=seed),), targets.astype(np.float32)


def speech_batch(seed):
    pitches = np.random.default_rng(seed).uniform(100, 3000, (2, 1))
    waves = 0.1 * np.sin(2 * np.pi * pitches * np.arange(32000) / 16000) + 0.01 * normal(2, 32000, seed=seed)
    tokens = integers(50000, 2, 9, seed=seed)
    return (waves.astype(np.float32), tokens[:, :-1]), tokens[:, 1:]


def token_loss(logits, labels):
    return nn.functional.cross_entropy(logits.transpose(1, 2), labels)


# The module, its batches, its loss in PyTorch, and its loss here.
TASKS = {
    "detr": (
        detr,
        detection_batch,
        functools.partial(detection_loss, log_softmax=torch.log_softmax),
        functools.partial(detection_loss, log_softmax=jax.nn.log_softmax),
    ),
    "whisper": (functools.partial(whisper, 200), speech_batch, token_loss, "cross_entropy"),
}


@functools.cache
def losses_in_torch(task):
    build, batch, loss, _ = TASKS[task]
    module = build().eval()
    optimizer = torch.optim.Adam([parameter for parameter in module.parameters() if parameter.requires_grad], RATE)
    losses = []
    for x, y in (batch(step % 5) for step in range(STEPS)):
        optimizer.zero_grad()
        value = loss(in_torch(module, *x), torch.as_tensor(y)).mean()
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses


@pytest.mark.parametrize(
    ("task", "export", "close_steps"),
    [
        ("detr", "dynamo", 1),
        ("detr", "torchscript", 1),
        ("whisper", "dynamo", 20),
        ("whisper", "torchscript without folding", 20),
        # Folding splits the embedding from the output layer, to which it was tied.
        ("whisper", "torchscript", 1),
    ],
)
def test_losses_follow_pytorch(task, export, close_steps, tmp_path):
    build, batch, _, loss = TASKS[task]
    with warnings.catch_warnings(action="ignore"):
        expected = losses_in_torch(task)
        examples = tuple(map(torch.as_tensor, batch(0)[0]))
        torch.onnx.export(build().eval(), examples, path := tmp_path / "model.onnx", **EXPORTS[export])
    model = Model.load(path)
    model.compile("adam", loss, learning_rate=RATE)
    losses = [model.train_step(*batch(step % 5)) for step in range(STEPS)]
    print(f"largest relative difference: {np.abs(np.divide(losses, expected) - 1).max():.1e}")
    np.testing.assert_allclose(losses[:close_steps], expected[:close_steps], rtol=1e-3)
    # Runs drift apart: with its images moved by one rounding step, PyTorch's own DETR is 1% off within 20 steps.
    np.testing.assert_allclose(losses, expected, rtol=5e-2)
    assert np.mean(losses[-5:]) < 0.7 * np.mean(losses[:5])
