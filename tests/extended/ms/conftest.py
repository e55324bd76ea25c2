import os

import pytest

from tests.extended.ms.wheel import Wheel


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """The official mindspore-lite 2.0.0 wheel, in the Python 3.7 that MSTRAIN_LITE_PYTHON names."""
    if not (python := os.environ.get("MSTRAIN_LITE_PYTHON")):
        pytest.skip("MSTRAIN_LITE_PYTHON is not set")
    server = Wheel(python, tmp_path_factory.mktemp("lite"), seconds=20)
    yield server
    server.close()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ms"
