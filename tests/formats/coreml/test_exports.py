"""Whole exports, against ONNX Runtime. The extended tests have every case."""

import pytest

from tests.formats.coreml import evaluator
from tests.formats.export_cases import CASES
from tests.formats.onnx.files import assert_near


def assert_exports(case, path):
    case.model().export(path)
    for arrays in case.batches:
        for found, expected in zip(evaluator.run_file(path, *arrays), case.expected(arrays), strict=True):
            assert_near(found, expected)


@pytest.mark.parametrize("name", ["conv 3d", "padded to a multiple", "last steps"])
def test_cases(name, tmp_path):
    assert_exports(CASES[name], tmp_path / "model.mlmodel")
