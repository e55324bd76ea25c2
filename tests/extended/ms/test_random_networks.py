"""Networks with shared weights and dynamic sizes, in the official runtime, with PyTorch as the judge.

`MSTRAIN_SEEDS=300` runs more of them.
"""

import os
import random

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

import mstrain  # noqa: E402
from tests.extended.modules import Net, assert_close, in_torch, load, normal  # noqa: E402
from tests.extended.ms.random_networks import misses, network_and_answers  # noqa: E402
from tests.formats.ms.models import export  # noqa: E402

SEEDS = range(int(os.environ.get("MSTRAIN_SEEDS", "36")))


def test_random_networks_are_right_and_few_are_refused(wheel, path):
    refused, wrong = {}, {}
    for seed in SEEDS:
        module, source, cases = network_and_answers(seed)
        if not cases:
            continue
        try:
            adapted = export(mstrain.Model.load(source), path)
        except mstrain.ModelError as error:
            refused[seed] = str(error)
            continue
        # Lite picks its kernels for the first size.
        random.Random(seed).shuffle(cases)
        results = wheel.predict_each(path, [adapted(x) for x, *_ in cases])
        # On several threads, the wheel's convolutions are right only at the first size of a loaded model.
        results += wheel.predict_each(path, [adapted(cases[-1][0])], 2 + seed % 2)
        for outputs, (x, *answer) in zip(results, [*cases, cases[-1]]):
            if found := list(misses(outputs, *answer)):
                wrong[seed] = module.names, x.shape, found
    assert wrong == {}
    assert len(refused) < 0.05 * len(SEEDS), refused


def pyramid():
    return Net(lambda m, x: tuple(m.conv(F.avg_pool2d(x, k)) for k in (1, 2, 8)), conv=nn.Conv2d(32, 32, 3, padding=1))


def tied_autoencoder():
    return Net(lambda m, x: m.encoder(x).tanh() @ m.encoder.weight, encoder=nn.Linear(20, 5))


def large_shared_matrix():
    """Its products share one stored matrix, though they have different numbers of rows."""
    return Net(lambda m, x: m.dense(m.dense(x).tanh()) + m.dense(x[:, :1]), dense=nn.Linear(420, 420))


@pytest.mark.parametrize(
    ("build", "shape", "dynamic"),
    [
        (pyramid, (1, 32, 32, 32), ()),
        (tied_autoencoder, (2, 20), (0,)),
        (large_shared_matrix, (1, 13, 420), ()),
        (large_shared_matrix, (1, 13, 420), (0, 1)),
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.PReLU(8), nn.Conv2d(8, 8, 3)), (2, 3, 8, 8), (0,)),
        (lambda: nn.Conv2d(16, 32, (1, 3), padding=1), (1, 16, 13, 14), ()),
    ],
    ids=["pyramid", "tied autoencoder", "large matrix", "large matrix at any size", "prelu", "padded by the window"],
)
def test_modules_whose_plain_translation_is_wrong(wheel, build, shape, dynamic, path):
    module, x = build(), normal(*shape)
    adapted, expected = export(load(module, x, dynamic=dynamic), path), in_torch(module, x)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for found, wanted in zip(wheel.predict(path, *adapted(x)), expected, strict=True):
        assert_close(found, wanted, 1e-3)
