"""No kernel touches memory outside its buffers, reads what nothing wrote, or depends on the order of its tasks."""

import jax
import numpy as np
import pytest

from mstrain import kernels
from tests.kernels.bare import between_guard_pages, run_with
from tests.kernels.cases import FAMILIES, assert_close, some_target

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")


def check_bounds(monkeypatch, family, seed):
    rng = np.random.default_rng(seed)
    case = FAMILIES[family](rng)
    run_with(monkeypatch, between_guard_pages)
    assert_close(case.by_kernels(some_target(rng), *case.arrays), jax.jit(case.defined)(*case.arrays), case.label)


@pytest.mark.parametrize("seed", range(100, 104))
@pytest.mark.parametrize("family", FAMILIES)
def test_between_guard_pages(monkeypatch, family, seed):
    check_bounds(monkeypatch, family, seed)
