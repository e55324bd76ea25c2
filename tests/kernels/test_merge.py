import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mstrain import kernels
from mstrain.kernels import current_target, merge_calls
from mstrain.kernels.operators.matmul import matmul
from mstrain.kernels.operators.stream import stream
from mstrain.kernels.steps import STORE, Do, Source, Step
from tests.kernels.test_bridge import add_in_place, random

pytestmark = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")


def product(a, b):
    return matmul(current_target(), Source(a), b)[0]


def add(a, b):
    return stream(current_target(), Source(a), (Step(Do.ADD, (b,)), *STORE))[0]


def calls(function, *arguments):
    return jax.jit(merge_calls(function)).lower(*arguments).as_text().count("custom_call @mstrain")


def test_neighbours_become_one_call_through_reshapes():
    def function(x, w):
        return product(product(x, w).reshape(2, 4, 8), w).reshape(-1)

    assert calls(function, random(8, 8), random(8, 8)) == 1


def test_values_that_only_kernels_read_stay_out_of_xla():
    def function(x):
        saved = add(x, x)
        return add(saved, add(x, jnp.tanh(add(saved, x))))

    x = random(256, 256)
    with kernels.recording() as used:
        compiled = jax.jit(merge_calls(function)).lower(x).compile()
    assert calls(function, x) == 2
    assert used.workspace_bytes >= x.nbytes
    np.testing.assert_allclose(compiled(x), 3 * x + np.tanh(3 * x), atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_give_the_same_bits(seed):
    moves = [
        add,
        add,
        product,
        lambda a, b: add_in_place(a, 1.0),
        lambda a, b: add_in_place(a.reshape(-1), 2.0).reshape(a.shape),
        lambda a, b: a.T,
        lambda a, b: jax.nn.relu(a),
        lambda a, b: add(a, np.ones(a.shape, np.float32)),
    ]

    def function(state):
        rng, values = np.random.default_rng(seed), list(state.values())
        for _ in range(16):
            first, second = (values[-1 - int(rng.integers(min(5, len(values))))] for _ in range(2))
            values.append(moves[rng.integers(len(moves))](first, second))
        return {"last": values[-1] * 2, "others": (values[-2], values[6], state["a"], 3)}

    state = {"a": random(16, 16) / 8, "b": random(16, 16).T / 8}
    merged = jax.jit(merge_calls(function))
    for _ in range(2):
        jax.tree.map(np.testing.assert_array_equal, merged(state), jax.jit(function)(state))
