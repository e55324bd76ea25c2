import numpy as np
import onnx.parser
import pytest

from mstrain import Model, ModelError
from mstrain.graph import RANDOM_KEY
from mstrain.ops import run
from mstrain.passes.training_forms import active_dropouts, moving_batch_norms, training_forms
from tests.helpers import op_types
from tests.passes.random_graphs import Net, seeded_inputs

WIDTH = 2000


def layers():
    """Two of Conv, BatchNorm and Dropout, and the weights of each."""
    net, x, weights = Net(x=(3, 2, 4)), "x", []
    for _ in range(2):
        x = net.add("Dropout", net.batch_norm(net.conv(x, 2, bias=False)), rate=0.5)
        weights.append(net.weights[-5:-2])
    return net.done(x), weights


def test_a_frozen_prefix_keeps_its_inference_forms():
    graph, (_, last) = layers()
    moving = {name for node in moving_batch_norms(graph, last) for name in node.inputs[3:]}
    after = training_forms(graph, moving, active_dropouts(graph, last))
    assert op_types(after) == ["Conv", "BatchNorm", "Dropout", "Conv", "BatchNormTraining", "DropoutTraining"]
    assert (after.input_names, set(after.updates)) == (("x", RANDOM_KEY), moving)
    again = training_forms(after, moving, graph.producers.keys() - {after.nodes[2].output(0)})
    assert (op_types(again), again.inputs) == (op_types(after), after.inputs)


@pytest.mark.parametrize("batch", [1, 4])
def test_statistics_move_toward_the_unbiased_variance_if_the_batch_has_one(batch):
    net = Net(x=(batch, 3))
    graph = net.done(net.batch_norm("x"))
    mean, var = net.weights[2:]
    after, given = training_forms(graph, [mean, var], ()), seeded_inputs(graph)
    if batch == 1:
        assert (op_types(after), after.updates) == (["BatchNorm"], {})
    else:
        expected = 0.9 * graph.tensors[var] + 0.1 * given["x"].var(0, ddof=1)
        np.testing.assert_allclose(run(after, given)[after.updates[var]], expected, rtol=1e-5)


def scaled_by_w(nodes):
    """A model of `nodes`, which make `y` from `h = x * w`. All of its tensors are ones."""
    ones = ", ".join(["1"] * WIDTH)
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
    model (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y)
    <float[{WIDTH}] w = {{{ones}}}, float[{WIDTH}] ones = {{{ones}}}, float half = {{0.5}}, int64 two = {{2}},
     bool yes = {{1}}, float[{WIDTH}] mean = {{{ones}}}, float[{WIDTH}] var = {{{ones}}}>
    {{ h = Mul(x, w) {nodes} }}"""
    return Model.load(onnx.parser.parse_model(text).SerializeToString())


def branch(condition, nodes):
    return f"""{condition}
    y = If(c) <then_branch = a () => (float[] p) {{ {nodes} }}, else_branch = b () => (float[] q) {{ q = Neg(h) }}>"""


def loop(nodes, start="h", result="y"):
    return f"""{result} = Loop(two, yes, {start}) <body = g (int64 i, bool on, float[] s) => (bool more, float[] t) {{
        more = Identity(on) {nodes} }}>"""


ON_DATA = "top = ReduceMax <keepdims = 0> (x) c = Greater(top, half)"
ON_SHAPE = "size = Size(x) c = Greater(size, two)"


@pytest.mark.parametrize(
    ("nodes", "draws"),
    [
        pytest.param("mask = Dropout(ones, half) y = Mul(h, mask)", 1, id="of a constant"),
        pytest.param(branch(ON_DATA, "p = Dropout(h, half)"), 1, id="in a branch"),
        pytest.param(branch(ON_SHAPE, "p = Dropout(h, half)"), 1, id="in a branch that folds"),
        pytest.param(loop("t = Dropout(s, half)"), 2, id="in a loop"),
        pytest.param(branch(ON_DATA, loop("t = Dropout(s, half)", result="p")), 2, id="in a loop in a branch"),
    ],
)
def test_dropout_draws_a_new_mask_wherever_it_stands(nodes, draws):
    model, x = scaled_by_w(nodes), np.ones((1, WIDTH), np.float32)
    model.compile("sgd", "mse", learning_rate=1.0, trainable=["w"])
    assert model.evaluate(x, 0 * x, verbose=False)["loss"] == pytest.approx(1)
    loss = model.train_step(x, 0 * x)
    change = 1 - model.get_weights()["w"]
    kept = change > 0
    assert kept.mean() == pytest.approx(0.5**draws, abs=0.04)
    # The backward pass has seen the mask of the forward pass.
    assert loss == pytest.approx(kept.mean() * 4**draws, rel=1e-4)
    np.testing.assert_allclose(change[kept], 2 * 4**draws / WIDTH, rtol=1e-3)


def test_batch_norm_that_would_move_in_a_loop_is_refused():
    model = scaled_by_w(loop("t = BatchNormalization(s, w, ones, mean, var)"))
    with pytest.raises(ModelError, match=r"(?s)freeze_batch_norm=True.*BatchNorm"):
        model.compile("sgd", "mse")
    model.compile("sgd", "mse", freeze_batch_norm=True)
