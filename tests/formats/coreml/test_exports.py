"""Whole exports, against ONNX Runtime. The extended tests have every case."""

import numpy as np
import pytest

import mstrain
from mstrain.formats import coreml
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Builder, TensorSpec
from tests.formats.coreml import evaluator
from tests.formats.export_cases import BRANCHES, CASES
from tests.formats.ms.models import from_text
from tests.formats.onnx.files import assert_near, normal
from tests.passes.random_graphs import Net


def assert_exports(case, path):
    case.model().export(path)
    for arrays in case.batches:
        for found, expected in zip(evaluator.run_file(path, *arrays), case.expected(arrays), strict=True):
            assert_near(found, expected)


@pytest.mark.parametrize("name", ["conv 3d", "padded to 512", "last steps", "a branch for long inputs", *BRANCHES])
def test_cases(name, tmp_path):
    assert_exports(CASES[name], tmp_path / "model.mlmodel")


def test_an_empty_output_is_refused(tmp_path):
    model = from_text("(float[2, 3] x) => (int64[0] y) { y = Shape <start = 2> (x) }")
    with pytest.raises(mstrain.ModelError, match="the output 'y' is empty"):
        model.export(tmp_path / "model.mlmodel")


def test_an_unused_input_stays_and_is_read(tmp_path):
    model = from_text("(float[n, 4] x, float[n, 4] mask) => (float[n, 4] y) { y = MatMul(x, w) }", w=normal(4, 4))
    model.export(tmp_path / "model.mlmodel")
    assert_near(
        evaluator.run_file(tmp_path / "model.mlmodel", normal(3, 4), normal(3, 4))[0], normal(3, 4) @ normal(4, 4)
    )


@pytest.mark.parametrize(("op", "judge"), [("Mod", np.fmod), ("FloorMod", np.remainder), ("FloorDiv", np.floor_divide)])
def test_dividing_by_infinities(op, judge, tmp_path):
    a = np.float32([1.5, -1.5, 1.5, -1.5, 0, 7, -7, 7, 6])
    b = np.float32([np.inf, np.inf, -np.inf, -np.inf, np.inf, 2, 2, -2, -2])
    graph = Net(a=a.shape, b=b.shape)
    coreml.write(ModelFile(graph.done(graph.add(op, "a", "b")), ()), tmp_path / "model.mlmodel")
    np.testing.assert_array_equal(evaluator.run_file(tmp_path / "model.mlmodel", a, b)[0], judge(a, b))


def test_a_squeeze_without_axes_keeps_a_batch_of_one(tmp_path):
    model = from_text("(float[n, 4, 1] x) => (float[n, 4] y) { flat = Squeeze(x) y = Neg(flat) }")
    model.export(tmp_path / "model.mlmodel")
    for x in (normal(1, 4, 1), normal(3, 4, 1)):
        assert_near(evaluator.run_file(tmp_path / "model.mlmodel", x)[0], -x[..., 0])


def test_a_channels_last_model_that_counts_its_examples(tmp_path):
    """The layout pass works at one batch size, which must not stay in the file."""
    b = Builder(["x"])
    count = b.add("Cast", b.add("Slice", b.add("Shape", "x"), starts=(0,), ends=(1,)), dtype=np.float32)
    y = b.add("Div", b.add("MaxPool", "x", window=(2, 2), strides=(2, 2)), count)
    coreml.write(ModelFile(b.graph([TensorSpec("x", ("n", 2, 2, 3), np.dtype("f4"))], [y]), ()), tmp_path / "m.mlmodel")
    x = normal(7, 2, 2, 3)
    assert_near(evaluator.run_file(tmp_path / "m.mlmodel", x)[0], x.max((1, 2), keepdims=True) / 7)
