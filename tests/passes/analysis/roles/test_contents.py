import numpy as np
import pytest

from mstrain.graph import Quantized
from mstrain.passes.analysis.roles.contents import Contents
from tests.passes.analysis.roles import tables

FORMULAS = ("is_sinusoid_table", "is_progression", "is_symmetric", "is_triangular_mask", "has_each_column_twice")
SINUSOIDS = {
    "interleaved": tables.positions(500, 64),
    "in halves": tables.positions(1500, 384, interleaved=False),
    "short": tables.positions(5, 8)[None],
    "with a padding row": tables.positions(66, 16) * (np.arange(66) != 1)[:, None],
    "scaled": 0.1 * tables.positions(64, 32) + 0.03,
    "cosines alone": tables.positions(128, 32, interleaved=False)[:, 16:],
    "windowed Fourier basis": tables.fourier_basis(400)[:, None],
    "cosine basis": tables.cosine_basis(40, 13),
}


def int8(values):
    scale = np.full((1,) * values.ndim, np.abs(values).max() / 127, np.float32)
    return Quantized(np.round(values / scale).astype(np.int8), scale, 0 * scale, 0 * scale)


@pytest.mark.parametrize("stored_as", [np.float32, np.float16])
@pytest.mark.parametrize("name", SINUSOIDS)
def test_sinusoids_are_recognised(name, stored_as):
    assert Contents(SINUSOIDS[name].astype(stored_as).astype(np.float32)).is_sinusoid_table()


def test_sinusoids_that_have_trained_are_not():
    table = tables.positions(500, 64) + np.random.default_rng(0).normal(0, 0.02, (500, 64))
    assert not Contents(table.astype(np.float32)).is_sinusoid_table()


@pytest.mark.parametrize(
    "values",
    [
        np.linspace(0.1, 0.7, 4),
        0.9 ** np.arange(8),
        np.hamming(400),
        np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)),
        tables.alibi(3, 5),
    ],
    ids=np.shape,
)
def test_progressions(values):
    assert Contents(values.astype(np.float32)).is_progression()


@pytest.mark.parametrize("seed", range(40))
def test_learnt_values_follow_no_formula(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([1, 3, 4, 7, 16, 40], rng.integers(1, 4))) + (8,)
    values = rng.normal(0, 0.1, shape).astype(np.float32)
    pruned, near_one = values * (np.abs(values) > np.median(np.abs(values))), 1 + values / 1000
    for tensor in (values, int8(values), pruned, near_one):
        assert not [formula for formula in FORMULAS if getattr(Contents(tensor), formula)()]


def test_a_large_weight_is_only_sampled():
    contents = Contents(int8(np.random.default_rng(0).normal(size=(300, 200))))
    assert contents.fill is None
    assert not any(getattr(contents, formula)() for formula in (*FORMULAS, "is_round", "is_sparse"))
    assert "values" not in vars(contents)
