import onnx
import pytest

from tests.ops.op_table import PAGE, page


def test_the_page_is_current():
    if f"ONNX opset {onnx.defs.onnx_opset_version()}." not in PAGE.read_text():
        pytest.skip("the page lists the ops of another release of onnx")
    assert PAGE.read_text() == page(), "run `python -m tests.ops.op_table`"
