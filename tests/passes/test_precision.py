import numpy as np
import pytest

from mstrain.passes.precision import compute_in_half_precision
from tests.helpers import op_types, run_graph
from tests.passes.random_graphs import FLOAT, Net, seeded_inputs


@pytest.mark.parametrize(("dtype", "rounding"), [("bfloat16", 2**-8), ("float16", 2**-11)])
def test_only_products_of_floats_are_rounded(dtype, rounding):
    net = Net(x=(4, 4))
    counts = net.constant(np.full((2, 2), 1001))
    before = net.done(net.relu(net.add("MatMul", "x", "x")), net.add("MatMul", counts, counts))
    after, x = compute_in_half_precision(before, dtype), seeded_inputs(before)["x"]
    product = ["Float16Product"] if dtype == "float16" else ["CastToHalf", "MatMul", "Cast"]
    assert op_types(after) == [*product, "Activation", "MatMul"]
    y, total = run_graph(after, x)
    assert y.dtype == FLOAT
    assert 0 < np.abs(y - np.maximum(x @ x, 0)).max() < 3 * rounding * (np.abs(x) @ np.abs(x)).max()
    assert (total == 2 * 1001**2).all()


@pytest.mark.parametrize("sizes", [(1e20, 1e20), (1e-20, 1e-20), (1e9, 1e-9), (0, 0)])
def test_a_float16_product_keeps_rows_of_any_size(sizes):
    net = Net(x=(2, 4), w=(4, 3))
    before = net.done(net.add("MatMul", "x", "w"))
    x, w = (np.abs(seeded_inputs(before)[name]) for name in "xw")
    x *= np.float32(sizes)[:, None]
    np.testing.assert_allclose(run_graph(compute_in_half_precision(before, "float16"), x, w)[0], x @ w, rtol=2**-10)
