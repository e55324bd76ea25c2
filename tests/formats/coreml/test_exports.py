"""Whole exports, against ONNX Runtime. The extended tests have every case."""

import pytest

import mstrain
from tests.formats.coreml import evaluator
from tests.formats.export_cases import CASES
from tests.formats.ms.models import from_text
from tests.formats.onnx.files import assert_near


def assert_exports(case, path):
    case.model().export(path)
    for arrays in case.batches:
        for found, expected in zip(evaluator.run_file(path, *arrays), case.expected(arrays), strict=True):
            assert_near(found, expected)


@pytest.mark.parametrize("name", ["conv 3d", "padded to a multiple", "last steps"])
def test_cases(name, tmp_path):
    assert_exports(CASES[name], tmp_path / "model.mlmodel")


def test_an_empty_output_is_refused(tmp_path):
    model = from_text("(float[2, 3] x) => (int64[0] y) { y = Shape <start = 2> (x) }")
    with pytest.raises(mstrain.ModelError, match="the output 'y' is empty"):
        model.export(tmp_path / "model.mlmodel")
