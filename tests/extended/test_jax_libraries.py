import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen, nnx

from mstrain import Model, ModelError
from mstrain.passes.analysis.roles import Role, find_roles, with_role
from tests.formats.jaxpr.checks import assert_same_as_jax, normal
from tests.helpers import op_types

IMAGES = normal(3, 8, 8, 2)
TOKENS = np.random.default_rng(0).integers(7, size=(3, 5), dtype=np.int32)


def filled(shapes):
    """Positive, varied values for each float leaf, so that no variance, bias or scale is trivial."""
    rng = np.random.default_rng(0)

    def fill(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        low = 0.2 if leaf.ndim < 2 else -0.7
        return rng.uniform(low, 0.7, leaf.shape).astype(leaf.dtype)

    return jax.tree.map(fill, shapes)


def names(model, role):
    return with_role(find_roles(model.graph, model.roles), role)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.BatchNorm(use_running_average=True)(linen.Conv(4, (3, 3))(x)))
        x = linen.GroupNorm(2)(linen.avg_pool(linen.max_pool(x, (2, 2)), (2, 2), (2, 2)))
        x = linen.LayerNorm()(linen.gelu(linen.Conv(4, (3, 3), feature_group_count=4)(x)))
        return linen.softmax(linen.Dense(3)(linen.Dropout(0.5, deterministic=True)(x.mean((1, 2)))))


def linen_variables(module, x):
    return filled(jax.eval_shape(module.init, jax.random.key(0), x))


def test_a_linen_network_is_whole_ops():
    model = assert_same_as_jax(LinenNet().apply, linen_variables(LinenNet(), IMAGES), IMAGES)
    expected = "Conv BatchNorm Activation MaxPool AvgPool GroupNorm Conv Activation LayerNorm Reduce MatMul Softmax"
    assert op_types(model.graph) == expected.split()
    assert names(model, Role.STATISTIC) == ("batch_stats.BatchNorm_0.mean", "batch_stats.BatchNorm_0.var")
    assert set(names(model, Role.WEIGHT)) == {name for name in model.graph.tensors if name.startswith("params.")}


def test_statistics_that_a_function_closes_over_stay_constant():
    variables = linen_variables(LinenNet(), IMAGES)
    model = assert_same_as_jax(
        lambda p, x: LinenNet().apply({**variables, "params": p}, x), variables["params"], IMAGES
    )
    assert "BatchNorm" in op_types(model.graph)
    assert names(model, Role.STATISTIC) == ()
    assert set(names(model, Role.WEIGHT)) == set(model.weights)


class LinenText(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(7, 4)
        x = embed(ids)
        x = x + linen.MultiHeadDotProductAttention(2)(linen.RMSNorm()(x), mask=linen.make_causal_mask(ids))
        return embed.attend(linen.RNN(linen.GRUCell(4))(x)[:, -1])


def test_linen_attention_recurrence_and_tied_weights():
    graph = assert_same_as_jax(LinenText().apply, linen_variables(LinenText(), TOKENS), TOKENS).graph
    assert {"Softmax", "Scan"} <= set(op_types(graph))
    assert ("params.Embed_0.embedding", *graph.input_names) in [node.inputs for node in graph.nodes]


def test_an_nnx_network_is_whole_ops():
    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.Conv(2, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.silu, nnx.Dropout(0.5, rngs=rngs)
        module = nnx.Sequential(*layers, lambda x: x.reshape(x.shape[0], -1), nnx.Linear(256, 3, rngs=rngs))
        module.eval()
        return module

    structure, state, rest = nnx.split(build(), (nnx.Param, nnx.BatchStat), ...)
    model = assert_same_as_jax(
        lambda p, x: nnx.merge(structure, p, rest)(x), filled(jax.eval_shape(lambda: state)), IMAGES
    )
    assert op_types(model.graph) == ["Conv", "BatchNorm", "Activation", "Reshape", "MatMul"]
    assert names(model, Role.STATISTIC) == ("layers.1.mean.value", "layers.1.var.value")


def equinox_network(mode):
    key = jax.random.key(0)
    layers = [
        eqx.nn.Conv2d(2, 4, 3, key=key),
        eqx.nn.BatchNorm(4, "batch", mode=mode),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.MaxPool2d(2),
        eqx.nn.AvgPool2d(2, 2),
        eqx.nn.GroupNorm(2, 4),
        eqx.nn.Lambda(jax.numpy.ravel),
        eqx.nn.LayerNorm(16),
        eqx.nn.Linear(16, 3, key=key),
    ]
    return eqx.nn.Sequential(layers)


@pytest.mark.parametrize(("mode", "steps"), [("ema", 0), ("batch", 0), ("batch", 30)])
def test_an_equinox_network_is_whole_ops(mode, steps):
    shapes = eqx.filter_eval_shape(eqx.nn.make_with_state(equinox_network), mode)
    both = eqx.nn.inference_mode(filled(shapes))
    arrays, static = eqx.partition(both, eqx.is_inexact_array)
    static = jax.tree.map(lambda leaf: np.int32(steps) if eqx.is_array(leaf) else leaf, static)

    def apply(p, x):
        network, state = eqx.combine(p, static)
        return jax.vmap(lambda image: network(image, state)[0], axis_name="batch")(x)

    model = assert_same_as_jax(apply, arrays, IMAGES.transpose(0, 3, 1, 2))
    layers = [op for op in op_types(model.graph) if op not in ("Transpose", "Reshape") and not (steps and op == "Div")]
    assert layers == ["Conv", "BatchNorm", "Activation", "MaxPool", "AvgPool", "GroupNorm", "LayerNorm", "MatMul"]
    assert set(names(model, Role.WEIGHT)) == {name for name in model.graph.tensors if name.startswith("0.")}
    assert len(names(model, Role.STATISTIC)) == (0 if steps else 2)


def test_equinox_attention_on_tokens():
    def build():
        key = jax.random.key(0)
        return (
            eqx.nn.Embedding(7, 4, key=key),
            eqx.nn.MultiheadAttention(2, 4, key=key),
            eqx.nn.MLP(4, 2, 3, 1, key=key),
        )

    arrays, static = eqx.partition(filled(eqx.filter_eval_shape(build)), eqx.is_array)

    def one(p, ids):
        embed, attend, head = eqx.combine(p, static)
        x = jax.vmap(embed)(ids)
        return jax.vmap(head)(attend(x, x, x))

    graph = assert_same_as_jax(jax.vmap(one, (None, 0)), arrays, TOKENS).graph
    assert graph.nodes[0].inputs == ("0.weight", *graph.input_names)


class LinenRegularized(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        norm = linen.BatchNorm(not train, momentum=0.95)
        x = linen.elu(norm(linen.Conv(4, (3, 3))(linen.relu(norm(linen.Conv(4, (3, 3))(x))))))
        x = linen.Dropout(0.2, broadcast_dims=(1, 2))(linen.Dropout(0.1)(x, not train), not train)
        x = linen.MultiHeadDotProductAttention(2, dropout_rate=0.3)(x.mean(1), deterministic=not train)
        return linen.Dense(3)(x.mean(1))


def dropout_rates(model):
    return sorted(node.attrs["rate"] for node in model.to_file().graph.nodes if node.op == "Dropout")


def test_linen_in_training_mode(tmp_path):
    net = LinenRegularized()
    variables = filled(jax.eval_shape(lambda: net.init(jax.random.key(0), IMAGES, False)))

    def apply(variables, x):
        return net.apply(variables, x, True, rngs={"dropout": jax.random.key(0)}, mutable="batch_stats")

    model = Model.from_jax(lambda variables, x: apply(variables, x)[0], variables, IMAGES[:1])
    assert dropout_rates(model) == [0.1, 0.2, 0.3]
    np.testing.assert_allclose(model.predict(IMAGES), net.apply(variables, IMAGES, False), rtol=1e-4, atol=1e-5)
    model.compile("sgd", "cross_entropy", learning_rate=1e-5)
    model.train_step(IMAGES, np.arange(3))
    moved = apply(variables, IMAGES)[1]["batch_stats"]["BatchNorm_0"]["mean"]
    np.testing.assert_allclose(model.get_weights()["batch_stats.BatchNorm_0.mean"], moved, rtol=1e-4)
    for name in ("out.onnx", "out.ms"):
        model.export(tmp_path / name)
        np.testing.assert_allclose(Model.load(tmp_path / name).predict(IMAGES), model.predict(IMAGES), rtol=1e-4)


def test_nnx_in_training_mode():
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.4, rngs=rngs))
    structure, state = nnx.split(module)
    model = Model.from_jax(lambda state, x: nnx.merge(structure, state, copy=True)(x), state, IMAGES[:1])
    nodes = model.to_file().graph.nodes
    assert [node.op for node in nodes] == ["MatMul", "BatchNorm", "Dropout"]
    assert (nodes[1].attrs["momentum"], nodes[2].attrs["rate"]) == (0.01, 0.4)
    module.eval()
    np.testing.assert_allclose(model.predict(IMAGES), module(IMAGES), rtol=1e-4, atol=1e-6)


def test_equinox_in_training_mode_drops_but_its_batch_norm_is_refused():
    def dropped(p, x):
        keys = jax.random.split(jax.random.key(0), x.shape[0])
        return jax.vmap(lambda image, key: eqx.nn.Dropout(0.3)(image * p, key=key))(x, keys)

    assert dropout_rates(Model.from_jax(dropped, np.ones(2), IMAGES[:1])) == [0.3]

    def normalized(p, x):
        return jax.vmap(lambda image: p[0](image, p[1])[0], axis_name="batch")(x)

    with pytest.raises(ModelError, match="in inference mode"):
        Model.from_jax(normalized, eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch"), IMAGES[:1])
