"""The fused graphs of attention, LayerNorm, losses, formulas and optimizers: on many shapes, and on NEON."""

import shutil

import numpy as np
import pytest

from tests.extended.kernels.test_neon import check  # noqa: F401 - a fixture
from tests.kernels.bare import ARM_TOOLS
from tests.kernels.graph_cases import GRAPH_FAMILIES
from tests.kernels.test_graph_cases import check_family


@pytest.mark.parametrize("seed", range(2, 20))
@pytest.mark.parametrize("family", GRAPH_FAMILIES)
def test_family(monkeypatch, family, seed):
    check_family(monkeypatch, family, seed)


@pytest.mark.skipif(not all(map(shutil.which, ARM_TOOLS)), reason="needs qemu-user and an AArch64 C toolchain")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", GRAPH_FAMILIES)
def test_family_on_neon(request, family, seed):
    rng = np.random.default_rng(seed)
    case = GRAPH_FAMILIES[family](rng)  # first, since fusion infers types through the kernels that `check` takes over
    request.getfixturevalue("check")(case, rng)
