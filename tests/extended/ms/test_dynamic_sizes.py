"""What follows from a dynamic length is computed by the official runtime, at any length."""

import pytest

from tests.formats.ms.dynamic_cases import DYNAMIC
from tests.formats.ms.models import assert_exports


@pytest.mark.parametrize("name", DYNAMIC)
def test_against_onnx_runtime(wheel, name, path):
    assert_exports(DYNAMIC[name], path, wheel.predict)
