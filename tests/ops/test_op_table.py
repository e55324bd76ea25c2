import pytest

from tests.ops.op_table import PAGE, VERSIONS, page


def test_the_page_is_current():
    if f"{VERSIONS}." not in PAGE.read_text():
        pytest.skip("the page lists the ops of other releases of onnx or JAX")
    assert PAGE.read_text() == page(), "run `python -m tests.ops.op_table`"
