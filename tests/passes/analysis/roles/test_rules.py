import numpy as np
import pytest

from mstrain.passes.analysis.roles import Origin, Role, TensorRole, dependents, find_roles, with_role
from tests.passes.analysis.roles import tables
from tests.passes.random_graphs import Net


def weights_of(graph):
    return with_role(find_roles(graph, {}), Role.WEIGHT)


def test_slots_and_preprocessing():
    net = Net(x=(2, 3, 4))
    graph = net.done(net.batch_norm(net.conv(net.add("Sub", "x", net.values(3, 1)), 2)))
    assert weights_of(graph) == tuple(net.weights[1:5])
    assert with_role(find_roles(graph, {}), Role.STATISTIC) == tuple(net.weights[5:])
    stated = {net.weights[0]: TensorRole(Role.WEIGHT), net.weights[1]: TensorRole(Role.CONSTANT)}
    assert with_role(find_roles(graph, stated), Role.WEIGHT) == (net.weights[0], *net.weights[2:5])


@pytest.mark.parametrize(
    ("values", "trains"),
    [
        pytest.param([0.1, 0.2], True, id="position embedding"),
        pytest.param([1.0, 1.0], True, id="layer scale"),
        pytest.param([0.5], False, id="scalar"),
        pytest.param([0.0, 1.0], False, id="mask"),
        pytest.param([0.0, -np.inf], False, id="additive mask"),
        pytest.param([[0.1, 0.2]] * 3, False, id="one copy for each example"),
    ],
)
def test_a_tensor_outside_any_slot(values, trains):
    net = Net(x=(3, 4))
    other = net.constant(values)
    graph = net.done(net.add("Add", net.add("MatMul", "x", net.values(4, 2)), other))
    assert (other in weights_of(graph)) == trains


def test_reading_a_type_is_no_dependence():
    net = Net(x=(2,))
    outputs = net.add("Shape", "x"), net.add("CastLike", net.constant(1), "x"), net.add("CastLike", "x", "x")
    assert dependents(net.done(*outputs), ["x"]) == {"x", outputs[2]}


@pytest.mark.parametrize(
    ("outputs", "shape", "has_bias", "trains"),
    [
        (1, (1,), False, True),
        (1, (1, 1), False, True),
        (1, (), False, False),
        (2, (1,), False, False),
        (1, (1,), True, False),
    ],
)
def test_the_bias_of_a_layer_with_one_output(outputs, shape, has_bias, trains):
    net = Net(x=(3, 5, 4))
    product = net.add("MatMul", "x", net.add("Transpose", net.values(outputs, 4)), *[net.values(1)] * has_bias)
    graph = net.done(net.add("Add", bias := net.values(*shape), product))
    assert (bias in weights_of(graph)) == trains


def reasons(net, output, origins=None):
    """Why each tensor of several elements, or with a name of its own, is a constant."""
    graph = net.done(output)
    return {
        name: reason
        for name, (role, reason) in find_roles(graph, {}, origins).items()
        if role == Role.CONSTANT and (graph.tensors[name].size > 1 or not name.startswith("constant"))
    }


def dense(net, x, outputs):
    return net.add("MatMul", x, net.values(net.shape(x)[-1], outputs), net.values(outputs))


def test_a_mel_front_end_and_the_statistics_behind_it():
    net = Net(x=(2, 3, 64))
    spectrum = net.add("MatMul", "x", net.store("a", tables.fourier_basis(64)), transpose_b=True)
    energies = net.add("MatMul", net.add("Square", spectrum), net.store("b", net.rng.uniform(0, 1, (66, 20))))
    levels = net.add("Log", net.add("Clip", energies, net.constant(1e-10)))
    cepstrum = net.add("MatMul", levels, net.store("c", tables.cosine_basis(20, 13)))
    centred = net.add("Sub", cepstrum, net.store("d", net.rng.normal(size=13)))
    assert reasons(net, dense(net, net.add("Mul", centred, net.store("e", net.rng.uniform(1, 2, 13))), 2)) == {
        "a": "a table of sinusoids",
        "b": "a filter bank before a logarithm",
        "c": "a table of sinusoids",
        "d": "preprocessing of an input",
        "e": "preprocessing of an input",
    }


def test_a_layer_with_a_bias_trains_whatever_its_values():
    net = Net(x=(2, 20))
    assert not reasons(net, net.add("MatMul", "x", net.store("a", tables.cosine_basis(20, 13)), net.values(13)))


@pytest.mark.parametrize("folded", [False, True])
def test_a_norm_with_stored_statistics(folded):
    net = Net(x=(2, 4))
    x, (scale, offset) = dense(net, "x", 6), (net.values(6), net.values(6))
    mean, var = net.store("a", net.rng.normal(size=6)), net.store("b", net.rng.uniform(0, 1, 6))
    inverse = net.add("Rsqrt", net.add("Add", var, net.constant(1e-5)))
    if folded:
        factor = net.add("Mul", scale, inverse)
        y = net.add("Add", net.add("Mul", x, factor), net.add("Sub", offset, net.add("Mul", mean, factor)))
    else:
        y = net.add("Add", net.add("Mul", net.add("Mul", net.add("Sub", x, mean), inverse), scale), offset)
    assert reasons(net, y) == {"a": "the mean of a norm with stored statistics", "b": "a variance: its root is taken"}


@pytest.mark.parametrize("learnt", [False, True])
def test_frequencies(learnt):
    net = Net(x=(2, 1))
    frequencies = net.store("a", net.rng.normal(size=4) if learnt else [1, 0.1, 0.004, 0.001])
    y = dense(net, net.add("Sin", net.add("Mul", dense(net, "x", 1), frequencies)), 2)
    assert reasons(net, y) == ({} if learnt else {"a": "the frequencies of a sine"})


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (np.outer([1, 2, 1], [1, 2, 1]) / 16, "a symmetric filter"),
        (np.outer([1, 2, 1], [1, 0, -1]), "a symmetric filter"),
        (np.full((3, 3), 1 / 9), "a filter that sums or averages"),
        (np.outer([0, 1, 0], [0, 1, 0]), None),
        (np.zeros((3, 3)), None),
    ],
)
def test_filters(values, reason):
    net = Net(x=(2, 1, 5, 5))
    y = net.add(
        "Conv", "x", net.store("a", np.float32(values)[None, None]), layout="channels_first", filter_layout="ois"
    )
    assert reasons(net, y).get("a") == reason


@pytest.mark.parametrize(
    ("name", "origin", "trains"),
    [
        ("blocks.0.alpha", None, True),
        ("k", Origin.STATE, True),
        ("eps", Origin.STATE, False),
        ("eps", Origin.PARAMETER, True),
        ("scale", None, False),
    ],
)
def test_a_single_number(name, origin, trains):
    net = Net(x=(2, 4))
    y = net.add("Mul", dense(net, "x", 3), net.store(name, 0.5))
    assert (name not in reasons(net, y, {name: origin} if origin else {})) == trains


def test_the_scale_and_offset_of_a_norm_of_one_channel():
    net = Net(x=(2, 1, 6))
    normalized = net.add("GroupNorm", "x", "", "", groups=1, epsilon=1e-5, layout="channels_first")
    y = net.add("Add", net.add("Mul", normalized, net.store("a", [[1.0]])), net.store("b", [[0.0]]))
    assert not reasons(net, y)


def test_the_centres_and_widths_of_a_radial_basis_are_no_preprocessing():
    net = Net(x=(2, 1, 4))
    scaled = net.add("Div", net.add("Sub", "x", net.values(6, 4)), net.values(6, 4, low=0.5))
    assert not reasons(net, net.add("Square", scaled))


def test_a_weight_that_starts_as_a_formula_shows_by_its_exponential():
    net = Net(x=(2, 4))
    y = net.add("Mul", dense(net, "x", 12), net.add("Exp", net.store("a", np.log(np.arange(1.0, 13)))))
    assert not reasons(net, y, {"a": Origin.STATE})


def test_thresholds_do_not_train():
    net = Net(x=(2, 4))
    x = dense(net, "x", 3)
    y = net.add("Where", net.add("Greater", x, net.store("a", net.rng.normal(size=3))), x, net.constant(0.0))
    assert reasons(net, y) == {"a": "a threshold or an index"}
