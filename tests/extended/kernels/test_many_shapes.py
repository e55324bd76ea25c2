import pytest

from mstrain import kernels
from tests.kernels.cases import FAMILIES
from tests.kernels.test_bounds import check_bounds

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")


@pytest.mark.parametrize("seed", range(200, 240))
@pytest.mark.parametrize("family", FAMILIES)
def test_between_guard_pages(monkeypatch, family, seed):
    check_bounds(monkeypatch, family, seed)
