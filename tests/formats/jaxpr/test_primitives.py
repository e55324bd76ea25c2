import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.formats.jaxpr.checks import assert_same_as_jax, normal

IDS = np.array([[0, 3, -1], [2, 2, 1]])


def ids(x):
    return jnp.argsort(x[:, :, 0], axis=1)[:, :2]


def conv(x, w, strides=(1,), pads=((1, 1),), spread=None, dilation=None, spec=("NWC", "WIO", "NWC"), groups=1):
    return lax.conv_general_dilated(x, w, strides, pads, spread, dilation, spec, groups)


# Each takes x[batch, 4, 6], which depends on a weight, and the weight w[2, 6, 6].
CASES = {
    "arithmetic": lambda x, w: [
        jnp.exp2(x) - jnp.cbrt(x) + jnp.arctan2(x, x[:, ::-1]) + jax.scipy.special.erfc(x) + x**3 + (x * x + 1) ** -1,
        lax.round(x * 3) + jnp.round(x) + jnp.clip(x, -0.5, 0.2) + x % 0.7 + jnp.logaddexp(x, w[0, 0]),
        ((x > 0) & ~(x > 1)) ^ (x < -1),
        (x * 5).astype(int) // 2 | 1,
        lax.select_n((x > 0).astype(int) + (x > 1), x, -x, 2 * x),
    ],
    "reductions": lambda x, w: [
        x.max(1) + x.min(1) + x.prod(1) + x.std(1) + jax.nn.logsumexp(x, 1),
        x.argmax(1) - x.argmin(1),
        (x > 0).any(2),
        jnp.cumsum(x, 1) + lax.cumprod(x, 2, reverse=True) + jnp.sort(x, 1),
        *lax.top_k(x, 2),
    ],
    "shapes": lambda x, w: [
        jnp.stack(jnp.split(x, 2, 2), 1),
        jnp.tile(x, (2, 1)).swapaxes(1, 2).reshape(len(x.shape), -1),
        jnp.concatenate([jnp.broadcast_to(w[0, :1], (x.shape[0], 1, 6)), jnp.flip(x, 1)], 1),
        lax.pad(x, 0.5, [(0, 0, 0), (1, -1, 0), (-1, 2, 2)]),
        jnp.pad(x, ((0, 0), (1, 2), (0, 0)), "reflect"),
        jnp.unstack(x, axis=1)[2] * jnp.tril(jnp.ones((6, 6)))[3],
        jnp.repeat(x, 2, 1) + jax.image.resize(x, (x.shape[0], 8, 6), "linear"),
    ],
    "across the batch": lambda x, w: [
        x - x.mean(0),
        x[::2],
        x[-1],
        x.reshape(-1, 6) @ x.reshape(-1, 6).T,
        jnp.roll(x, 1, 0),
    ],
    "gathers": lambda x, w: [
        x[:, 0, 1:5:2] + x[:, -1, :2],
        x[:, IDS],
        w[0][ids(x)] + jnp.take(w[1], ids(x) - 2, axis=0) + jnp.take(w[1], ids(x) * 9, axis=0, mode="clip"),
        jnp.take(w[0], ids(x) * 3, axis=1, fill_value=7),
        x[jnp.arange(x.shape[0]), ids(x)[:, 0]],
        jnp.take_along_axis(x, ids(x)[..., None], 1),
        jax.vmap(lambda row, i: lax.dynamic_slice(row, (i[0], i[1]), (2, 3)))(x, ids(x)),
        lax.dynamic_slice_in_dim(x, ids(x)[0, 0], 2, 1),
        jax.nn.one_hot(ids(x), 4),
    ],
    "scatters": lambda x, w: [
        x.at[:, 1].set(0).at[:, IDS].add(x[:, None, :3]),
        jax.vmap(lambda row, i: row.at[i * 2].max(0.1))(x, ids(x)),
        lax.dynamic_update_slice(x, x[:, :2, :3] * 2, (0, ids(x)[0, 0], 9)),
    ],
    "products": lambda x, w: [
        jnp.einsum("btc,hcd->bhtd", x, w),
        jnp.einsum("hdc,btc->tdhb", w, x),
        jnp.einsum("btc,bsc->bts", x, x),
        jnp.einsum("btc,btd->bdc", x, x),
        jnp.einsum("btc,tc->b", x, w[0, :4]),
        x @ w[0, 0],
    ],
    "convolutions": lambda x, w: [
        conv(x, w, (2,), ((-1, 2),), dilation=(2,)),
        conv(x, w[:, :3], groups=2, spec=("NWC", "WIO", "CNW")),
        conv(x, w[:, :4, :3], spec=("NCW", "OIW", "NCW")),
        conv(x, w[:, :2], (2,), ((3, 0),), (3,), (2,), groups=3),
        lax.conv_transpose(x, w, (2,), "SAME"),
    ],
    "pools": lambda x, w: [
        lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 1), (1, 2, 1), "SAME"),
        lax.reduce_window(x, jnp.inf, lax.min, (1, 1, 3), (1, 1, 2), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (1, 2, 3), (1, 1, 2), ((0, 0), (1, 0), (1, 1))),
    ],
    "calls and branches": lambda x, w: [
        jax.jit(jax.checkpoint(lambda x: lax.stop_gradient(x) * x))(x),
        lax.cond(x.sum() > 0, lambda: x @ w[0], lambda: jnp.ones_like(x)),
        *(lax.switch((x.sum() > -1e9) * i, [jnp.sin, lambda x: x @ w[1], jnp.cos], x) for i in range(3)),
    ],
    "scans": lambda x, w: [
        *lax.scan(
            lambda h, row: (jnp.tanh(h @ w[0] + row), h), jnp.zeros((x.shape[0], 6)), x.swapaxes(0, 1), reverse=True
        ),
        lax.scan(lambda h, layer: (jnp.tanh(h @ layer).reshape(x.shape[0], 4, 6), None), x, w)[0],
        lax.fori_loop(0, 3, lambda i, h: h * 0.5 + i, x),
        lax.map(lambda row: row * row.sum() * x.shape[0], x),
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    params = {"gain": normal(6, seed=1), "w": normal(2, 6, 6, seed=2)}
    model = assert_same_as_jax(lambda p, x: CASES[case](x * p["gain"], p["w"]), params, normal(3, 4, 6))
    assert model.graph.inputs[0].shape == ("batch", 4, 6)


def test_loops_of_unknown_length():
    def grow(x, gain):
        return lax.while_loop(lambda h: jnp.abs(h).sum() < 100 * gain, lambda h: h * (1 + gain), x)

    def apply(p, x):
        return grow(x, p["gain"]), jax.vmap(grow, (0, None))(x, p["gain"])

    assert_same_as_jax(apply, {"gain": np.float32(0.5)}, normal(3, 4), differentiate=False)
