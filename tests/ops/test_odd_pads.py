"""Convolutions that crop their input, or pad it by more than their window reaches. XLA would read outside its arrays."""

import jax
import numpy as np
import pytest

from mstrain.ops import OPS


def by_numpy(x, w, dy, pads):
    """The result and both gradients, for a 2x3 window."""
    wide = np.pad(x, [(0, 0), (4, 4), (4, 4), (0, 0)]).astype(np.float64)
    y, d_wide, dw = np.zeros(dy.shape), np.zeros_like(wide), np.zeros(w.shape)
    for a, b in np.ndindex(w.shape[:2]):
        top, left = 4 - pads[0][0] + a, 4 - pads[1][0] + b
        cells = np.s_[:, top : top + dy.shape[1], left : left + dy.shape[2]]
        y += wide[cells] @ w[a, b]
        d_wide[cells] += dy @ w[a, b].T
        dw[a, b] = np.einsum("nhwi,nhwo->io", wide[cells], dy)
    return y, d_wide[:, 4:-4, 4:-4], dw


@pytest.mark.parametrize("horizontal", [(0, 0), (2, 2), (2, 3), (-1, 1), (3, 1)])
@pytest.mark.parametrize("vertical", [(0, 0), (1, 1), (-1, 1), (1, -1), (2, 0), (0, 2)])
def test_result_and_gradients(vertical, horizontal):
    rng, pads = np.random.default_rng(0), (vertical, horizontal)
    shapes = (1, 13, 8, 4), (2, 3, 4, 3), (1, 12 + sum(vertical), 6 + sum(horizontal), 3)
    x, w, dy = (rng.standard_normal(shape, np.float32) for shape in shapes)

    @jax.jit
    def by_xla(x, w, dy):
        return (
            *OPS["Conv"](x, w, pads=pads),
            *OPS["ConvInputGrad"](dy, w, sizes=(13, 8), pads=pads),
            *OPS["ConvWeightGrad"](dy, x, window=(2, 3), pads=pads),
        )

    for got, wanted in zip(by_xla(x, w, dy), by_numpy(x, w, dy, pads), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
