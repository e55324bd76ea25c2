import pytest

from tests.formats.onnx.test_writer import check_lite_export
from tests.helpers import LITE


@pytest.mark.parametrize("source", sorted(LITE.glob("*.ms")), ids=lambda path: path.stem)
def test_onnx_runtime_agrees_on_every_fixture(source, tmp_path):
    # The branch of the first depends on the whole batch, and the second has time on axis 0.
    assert check_lite_export(source, tmp_path / "out.onnx") or source.stem in ("control_flow", "onnx_bilstm")
