"""The NEON routines, the runtime and its threads, under qemu-user against the JAX definitions."""

import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

from mstrain.graph.enums import Activation
from tests.kernels.bare import ARM, ARM_TOOLS, Emulator, run_with
from tests.kernels.bfloat16_cases import BFLOAT16_FAMILIES, in_bfloat16
from tests.kernels.cases import FAMILIES, activation_case, assert_close, pick
from tests.kernels.packed_cases import PACKED_FAMILIES
from tests.passes.fusion.test_formulas import FUNCTIONS, check_function

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ARM_TOOLS)), reason="needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"
)


@pytest.fixture
def check(tmp_path, monkeypatch):
    run_with(monkeypatch, Emulator(tmp_path))

    def check(case, rng):
        target = replace(ARM, threads=pick(rng, 1, 2, 4), l2=pick(rng, 32 << 10, 1 << 20))
        assert_close(case.by_kernels(target, *case.arrays), jax.jit(case.defined)(*case.arrays), case.label)

    return check


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "activation"])
def test_family(check, family, seed):
    rng = np.random.default_rng(seed)
    check(FAMILIES[family](rng), rng)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", BFLOAT16_FAMILIES)
def test_bfdot(tmp_path, monkeypatch, family, seed):
    rng = np.random.default_rng(seed)
    case, target = BFLOAT16_FAMILIES[family](rng), in_bfloat16(replace(ARM, threads=pick(rng, 1, 4)))
    run_with(monkeypatch, Emulator(tmp_path, target))
    assert_close(case.by_kernels(target, *case.arrays), jax.jit(case.defined)(*case.arrays), case.label)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_packed_weights_and_sdot(tmp_path, monkeypatch, family, seed):
    rng = np.random.default_rng(seed)
    case, target = PACKED_FAMILIES[family](rng), replace(ARM, threads=pick(rng, 1, 4)).with_byte_dots()
    run_with(monkeypatch, Emulator(tmp_path, target))
    assert_close(case.by_kernels(target, *case.arrays), jax.jit(case.defined)(*case.arrays), case.label)


@pytest.mark.parametrize("kind", Activation)
def test_activation(check, kind):
    rng = np.random.default_rng(len(kind))
    check(activation_case(rng, kind), rng)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_traced_function(name, tmp_path, monkeypatch):
    run_with(monkeypatch, Emulator(tmp_path))
    check_function(monkeypatch, name, (37, 43), ARM)
