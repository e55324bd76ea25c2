import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mstrain.errors import ModelError
from mstrain.formats.jaxpr import read
from mstrain.passes.forward_only import forward_only
from tests.formats.jaxpr.checks import assert_same_as_jax, normal
from tests.helpers import op_types, run_graph

ACTIVATIONS = [
    (jax.nn.relu, "relu"),
    (lambda x: jnp.maximum(x, 0), "relu"),
    (jax.nn.relu6, "relu6"),
    (lambda x: jax.nn.leaky_relu(x, 0.2), "leaky_relu"),
    (jax.nn.sigmoid, "sigmoid"),
    (lambda x: 1 / (1 + jnp.exp(-x)), "sigmoid"),
    (lambda x: jax.nn.elu(x, 0.5), "elu"),
    (jax.nn.selu, "selu"),
    (jax.nn.gelu, "gelu_tanh"),
    (lambda x: jax.nn.gelu(x, approximate=False), "gelu"),
    (jax.nn.silu, "swish"),
    (jax.nn.hard_sigmoid, "hard_sigmoid"),
    (jax.nn.hard_swish, "hard_swish"),
    (jax.nn.softplus, "softplus"),
    (jax.nn.soft_sign, "softsign"),
    (lambda x: (x + abs(x)) / 2, "relu"),
    (lambda x: jnp.clip(x, 0, 6), "relu6"),
    (lambda x: jnp.maximum(x, 0.1 * x), "leaky_relu"),
    (lambda x: jnp.maximum(0, x) + jnp.minimum(0, jnp.exp(x) - 1), "elu"),
    (lambda x: 1 - jax.nn.sigmoid(-x), "sigmoid"),
    (lambda x: jnp.where(x > 20, x, jnp.log1p(jnp.exp(x))), "softplus"),
    (lambda x: jnp.exp(jax.nn.log_sigmoid(x)), "sigmoid"),
]


def gated(*functions):
    return lambda p, x: [function(x * p["gain"]) for function in functions]


GAIN = {"gain": 3 * normal(5, seed=1)}


def test_activations_become_one_node_each():
    functions, kinds = zip(*ACTIVATIONS)
    graph = assert_same_as_jax(gated(*functions), GAIN, normal(4, 5)).graph
    assert op_types(graph) == ["Mul", "Activation"] * len(kinds)
    assert tuple(node.attrs["kind"] for node in graph.nodes[1::2]) == kinds


def test_near_misses_keep_their_own_values():
    def unbiased(x):
        return (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, ddof=1, keepdims=True) + 1e-5)

    def detached(x):
        return (x - jax.lax.stop_gradient(x.mean(1, keepdims=True))) / jnp.sqrt(x.var(1, keepdims=True) + 1e-5)

    misses = [
        lambda x: jnp.clip(x, 0, 1000),
        lambda x: x * jax.nn.sigmoid(1.702 * x),
        lambda x: jnp.where(x > 2, x, jnp.log1p(jnp.exp(x))),
        lambda x: x * jax.lax.stop_gradient(jax.nn.sigmoid(x)),
        lambda x: jnp.exp(x / 9) / jnp.exp(x / 8).sum(1, keepdims=True),
        unbiased,
        detached,
    ]
    graph = assert_same_as_jax(gated(*misses), GAIN, normal(4, 5)).graph
    assert "Minimum" in op_types(graph)
    assert {"LayerNorm", "Softmax"}.isdisjoint(op_types(graph))


def test_softmax_and_a_norm_over_a_middle_axis():
    def standardized(x):
        return (x - x.mean(1, keepdims=True)) / (x.var(1, keepdims=True) + 1e-5) ** 0.5

    apply = gated(jax.nn.softmax, lambda x: jax.nn.log_softmax(x, 1), standardized)
    graph = assert_same_as_jax(apply, GAIN, normal(2, 3, 4, 5)).graph
    assert set(op_types(graph)) == {"Mul", "Softmax", "LogSoftmax", "Transpose", "LayerNorm"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.maximum(x, 1e-7),
        lambda x: jnp.where(abs(x - 1.234) < 1e-3, 0, jnp.maximum(x, 0)),
        lambda x: jnp.where(x == 0, 1, jnp.maximum(x, 0)),
    ],
    ids=["floor", "notch", "one point"],
)
def test_a_relu_with_any_exception_keeps_it(function):
    x = np.float32([[-1, 0, 1.234, 2, 7]])
    np.testing.assert_array_equal(run_graph(read(lambda p, x: function(x), {}, [x]).graph, x)[0], function(x))


def test_a_norm_over_a_mean_of_means():
    def average(x):
        return x.mean(-1, keepdims=True).mean(-2, keepdims=True)

    def standardized(x):
        centred = x - average(x)
        return centred / jnp.sqrt(average(centred**2) + 1e-5)

    assert op_types(assert_same_as_jax(gated(standardized), GAIN, normal(2, 3, 4, 5)).graph) == ["Mul", "LayerNorm"]


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x.mean(1, keepdims=True).mean(3), 1),
        (lambda x: x.mean(1, keepdims=True).mean((1, 2)), 1),
        (lambda x: x.mean(1).reshape(-1, 5, 1, 4).mean(3), 2),
        (lambda x: (rows := x.mean(3, keepdims=True)) - rows.mean(2, keepdims=True), 2),
    ],
    ids=["other axis", "same axis", "regrouped", "shared"],
)
def test_means_merge_only_where_the_first_is_kept_in_place_and_unshared(function, count):
    assert op_types(assert_same_as_jax(gated(function), GAIN, normal(2, 3, 4, 5)).graph).count("Reduce") == count


def test_a_mean_that_is_reshaped_back_is_the_output_itself():
    apply = gated(lambda x: x.mean((1, 2), keepdims=True).reshape(x.shape[0], -1))
    assert op_types(assert_same_as_jax(apply, GAIN, normal(2, 3, 4, 5)).graph) == ["Mul", "Reduce"]


def group_norm(axis, spread):
    """Two groups of the six channels on `axis`. `spread` gives each channel the moment of a group."""

    def apply(x):
        grouped = x.reshape(*x.shape[:axis], 2, 3, *x.shape[axis + 1 :])
        axes = tuple(each for each in range(1, grouped.ndim) if each != axis)
        shape = [x.shape[0], *(6 if each == axis else 1 for each in range(1, x.ndim))]
        mean, var = (spread(moment).reshape(shape) for moment in (grouped.mean(axes), grouped.var(axes)))
        return (x - mean) * jax.lax.rsqrt(var + 1e-5)

    return lambda p, x: apply(x * p["gain"])


@pytest.mark.parametrize("axis", [1, 2])
def test_group_norm_needs_each_moment_on_its_own_channels(axis):
    gain, x = {"gain": normal(6)}, normal(3, 6, 6)
    repeated = assert_same_as_jax(group_norm(axis, lambda moment: jnp.repeat(moment, 3, 1)), gain, x)
    assert op_types(repeated.graph) == ["Mul", "GroupNorm"]
    tiled = group_norm(axis, lambda moment: jnp.broadcast_to(moment[:, None], (moment.shape[0], 3, 2)))
    assert "GroupNorm" not in op_types(assert_same_as_jax(tiled, gain, x).graph)


@pytest.mark.parametrize("swapped", [False, True])
def test_moments_must_meet_their_own_rows(swapped):
    def standardized(x):
        source = x.swapaxes(1, 2) if swapped else x
        return (x - source.mean(-1, keepdims=True)) / jnp.sqrt(source.var(-1, keepdims=True) + 1e-5)

    graph = assert_same_as_jax(gated(standardized), GAIN, normal(2, 5, 5, 5)).graph
    assert ("LayerNorm" in op_types(graph)) != swapped


def test_a_parameter_is_no_coefficient_and_a_shared_result_keeps_its_bias_apart():
    def apply(p, x):
        y = x @ p["w"]
        return y * jax.nn.sigmoid(p["beta"] * y), y + p["b"]

    params = {"w": normal(5, 5), "b": normal(5), "beta": np.float32(1)}
    assert op_types(assert_same_as_jax(apply, params, normal(4, 5)).graph) == [
        "MatMul",
        "Mul",
        "Activation",
        "Mul",
        "Add",
    ]


@pytest.mark.parametrize("shape", [(3, 1, 1), (4, 1), (5,)])
def test_statistics_on_any_axis_are_not_weights(shape):
    def apply(p, x):
        return p["gain"] * (x - p["centre"]) * jax.lax.rsqrt(1e-3 + p["spread"])

    params = {"gain": normal(*shape), "centre": normal(*shape, seed=1), "spread": normal(*shape, seed=2) ** 2}
    assert assert_same_as_jax(apply, params, normal(2, 3, 4, 5)).weights == ("gain",)


@jax.custom_vjp
def clipped_gradient(x, limit):
    return x


clipped_gradient.defvjp(lambda x, limit: (x, limit), lambda limit, dy: (jnp.clip(dy, -limit, limit), None))
straight_through = jax.custom_jvp(lambda x: jnp.round(x))
straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))
steep_relu = jax.custom_jvp(jax.nn.relu)
steep_relu.defjvps(lambda dx, y, x: 2 * dx)


def test_custom_derivatives_are_honoured_and_leave_inference_graphs():
    apply = gated(lambda x: clipped_gradient(x, 0.1), straight_through, steep_relu)
    graph = assert_same_as_jax(apply, GAIN, normal(4, 5)).graph
    assert op_types(graph).count("CustomDerivative") == 3
    assert "CustomDerivative" not in op_types(forward_only(graph))
    np.testing.assert_array_equal(run_graph(forward_only(graph), normal(4, 5)), run_graph(graph, normal(4, 5)))


def test_names_roles_and_dtypes():
    table = normal(5, 5)

    def apply(p, image, ids, temperature):
        hidden = image @ p["layers"][0]["w"] @ table @ p["layers"][0]["w"] @ table * p["gain"]
        return {"logits": hidden / temperature, "rows": p["layers"][0]["w"][p["order"][ids]], "same": image}

    params = {"layers": [{"w": normal(5, 5)}], "gain": 2.0, "order": np.arange(5), "unused": normal(2), "mode": "eval"}
    model = read(apply, params, [np.ones((2, 5)), np.zeros(2, np.int64), np.float32(1)])
    assert set(model.weights) == {"layers.0.w", "gain", "unused"}
    assert sum(model.graph.tensors[name].shape == (5, 5) for name in model.roles.keys() - model.weights) == 1
    assert model.graph.inputs == (
        ("image", ("batch", 5), "float32"),
        ("ids", ("batch",), "int64"),
        ("temperature", (), "float32"),
    )
    assert model.outputs == tuple((name, ("batch", 5), "float32") for name in ("logits", "rows", "same"))


def test_a_function_that_needs_a_number_keeps_the_examples_batch():
    model = read(lambda p, x: x.reshape(int(x.shape[0]), -1) * p, np.float32(2), [normal(3, 2, 2)])
    assert model.graph.inputs[0].shape == (3, 2, 2)


def test_every_unsupported_primitive_that_matters_is_listed():
    def apply(p, x):
        jax.lax.lgamma(x)
        return jax.lax.digamma(x) * jax.random.normal(jax.random.key(0), x.shape[1:])

    with pytest.raises(ModelError, match=r"(?s)digamma.*deterministic") as caught:
        read(apply, {}, [normal(1, 2)])
    assert "lgamma" not in str(caught.value)


@pytest.mark.parametrize(
    ("apply", "params", "inputs", "error", "message"),
    [
        (None, {}, [normal(1)], TypeError, "apply"),
        (jnp.add, 1.0, [], ValueError, "example input"),
        (jnp.add, 1.0, ["text"], TypeError, "example input 0"),
        (jnp.add, {"a.b": 1.0, "a": {"b": 1.0}}, [normal(1)], ValueError, "'a.b'"),
        (lambda p, x: None, {}, [normal(1)], ModelError, "no array"),
    ],
)
def test_bad_arguments(apply, params, inputs, error, message):
    with pytest.raises(error, match=message):
        read(apply, params, inputs)
