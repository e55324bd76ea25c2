import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mstrain.graph import Builder, TensorSpec, validate
from mstrain.passes.rewriter import Rewriter
from mstrain.passes.specialize import specialize
from mstrain.session.programs.program import Program
from mstrain.session.programs.spec import Goal, ProgramSpec
from mstrain.session.store import Store, filter_perms
from tests.models import FLOAT, Sketch

SHAPE = (5, 2, 6, 6)
SPECS = [TensorSpec(name, SHAPE, FLOAT) for name in ("left", "right")]
STATISTICS = ("bn.mean", "bn.var")


def encoder(seed=0, width=4):
    s = Sketch(seed, x=SHAPE[1:])
    y = s.act(s.norm(s.conv("x", "conv", 2, 8), "bn", 8))
    y = s.dense(s.add("Reduce", y, kind="mean", axes=(2, 3)), "fc", 8, width)
    variables = frozenset(s.tensors)
    return s.graph(s.specs, [s.add("Mul", y, s.constant(2.0))], variables=variables)


def encode(weights, x):
    """The same in JAX, with batch statistics, which it returns too."""
    y = jax.lax.conv(x, weights["conv.weight"], (1, 1), "SAME").transpose(0, 2, 3, 1)
    statistics = y.mean((0, 1, 2)), y.var((0, 1, 2), ddof=1)
    with jax.numpy_rank_promotion("allow"):
        y = (y - statistics[0]) / jnp.sqrt(y.var((0, 1, 2)) + 1e-5) * weights["bn.weight"] + weights["bn.bias"]
        return 2 * (jnp.tanh(y).mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]), statistics


def test_two_calls_share_variables_and_sum_their_gradients():
    model, builder = encoder(), Builder(["left", "right"])
    (a,), (b,) = builder.inline(model, ["left"]), builder.inline(model, ["right"])
    loss = builder.add("Reduce", builder.add("Mul", a, builder.add("Square", b)), kind="mean")
    graph = validate(builder.graph(SPECS, [loss, builder.constant(5.0)]))
    assert graph.variables == model.variables

    trainable = tuple(sorted(model.variables.difference(STATISTICS)))
    store = Store(filter_perms(graph, trainable))
    store.write({name: model.tensors[name] for name in model.variables})
    options = {"perms": store.perms, "reported": 2, "trainable": trainable, "moving": frozenset(STATISTICS)}
    inputs = dict(zip(graph.input_names, np.random.default_rng(1).normal(size=(2, *SHAPE)).astype(np.float32)))
    _, *gradients = Program(ProgramSpec(Goal.GRADIENTS, graph, (SHAPE, SHAPE), **options))(store, inputs)

    def judge(weights):
        return jnp.mean(encode(weights, inputs["left"])[0] * encode(weights, inputs["right"])[0] ** 2)

    weights = store.read_all(trainable)
    expected = jax.grad(judge)(weights)
    for name, gradient in zip(trainable, gradients, strict=True):
        np.testing.assert_allclose(store.to_source(name, gradient), expected[name], rtol=1e-4, atol=1e-6)

    # As in PyTorch, each call moves BatchNorm's statistics in turn.
    running = np.array([store.read(name) for name in STATISTICS])
    for x in inputs.values():
        running = 0.9 * running + 0.1 * np.array(encode(weights, x)[1])
    Program(ProgramSpec(Goal.TRAIN, graph, (SHAPE, SHAPE), **options))(store, inputs)
    np.testing.assert_allclose([store.read(name) for name in STATISTICS], running, rtol=1e-5)


def test_a_call_shares_variables_with_the_graph_that_it_extends():
    model = encoder()
    builder = Builder.extending(model)
    builder.inline(model, ["x"])
    assert builder.tensors.keys() - model.tensors.keys() == {"constant_1"}


def test_a_rewriter_shares_its_own_variables_and_keeps_new_ones():
    model = specialize(encoder(), [SHAPE])
    builder = Rewriter(model)
    builder.keep(*model.nodes)
    tied, apart = (builder.inline(graph, ["x"]) for graph in (model, model.renamed({"fc.bias": "other"})))
    assert validate(builder.finish(outputs=(*tied, *apart))).variables == model.variables | {"other"}


def test_renamed_variables_stay_apart():
    student, teacher, builder = encoder(0), encoder(1), Builder(["x"])
    builder.inline(student, ["x"])
    builder.inline(teacher.renamed({name: f"teacher/{name}" for name in teacher.variables}), ["x"])
    np.testing.assert_array_equal(builder.tensors["fc.weight"], student.tensors["fc.weight"])
    np.testing.assert_array_equal(builder.tensors["teacher/fc.weight"], teacher.tensors["fc.weight"])


def test_a_variable_that_cannot_be_shared_is_refused():
    with pytest.raises(ValueError, match=r"'fc.bias' is float32\(4,\) here, not float32\(3,\)"):
        Builder.extending(encoder()).inline(encoder(width=3), ["x"])
    with pytest.raises(ValueError, match=r"'fc\.bias' has the name of another value"):
        Builder(["x", "fc.bias"]).inline(encoder(), ["x"])
