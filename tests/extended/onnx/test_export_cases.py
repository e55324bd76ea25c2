import pytest

from tests.formats.export_cases import CASES
from tests.formats.onnx.files import assert_near, run_onnxruntime


@pytest.mark.parametrize("name", CASES)
def test_exports_stay_general(name, tmp_path):
    case = CASES[name]
    case.model().export(tmp_path / "m.onnx")
    for arrays in case.batches:
        for found, expected in zip(run_onnxruntime(tmp_path / "m.onnx", *arrays), case.expected(arrays), strict=True):
            assert_near(found, expected)
