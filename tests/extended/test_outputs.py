"""Five steps of losses by output, of weights for each label, and of CTC, dice and KL: against PyTorch, and resumed."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mstrain import Loss
from mstrain.callbacks import LambdaCallback
from tests.extended.modules import Net, in_torch, integers, load, normal
from tests.extended.test_losses import dice, segmenter, tagger
from tests.models import assert_same

IMAGES, TOKENS = normal(10, 4, 6, 6), normal(10, 12, 4)
PIXELS, WEIGHTS = integers(5, 10, 6, 6), np.maximum(normal(10, 6, 6, seed=2), 0)
SHARES = np.random.default_rng(0).dirichlet(np.ones(5), (10, 6, 6)).transpose(0, 3, 1, 2).astype(np.float32)
TRANSCRIPTS = (1 + integers(4, 10, 5)) * (np.arange(5) <= integers(5, 10, 1, seed=3))
LABELS = {"box": normal(10, 4, seed=1), "present": integers(2, 10, 1).astype(np.float32), "kind": integers(3, 10)}


def mean(losses, weights):
    return (losses * weights).sum() / weights.expand_as(losses).sum()


def ctc(z, y, weights=None):
    return F.ctc_loss(z.log_softmax(2).transpose(0, 1), y, torch.full((len(z),), z.shape[1]), (y > 0).sum(1))


def weighted_dice(z, y, weights):
    p, y, weights = z.softmax(1), F.one_hot(y, 5).movedim(-1, 1), weights[:, None]
    return (1 - (2 * (weights * p * y).sum((2, 3)) + 1e-5) / ((weights * (p + y)).sum((2, 3)) + 1e-5)).mean()


def detector():
    def forward(m, x):
        features = m.body(x.mean(1)).tanh()
        return m.box(features), m.present(features), m.kind(features)

    return Net(forward, body=nn.Linear(4, 8), box=nn.Linear(8, 4), present=nn.Linear(8, 1), kind=nn.Linear(8, 3))


def detection(outputs, y, weights):
    box, present, kind = outputs
    boxes = 5 * mean(F.smooth_l1_loss(box, y["box"], reduction="none"), weights["box"][:, None])
    return boxes + F.binary_cross_entropy_with_logits(present, y["present"]) + F.cross_entropy(kind, y["kind"])


CASES = {
    "ctc": (tagger, TOKENS, "ctc", TRANSCRIPTS, None, ctc),
    "dice": (
        segmenter,
        IMAGES,
        "dice",
        PIXELS,
        None,
        lambda z, y, _: dice(z.softmax(1), F.one_hot(y, 5).movedim(-1, 1)),
    ),
    "kl": (
        segmenter,
        IMAGES,
        "kl",
        SHARES,
        None,
        lambda z, y, _: F.kl_div(z.log_softmax(1), y, reduction="sum") / y.sum(),
    ),
    "weighted dice": (segmenter, IMAGES, "dice", PIXELS, WEIGHTS, weighted_dice),
    "weighted pixels": (
        segmenter,
        IMAGES,
        "cross_entropy",
        PIXELS,
        WEIGHTS,
        lambda z, y, weights: mean(F.cross_entropy(z, y, reduction="none"), weights),
    ),
    "weighted masks": (
        segmenter,
        IMAGES,
        "binary_cross_entropy",
        SHARES,
        WEIGHTS,
        lambda z, y, weights: mean(F.binary_cross_entropy_with_logits(z, y, reduction="none"), weights[:, None]),
    ),
    "a detector": (
        detector,
        TOKENS,
        {"kind": "cross_entropy", "box": Loss("smooth_l1", weight=5), "present": "binary_cross_entropy"},
        LABELS,
        {"box": np.linspace(0, 1, 10)},
        detection,
    ),
}


def rows_in_torch(values, rows):
    if isinstance(values, dict):
        return {name: rows_in_torch(part, rows) for name, part in values.items()}
    if values is not None:
        return torch.tensor(values[rows], dtype=torch.float64 if values.dtype.kind == "f" else torch.int64)


@pytest.mark.parametrize(("build", "x", "loss", "y", "weights", "reference"), CASES.values(), ids=CASES)
def test_five_steps_match_pytorch_and_resume_exactly(build, x, loss, y, weights, reference, tmp_path):
    module = build()
    start = load(module, x, outputs=list(y) if isinstance(y, dict) else None)
    start.compile("momentum", loss, learning_rate=0.1)

    def train(**options):
        model = copy.deepcopy(start)
        return model, model.fit(x, y, batch_size=2, sample_weight=weights, shuffle=False, verbose=False, **options)

    optimizer = torch.optim.SGD(module.double().parameters(), 0.1, momentum=0.9)
    for rows in np.arange(10).reshape(5, 2):
        inputs, *rest = (rows_in_torch(part, rows) for part in (x, y, weights))
        optimizer.zero_grad()
        reference(module(inputs), *rest).backward()
        optimizer.step()
    model, history = train()
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(model.get_weights()[name], weight.detach(), rtol=1e-4, atol=1e-6, err_msg=name)

    stop = LambdaCallback(on_train_step_begin=lambda run: 1 / (run.step - 3))
    with pytest.raises(ZeroDivisionError):
        train(checkpoint=tmp_path, checkpoint_every=1, callbacks=[stop])
    for resumed, straight in zip(train(checkpoint=tmp_path), (model, history)):
        assert_same(resumed, straight)


def test_ctc_keeps_its_precision_over_many_frames():
    module, x = nn.Linear(4, 32), 8 * normal(3, 400, 4)
    y = (1 + integers(31, 3, 100)) * (np.arange(100) < np.array([[100], [37], [1]]))
    model = load(module, x)
    model.compile("sgd", "ctc")
    expected = ctc(in_torch(module.double(), x.astype(np.float64)), torch.tensor(y))
    expected.backward()
    assert model.evaluate(x, y, verbose=False)["loss"] == pytest.approx(expected.item(), rel=1e-5)
    slopes = module.weight.grad.numpy()
    np.testing.assert_allclose(model.gradients(x, y)["weight"], slopes, atol=1e-4 * np.abs(slopes).max())
