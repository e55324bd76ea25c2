import numpy as np
import pytest

from mstrain.passes.precision import compute_in_halves
from tests.helpers import op_types, run_graph
from tests.passes.random_graphs import FLOAT, Net, seeded_inputs


@pytest.mark.parametrize(("dtype", "rounding"), [("bfloat16", 2**-8), ("float16", 2**-11)])
def test_only_products_of_floats_are_rounded(dtype, rounding):
    net = Net(x=(4, 4))
    counts = net.constant(np.full((2, 2), 1001))
    before = net.done(net.relu(net.add("MatMul", "x", "x")), net.add("MatMul", counts, counts))
    after, x = compute_in_halves(before, dtype), seeded_inputs(before)["x"]
    assert op_types(after) == ["Halve", "MatMul", "Cast", "Activation", "MatMul"]
    y, total = run_graph(after, x)
    assert y.dtype == FLOAT
    assert 0 < np.abs(y - np.maximum(x @ x, 0)).max() < 3 * rounding * (np.abs(x) @ np.abs(x)).max()
    assert (total == 2 * 1001**2).all()
