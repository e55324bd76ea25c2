"""Losses and their options, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mstrain import Loss
from tests.extended.modules import Net, assert_close, assert_same_gradients, in_torch, integers, load, normal

IMAGES, TOKENS = 2 * normal(3, 4, 5, 5), 2 * normal(3, 7, 4)
PIXELS, WORDS = integers(5, 3, 5, 5), integers(5, 3, 7)
SHARES = np.random.default_rng(0).dirichlet(np.ones(5), (3, 5, 5)).transpose(0, 3, 1, 2).astype(np.float32)
TRANSCRIPTS = np.array([[1, 1, 2, 4], [3, -100, -100, -100], [-100] * 4])


def segmenter(after=lambda z: z, classes=5):
    return Net(lambda m, x: after(m.conv(x)), conv=nn.Conv2d(4, classes, 1))


def tagger(after=lambda z: z):
    return Net(lambda m, x: after(m.dense(x)), dense=nn.Linear(4, 5))


def dice(p, y):
    return (1 - (2 * (p * y).sum((2, 3)) + 1e-5) / ((p + y).sum((2, 3)) + 1e-5)).mean()


def dice_of_classes(p, y):
    counted = (y != 255)[:, None]
    return dice(p * counted, F.one_hot(y % 255, 5).movedim(-1, 1) * counted)


def ctc(log_probabilities, y, frames=(7, 7, 7)):
    return F.ctc_loss(log_probabilities, y.clamp(0), torch.tensor(frames), (y > 0).sum(1))


def upsampled(x):
    return F.interpolate(x, size=(10, 10), mode="bilinear")


def flipped_too(m, x):
    return (m.conv(x).softmax(1) + m.conv(x.flip(3)).softmax(1).flip(3)) / 2


VOID = np.where(normal(3, 5, 5) > 1, 255, PIXELS)
CASES = {
    "smoothing": (
        tagger,
        TOKENS,
        Loss("cross_entropy", label_smoothing=0.2, ignore_label=0, weight=3),
        WORDS,
        lambda z, y: 3 * F.cross_entropy(z.transpose(1, 2), y, label_smoothing=0.2, ignore_index=0),
    ),
    "void pixels": (
        lambda: segmenter(lambda z: z.softmax(1)),
        IMAGES,
        Loss("cross_entropy", ignore_label=255),
        VOID,
        lambda p, y: F.nll_loss(p.log(), y, ignore_index=255),
    ),
    "smoothed shares": (
        segmenter,
        IMAGES,
        Loss("cross_entropy", label_smoothing=0.1),
        SHARES,
        lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
    ),
    "upsampled probabilities": (
        lambda: segmenter(lambda z: upsampled(z.softmax(1))),
        IMAGES,
        Loss("cross_entropy", label_smoothing=0.1),
        integers(5, 3, 10, 10),
        lambda p, y: F.cross_entropy(p.log(), y, label_smoothing=0.1),
    ),
    "test-time flips": (
        lambda: Net(flipped_too, conv=nn.Conv2d(4, 5, 3, padding=1)),
        IMAGES,
        "cross_entropy",
        PIXELS,
        lambda p, y: F.nll_loss(p.log(), y),
    ),
    "an upsampled mask": (
        lambda: segmenter(lambda z: upsampled(z.sigmoid()), 1),
        IMAGES,
        Loss("binary_cross_entropy", label_smoothing=0.2, ignore_label=2),
        integers(3, 3, 1, 10, 10),
        lambda p, y: F.binary_cross_entropy(p[y != 2], y[y != 2] * 0.8 + 0.1),
    ),
    "a mask beside its complement": (
        lambda: segmenter(lambda z: torch.cat([1 - (p := z.sigmoid()), p], 1), 1),
        IMAGES,
        "cross_entropy",
        PIXELS % 2,
        lambda p, y: F.nll_loss(p.log(), y),
    ),
    "kl": (
        lambda: tagger(lambda z: z.mean(1)),
        TOKENS,
        "kl",
        np.float32([[0, 0.5, 0.5, 0, 0], *SHARES[1:, :, 0, 0]]),
        lambda z, y: F.kl_div(z.log_softmax(1), y, reduction="batchmean"),
    ),
    "kl of probabilities for each pixel": (
        lambda: segmenter(lambda z: z.softmax(1)),
        IMAGES,
        "kl",
        SHARES,
        lambda p, y: F.kl_div(p.log(), y, reduction="none").sum(1).mean(),
    ),
    "dice": (segmenter, IMAGES, Loss("dice", ignore_label=255), VOID, lambda z, y: dice_of_classes(z.softmax(1), y)),
    "dice of one mask": (
        lambda: segmenter(classes=1),
        IMAGES,
        "dice",
        PIXELS % 2,
        lambda z, y: dice(z.sigmoid(), y[:, None]),
    ),
    "dice of several masks": (lambda: segmenter(torch.sigmoid), IMAGES, "dice", SHARES > 0.1, dice),
    "ctc": (tagger, TOKENS, "ctc", TRANSCRIPTS, lambda z, y: ctc(z.log_softmax(2).transpose(0, 1), y)),
    "ctc with the frames first": (
        lambda: tagger(lambda z: z.transpose(0, 1).log_softmax(2)),
        TOKENS,
        Loss("ctc", ignore_label=0),
        TRANSCRIPTS.clip(0),
        ctc,
    ),
    "ctc of channels-first probabilities": (
        lambda: tagger(lambda z: z.transpose(1, 2).softmax(1)),
        TOKENS,
        "ctc",
        TRANSCRIPTS,
        lambda p, y: ctc(p.log().permute(2, 0, 1), y),
    ),
}


@pytest.mark.parametrize(("build", "x", "loss", "y", "reference"), CASES.values(), ids=CASES)
def test_losses_and_gradients_are_pytorchs(build, x, loss, y, reference):
    module = build()
    model = load(module, x)
    model.compile("sgd", loss)
    expected = reference(in_torch(module, x), torch.tensor(y))
    assert_same_gradients(model.gradients(x, y), module, expected)
    assert_close(model.fit(x, y, verbose=False)["loss"][0], expected)


def test_ctc_leaves_out_the_frames_that_the_model_masks():
    module = Net(lambda m, x, mask: m.head(m.body(x) * mask[..., None]), body=nn.Linear(4, 4), head=nn.Linear(4, 5))
    frames = (7, 3, 5)
    mask = (np.arange(7) < np.array(frames)[:, None]).astype(np.float32)
    model = load(module, TOKENS, mask, names=("x", "valid"))
    model.compile("sgd", "ctc")
    expected = ctc(in_torch(module, TOKENS, mask).log_softmax(2).transpose(0, 1), torch.tensor(TRANSCRIPTS), frames)
    assert_close(model.evaluate((TOKENS, mask), TRANSCRIPTS, verbose=False)["loss"], expected)
