"""Weights that are packed ahead of time, and products in integers."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from mstrain import kernels
from mstrain.graph import Quantized
from mstrain.graph.windows import geometry
from mstrain.kernels import target as targets
from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.compiler import compile_module
from mstrain.kernels.operators import convolution, matmul
from mstrain.kernels.parts.weights import InputGrid
from mstrain.kernels.steps import Source
from tests.kernels.bare import between_guard_pages, run_with
from tests.kernels.cases import assert_close, some_target
from tests.kernels.packed_cases import LEVEL_FAMILIES, PACKED_FAMILIES, levels_weight, on_a_grid, with_packed

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")
on_x86 = pytest.mark.skipif(targets.baseline_target().is_arm, reason="for x86")


def check(case, target):
    assert_close(case.by_kernels(target, *case.arrays), jax.jit(case.defined)(*case.arrays), case.label)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", PACKED_FAMILIES)
def test_family_between_guard_pages(monkeypatch, family, seed):
    rng = np.random.default_rng(seed)
    run_with(monkeypatch, between_guard_pages)
    check(PACKED_FAMILIES[family](rng), some_target(rng))


def vpdpbusd(c, unsigned, signed, addend):
    sums = addend.bits()
    for byte in range(4):
        sums += ((unsigned.bits() >> 8 * byte) & 255) * ((signed.bits() << 24 - 8 * byte).view(np.int32) >> 24)
    return sums.as_float_bits()


@on_x86
@pytest.mark.parametrize("seed", range(6, 10))
@pytest.mark.parametrize("family", LEVEL_FAMILIES)
def test_bytes_with_vnni_spelt_out(monkeypatch, family, seed):
    rng = np.random.default_rng(seed)
    run_with(monkeypatch, between_guard_pages)
    monkeypatch.setattr(Code, "dot_levels", vpdpbusd)
    check(LEVEL_FAMILIES[family](rng), replace(some_target(rng), has_byte_dots=True))


@on_x86
def test_a_value_just_off_the_grid_does_not_wrap_around(monkeypatch):
    monkeypatch.setattr(Code, "dot_levels", vpdpbusd)
    target, x = replace(kernels.current_target(), has_byte_dots=True), np.float32([[255.9] * 16, [-0.9] * 16] * 2)
    w = Quantized(np.ones((16, 16), np.int8), np.float32([[1]]), np.int8([[0]]), np.float32([[0]]))
    (y,) = with_packed(target, lambda b: matmul.matmul(target, Source(x), b), w, InputGrid(1.0, 0))
    assert y[:2, 0].tolist() == [16 * 255, 0]


@on_x86
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (targets.AVX512.with_byte_dots(), "vpdpbusd.512"),
        (targets.AVX2.with_byte_dots(), "vpdpbusd.256"),
        (targets.AVX512, "pmaddw.d.512"),
    ],
)
def test_code_for_other_processors_compiles(monkeypatch, target, instruction):
    modules = []
    run_with(monkeypatch, lambda kernel, *_: modules.extend(phase.generate(target).module() for phase in kernel.phases))
    case = LEVEL_FAMILIES["dense_of_levels"](np.random.default_rng(0))
    case.by_kernels(target, *case.arrays)
    assert any(instruction in text for text in modules)
    assert all(compile_module(text, target) for text in modules)


def test_sums_are_exact_at_the_extremes():
    target, depth = kernels.current_target(), 16384
    if not target.levels_per_word:
        pytest.skip("this CPU multiplies no integers")
    x = np.float32([[255] * depth, [255, 0] * (depth // 2), [1] * depth, [0] * depth])
    levels = np.tile(np.int8([-128, 127]), (depth, 8))
    w = Quantized(levels, np.float32([[1]]), np.int8([[0]]), np.float32([[0]]))
    (y,) = with_packed(target, lambda b: matmul.matmul(target, Source(x), b), w, InputGrid(1.0, 0))
    assert np.asarray(y).tolist() == (x.astype(np.int64) @ levels).tolist()


def test_nan_reaches_the_results_that_it_would_in_floats():
    rng, target, path = np.random.default_rng(0), kernels.current_target(), geometry((8, 8), (3, 3), (2, 2), "same")
    (x, grid), w = on_a_grid(rng, (2, 8, 8, 20)), levels_weight(rng, (3, 3, 20, 16), -1)
    x[1, 4, 3, 19] = np.nan

    def layer(weight):
        return convolution.convolve(target, Source(x), weight, path)

    in_integers, in_floats = np.isnan(with_packed(target, layer, w, grid)[0]), np.isnan(layer(w)[0])
    assert in_floats.any() and np.array_equal(in_integers, in_floats)
