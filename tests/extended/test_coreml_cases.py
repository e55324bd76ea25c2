"""Core ML exports give what ONNX Runtime gives for their sources."""

import pytest

from tests.formats.coreml.test_exports import assert_exports
from tests.formats.export_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_cases(name, tmp_path):
    assert_exports(CASES[name], tmp_path / "model.mlmodel")
