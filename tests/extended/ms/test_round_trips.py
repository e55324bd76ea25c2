"""What we write, we read with the same results. None of this needs the wheel."""

from pathlib import Path

import numpy as np
import pytest

import mstrain
from mstrain.formats import ms
from tests.formats.export_cases import CASES
from tests.formats.ms.cases import FORWARD, normal
from tests.formats.ms.models import MODELS, assert_exports, assert_loads_again, from_text, predict_here
from tests.formats.ms.mutations import mutants
from tests.formats.ms.test_ops import TRAINING_OPS, assert_gives, assert_lstm_gradients
from tests.formats.ms.training import assert_goes_on_training


@pytest.mark.parametrize("example", FORWARD + TRAINING_OPS, ids=str)
def test_single_nodes(example, path):
    ms.write(ms.read(example.file()), path)
    assert_gives(ms.read(path.read_bytes()).graph, example.inputs[0], example.expected)


@pytest.mark.parametrize("name", MODELS)
def test_control_flow_and_dynamic_sizes(name, path):
    assert_loads_again(name, path)


@pytest.mark.parametrize("name", CASES)
def test_against_onnx_runtime(name, path):
    assert_exports(CASES[name], path, predict_here)


@pytest.mark.parametrize("biases", [0, 1])
def test_the_other_packings_of_an_lstm(biases):
    assert_lstm_gradients(biases, in_two_nodes=False)


def test_mutated_files_become_models_or_are_refused():
    loaded = 0
    for data in mutants(seed=1, count=3000):
        try:
            loaded += bool(mstrain.Model.load(data).outputs)
        except mstrain.ModelError:
            continue
    assert 0 < loaded < 3000


@pytest.mark.parametrize(
    ("optimizer", "loss", "labels"),
    [
        ("sgd", "mse", normal(4, 2, 3)),
        ("momentum", "l1", normal(4, 2, 3)),
        ("adam", "smooth_l1", normal(4, 2, 3)),
        ("sgd", "binary_cross_entropy", (normal(4, 2, 3) > 0).astype("f")),
        ("sgd", "cross_entropy", np.array([[0, 2], [-100, 1], [1, 1], [2, -100]])),
    ],
)
def test_every_named_loss_and_optimizer_goes_on_training(optimizer, loss, labels, path):
    text = "(float[N, 2, 5] x) => (float[N, 2, 3] y) { a = MatMul (x, w) y = Add (a, b) }"
    model = from_text(text, w=normal(5, 3), b=normal(3))
    model.compile(optimizer, loss, learning_rate=0.1)
    assert_goes_on_training(model, [(normal(4, 2, 5), labels)] * 3, path)


@pytest.mark.parametrize(
    "options",
    [{"freeze_batch_norm": True}, {"trainable": ["dense*"]}, {"lora": mstrain.LoRA(rank=2, targets=["dense*"])}],
    ids=str,
)
def test_partly_frozen_models_go_on_training(options, path):
    model = mstrain.Model.load(Path(__file__).parents[3] / "examples/digits.ms")
    model.compile("momentum", "cross_entropy", learning_rate=0.01, **options)
    assert_goes_on_training(model, [(normal(4, 8, 8, 1, seed=seed), np.arange(4)) for seed in range(3)], path)
