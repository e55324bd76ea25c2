"""The official runtime runs the formulas of ops that the writer has never heard of."""

import pytest

from tests.formats.ms.models import export
from tests.formats.onnx.files import assert_near
from tests.models import examples
from tests.ops.new_ops import UNARY, in_float64, model, registered


@pytest.mark.parametrize("name", ["Mish", *UNARY])
def test_predictions(wheel, name, path):
    x = 3 * examples()[0]
    with registered():
        exported = model(name)
        export(exported, path)
    assert_near(wheel.predict(path, x)[0], in_float64(exported.get_weights(), x, name).astype(x.dtype), 1e-5)
