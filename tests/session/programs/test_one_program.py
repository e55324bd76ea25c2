"""With a named loss, optimizer and metrics, a usual model's step is one kernel program.

tests/extended/test_one_program.py shows the same for the benchmarks' workloads and for models from PyTorch.
"""

import numpy as np
import pytest

from mstrain import LoRA, Loss, kernels
from mstrain.graph import TensorSpec
from mstrain.session.programs.spec import Goal
from tests.kernels.scheduled import assert_steps_are_one_program, step_parts
from tests.models import Sketch, cnn, compiled, examples, linear, mlp

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")

LENGTH, WIDTH = 6, 8
IDS, CLASSES = np.arange(4 * LENGTH).reshape(4, LENGTH) % 11 + 1, np.array([0, 2, 1, 2])


def gru_classifier():
    s = Sketch(ids=(LENGTH,))
    x = s.add("Transpose", s.add("Gather", s.weight("words", 12, WIDTH), "ids"), perm=(1, 0, 2))
    weights = s.weight("w", 2, 15, WIDTH), s.weight("r", 2, 15, 5), s.weight("b", 2, 30)
    last = s.add_many("GRU", 2, x, *weights, direction="bidirectional", linear_before_reset=True)[1]
    features = s.add("Concat", *(s.add("Gather", last, s.constant(np.int32(side))) for side in (0, 1)), axis=1)
    return s.model(s.dense(features, "head", 10, 3))


def bert():
    """Positions count the tokens that the mask keeps, as RoBERTa's do."""
    s = Sketch(ids=(LENGTH,), attention_mask=(LENGTH,))

    def dropped(x):
        return s.add("Dropout", x, rate=0.1)

    def norm(x, name):
        return s.add("LayerNorm", x, s.weight(f"{name}.weight", WIDTH), s.weight(f"{name}.bias", WIDTH), epsilon=1e-12)

    def heads(x, name, perm=(0, 2, 1, 3)):
        return s.add("Transpose", s.add("Reshape", s.dense(x, name, WIDTH, WIDTH), shape=(-1, LENGTH, 2, 4)), perm=perm)

    positions = s.add("Mul", s.add("Accumulate", "attention_mask", kind="sum", axis=1), "attention_mask")
    words, places = s.add("Gather", s.weight("words", 12, WIDTH), "ids"), s.weight("positions", LENGTH + 1, WIDTH)
    x = dropped(norm(s.add("Add", words, s.add("Gather", places, positions)), "embeddings"))
    is_padding = s.add("Not", s.add("Cast", s.add("Reshape", "attention_mask", shape=(-1, 1, 1, LENGTH)), dtype=bool))
    penalty = s.add("Where", is_padding, s.constant(np.finfo(np.float32).min), s.constant(np.float32(0)))
    for layer in "01":
        scores = s.add("MatMul", heads(x, f"query{layer}"), heads(x, f"key{layer}", (0, 2, 3, 1)))
        shares = dropped(s.add("Softmax", s.add("Add", s.add("Div", scores, s.constant(np.float32(2))), penalty)))
        attended = s.add("Transpose", s.add("MatMul", shares, heads(x, f"value{layer}")), perm=(0, 2, 1, 3))
        attended = s.dense(s.add("Reshape", attended, shape=(-1, LENGTH, WIDTH)), f"out{layer}", WIDTH, WIDTH)
        x = norm(s.add("Add", x, dropped(attended)), f"first{layer}")
        hidden = s.act(s.dense(x, f"up{layer}", WIDTH, 16), "gelu")
        x = norm(s.add("Add", x, dropped(s.dense(hidden, f"down{layer}", 16, WIDTH))), f"second{layer}")
    pooled = s.act(s.dense(s.add("Gather", x, s.constant(np.int32(0)), axis=1), "pooler", WIDTH, WIDTH))
    return s.model(s.dense(dropped(pooled), "head", WIDTH, 3))


def test_a_gru_classifier():
    assert_steps_are_one_program(compiled(gru_classifier(), metrics=["accuracy"]), IDS, CLASSES)


@pytest.mark.parametrize("options", [{}, {"lora": LoRA(2)}, {"precision": "bfloat16"}], ids=["all", "lora", "bfloat16"])
def test_a_bert_with_a_mask_and_dropout(options):
    model = compiled(bert(), "adamw", metrics=["accuracy"], **options)
    assert_steps_are_one_program(model, (IDS, (np.arange(LENGTH) < CLASSES[:, None] + 3).astype(int)), CLASSES)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "adamw"])
def test_a_residual_network_with_each_optimizer(optimizer):
    model = compiled(cnn(depth=2, dropout=0.1), optimizer, learning_rate=lambda count: 0.1 / (1 + count))
    assert_steps_are_one_program(model, *examples(shape=(2, 6, 6)))


def test_a_frozen_stem():
    model = compiled(cnn(depth=2), trainable=["conv2.*", "fc.*"], freeze_batch_norm=True, metrics=["accuracy"])
    assert_steps_are_one_program(model, *examples(shape=(2, 6, 6)))


def test_images_of_bytes():
    s = Sketch(x=(3, 20, 20))
    s.specs = [TensorSpec("x", s.specs[0].shape, np.dtype(np.uint8))]
    x = s.add("Div", s.add("Cast", "x", dtype=np.float32), s.constant(np.float32(255)))
    features = s.add("Reduce", s.act(s.conv(x, "conv", 3, 4)), kind="mean", axes=(2, 3))
    model = compiled(s.model(s.dense(features, "head", 4, 3)))
    assert_steps_are_one_program(model, np.zeros((4, 3, 20, 20), np.uint8), CLASSES)


CLASSIFICATION = ["accuracy", "top_2_accuracy", "precision", "recall", "f1", "confusion_matrix", "perplexity"]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("loss", "metrics"),
    [
        (Loss("cross_entropy", label_smoothing=0.1, ignore_label=1), CLASSIFICATION),
        (Loss("binary_cross_entropy", label_smoothing=0.1), ["accuracy", "f1", "auc"]),
        (Loss("kl", weight=2), ["accuracy", "perplexity"]),
        (Loss("dice"), ["accuracy"]),
        *((Loss(name), ["mae", "mse"]) for name in ("mse", "l1", "smooth_l1")),
    ],
    ids=lambda part: getattr(part, "name", ""),
)
def test_the_losses_and_metrics(loss, metrics, weighted):
    x, y = examples()
    y = y if loss.name in ("cross_entropy", "dice") else np.eye(3, dtype=np.float32)[y]
    options = {"sample_weight": np.linspace(0, 1, len(y))} if weighted else {}
    assert_steps_are_one_program(compiled(mlp(), loss=loss, metrics=metrics), x, y, **options)


def test_class_weights_on_probabilities():
    model = compiled(linear(ending="softmax"), metrics=CLASSIFICATION)
    assert_steps_are_one_program(model, *examples(), class_weight={0: 1.0, 1: 2.0, 2: 0.5})


@pytest.mark.parametrize("goal", [Goal.ACCUMULATE, Goal.APPLY_ACCUMULATED])
def test_accumulated_gradients(goal):
    model = compiled(mlp(norm=True), accumulate=2)
    assert step_parts(goal, lambda: model.fit(*examples(), batch_size=5, verbose=0)) == ["program"]
