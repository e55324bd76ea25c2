import pytest

from mstrain import kernels
from tests.kernels.cases import FAMILIES
from tests.kernels.test_bounds import check_bounds
from tests.passes.fusion.test_layers import check_random_network

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")


@pytest.mark.parametrize("seed", range(200, 240))
@pytest.mark.parametrize("family", FAMILIES)
def test_between_guard_pages(monkeypatch, family, seed):
    check_bounds(monkeypatch, family, seed)


@pytest.mark.parametrize("seed", range(200, 260))
def test_random_networks(seed):
    check_random_network(seed)
