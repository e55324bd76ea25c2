from pathlib import Path

import numpy as np
import pytest

from mstrain import Model, Optimizer
from mstrain.cli import main
from tests.cli.test_commands import dense
from tests.helpers import LITE

RNG = np.random.default_rng(0)
CENTRES = {"left": (-3, 0), "right": (3, 0), "up": (0, 3), "Left": (-3, 0)}


def points(path, count, *names):
    rows = [(*RNG.normal(CENTRES[name], 0.3), name) for name in names for _ in range(count)]
    Path(path).write_text("a,b,kind\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    return path


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        (["--clip-norm", 0.5], Optimizer("adam", clip_norm=0.5)),
        (["--weight-decay", 0.5], Optimizer("adamw", weight_decay=0.5)),
        (["--clip-norm", 0.5, "--weight-decay", 0.5], Optimizer("adamw", clip_norm=0.5, weight_decay=0.5)),
    ],
)
def test_the_optimizer_gets_its_options(run, options, optimizer):
    x, y = RNG.normal(0, 5, (64, 2)).astype(np.float32), RNG.integers(2, size=64)
    np.savez("data.npz", x=x, y=y)
    run("train", dense(2), "data.npz", *options, "--learning-rate", 0.1, "--validation-split", 0, "--out", "mine.onnx")
    for each in (optimizer, "adam"):
        model = Model.load("dense.onnx")
        model.compile(each, "cross_entropy", learning_rate=0.1)
        model.fit(x, y, epochs=10, verbose=False)
        is_same = np.allclose(model.get_weights()["w"], Model.load("mine.onnx").get_weights()["w"], atol=1e-6)
        assert is_same == (each is optimizer)


def test_a_training_graph_gives_up_its_optimizer_with_a_note(run, capsys):
    x = RNG.random((16, *Model.load(LITE / "mlp_adam.ms").inputs[0].shape[1:]), np.float32)
    np.savez("data.npz", x=x, y=np.arange(16) % 2)
    command = ["train", str(LITE / "mlp_adam.ms"), "data.npz", "--epochs", "1", "--out", "mine.ms", "--clip-norm"]
    assert "--clip-norm: expected a number above 0" in run(*command, 0, status=1)
    assert main([*command, "1"]) == 0
    assert "takes the place of the file's optimizer" in capsys.readouterr().err


def test_classes_are_added_from_several_files(run, capsys):
    old, new = points("old.csv", 20, "left", "right"), points("new.csv", 60, "up")
    run("train", dense(2), old, "--learning-rate", 0.1, "--out", "mine.onnx")
    command = ["--add-classes", "--learning-rate", 0.05, "--out", "grown.onnx"]
    assert run("train", "mine.onnx", new, old, *command, "--json")["classes"] == ["left", "right", "up"]
    assert run("evaluate", "grown.onnx", old, new, "--json")["accuracy"] == 1

    assert "no class besides the model's left, right" in run("train", "mine.onnx", old, *command, status=1)
    assert "'Left' is nearly 'left'" in run("train", "mine.onnx", points("typo.csv", 9, "Left"), *command, status=1)
    assert "2 classes first" in run("train", "mine.onnx", new, *command, "--class", "up", "--class", "left", status=1)
    assert main(["train", "mine.onnx", new, *map(str, command)]) == 0
    assert "no example of left, right" in capsys.readouterr().err


def test_classes_are_added_to_a_model_without_names(run):
    command = ["--add-classes", "--epochs", 1, "--out", "grown.onnx", "--json"]
    rows = points("rows.csv", 9, "left", "right", "up")
    assert "with --class" in run("train", dense(2), rows, *command, status=1)
    names = ["--class", "right", "--class", "left"]
    assert run("train", "dense.onnx", rows, *command, *names)["classes"] == ["right", "left", "up"]
    np.savez("numbers.npz", x=np.zeros((9, 2), np.float32), y=np.arange(9) % 3)
    assert run("train", "dense.onnx", "numbers.npz", *command)["classes"] == ["0", "1", "2"]
    assert "class 2 has no name" in run("train", "dense.onnx", "numbers.npz", *command, *names, status=1)
    assert run("train", "dense.onnx", "numbers.npz", *command, *names, "--class", "up")["classes"][2] == "up"
