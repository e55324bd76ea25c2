"""Each of Lite's ops gives its documented result."""

import jax
import numpy as np
import pytest

from mstrain.formats import ms
from mstrain.formats.ms import schema
from mstrain.formats.ms.reader import SUPPORTED
from mstrain.ops import evaluate
from tests.formats.ms.cases import FORWARD, IMAGE, NINE, POSITIVE, ROW, X, Y, case, normal, sigmoid
from tests.formats.ms.files import File
from tests.helpers import run_graph

DY, P, T = normal(2, 6, seed=2), sigmoid(X), sigmoid(Y)
LABELS, CLASS_WEIGHTS = np.array([5, 1]), POSITIVE[0]
ONE_HOT = np.eye(6)[LABELS]
SOFTMAX = np.exp(X) / np.exp(X).sum(1, keepdims=True)
BCE = -POSITIVE * (T * np.log(P) + (1 - T) * np.log(1 - P))
TOTAL = CLASS_WEIGHTS[LABELS].sum()
SLICED = np.zeros((2, 6))
SLICED[:, 1::2] = DY[:, :3]
ONES = np.ones((1, 3, 3, 1))

TRAINING_OPS = [
    case("AbsGrad", [X, DY], DY * np.sign(X)),
    case("SqrtGrad", [POSITIVE, DY], DY / (2 * POSITIVE)),
    # Lite takes one factor from element 1.
    case("RsqrtGrad", [POSITIVE, DY], -DY * POSITIVE**3 / 2),
    case("LogGrad", [DY, POSITIVE], DY / POSITIVE),
    case("NegGrad", [DY], -DY),
    case("PowerGrad", [DY, POSITIVE], DY * 3 * 2 * (2 * POSITIVE + 1) ** 2, power=3, scale=2, shift=1),
    case("AddGrad", [DY, X, Y[0]], (DY, DY.sum(0))),
    case("SubGrad", [DY, X, Y[:, :1]], (DY, -DY.sum(1, keepdims=True))),
    case("MulGrad", [DY, X, Y[0]], (DY * Y[0], (DY * X).sum(0))),
    case("DivGrad", [DY, X, POSITIVE], (DY / POSITIVE, -DY * X / POSITIVE**2)),
    case("MaximumGrad", [X, X[0], DY], (DY * (X[0] < X), (DY * (X[0] >= X)).sum(0))),
    case("MinimumGrad", [X, X[0], DY], (DY * (X[0] > X), (DY * (X[0] <= X)).sum(0))),
    case("ActivationGrad", [DY, X], DY * np.where(X > 0, 1, 0.1), activation_type="LEAKY_RELU", alpha=0.1),
    case("ActivationGrad", [DY, 4 * X], DY * (np.abs(4 * X) <= 3) / 6, activation_type="HSIGMOID"),
    case(
        "ActivationGrad", [DY, 4 * X], DY * np.where(np.abs(X) > 0.75, X > 0, (8 * X + 3) / 6), activation_type="HSWISH"
    ),
    # Lite gives alpha * (e^v - 1), which is no derivative.
    case("ActivationGrad", [DY, X], DY * np.where(X > 0, 1, 0.5 * np.exp(X)), activation_type="ELU", alpha=0.5),
    # Lite ignores the masks.
    case("StridedSliceGrad", [DY[:, :3], [2, 6], [1, 1], [2, 2], [1, 2]], SLICED, begin_mask=1, end_mask=2),
    # Lite divides by the whole window at the borders, where its forward op does not.
    case(
        "AvgPoolGrad",
        [NINE[:, :2, :2], ONES[:, :2, :2], ONES[:, :2, :2]],
        ONES[:, :2, :2],
        kernel_size=(3, 3),
        strides=(1, 1),
        pad_mode="SAME",
    ),
    case(
        "MaxPoolGrad",
        [ONES, ONES[:, :2, :2], ONES[:, :2, :2]],
        np.pad(ONES[:, :2, :2], [(0, 0), (0, 1), (0, 1), (0, 0)]),
        kernel_size=(2, 2),
        strides=(1, 1),
    ),
    case(
        "ResizeGrad",
        [np.ones((1, 1, 5, 1)), ROW],
        np.reshape([1.5, 2, 1.5], ROW.shape),
        method="LINEAR",
        align_corners=True,
    ),
    case("ResizeGrad", [IMAGE, [2, 2]], IMAGE.reshape(2, 2, 2, 2, 2, 8).sum((2, 4)), method="NEAREST"),
    case(
        "DeConv2DGradFilter",
        [IMAGE, IMAGE[:, :2, :2, :3]],
        np.einsum("nhawbo,nhwi->iabo", IMAGE.reshape(2, 2, 2, 2, 2, 8), IMAGE[:, :2, :2, :3]),
        kernel_size=(2, 2),
        stride=(2, 2),
    ),
    case("UnsortedSegmentSum", [X, [2, 2], [3]], np.stack([0 * X[0], 0 * X[0], X.sum(0)])),
    case("SoftmaxCrossEntropyWithLogits", [X, ONE_HOT], (-np.log(SOFTMAX[[0, 1], LABELS, None]), SOFTMAX - ONE_HOT)),
    # Lite takes the log of a probability that has underflowed.
    case("SparseSoftmaxCrossEntropyWithLogits", [[[0.0, 200]], [0]], np.array([200.0])),
    case("SparseSoftmaxCrossEntropyWithLogits", [X, LABELS], (SOFTMAX - ONE_HOT) / 2, is_grad=True),
    # Lite accepts a label equal to the class count.
    case("SparseSoftmaxCrossEntropyWithLogits", [X, [0, 6]], np.array([np.nan])),
    case("SigmoidCrossEntropyWithLogits", [X, T], BCE / POSITIVE),
    case("SigmoidCrossEntropyWithLogitsGrad", [X, T, DY], DY * (P - T)),
    case("SmoothL1Loss", [X, Y], np.where(np.abs(X - Y) < 0.5, (X - Y) ** 2, np.abs(X - Y) - 0.25), beta=0.5),
    case("SmoothL1LossGrad", [X, Y, DY], DY * np.clip(2 * (X - Y), -1, 1), beta=0.5),
    case("BinaryCrossEntropy", [P, T, POSITIVE], BCE.sum()),
    case("BinaryCrossEntropy", [[1.0, 0], [0.0, 0]], np.array([-np.log(1e-12), 0]), reduction="NONE"),
    # One revision of Lite divides for the sum instead.
    case("BinaryCrossEntropyGrad", [P, T, [2.0], POSITIVE], 2 * POSITIVE * (P - T) / (P * (1 - P)) / 12),
    case("BinaryCrossEntropyGrad", [P, T, [1.0]], (P - T) / (P * (1 - P)), reduction="REDUCTION_SUM"),
    case(
        "NLLLoss", [X, LABELS, CLASS_WEIGHTS], (-(X * ONE_HOT * CLASS_WEIGHTS).sum() / TOTAL, TOTAL), reduction="MEAN"
    ),
    case("NLLLossGrad", [X, 2.0, LABELS, CLASS_WEIGHTS, TOTAL], -2 * ONE_HOT * CLASS_WEIGHTS / TOTAL, reduction="MEAN"),
]


def assert_gives(graph, x, expected):
    for found, values in zip(run_graph(graph, x), expected, strict=True):
        np.testing.assert_allclose(found, values, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("example", FORWARD + TRAINING_OPS, ids=str)
def test_a_node_gives_its_documented_result(example):
    assert_gives(ms.read(example.file()).graph, example.inputs[0], example.expected)


def test_the_table_names_only_ops_of_the_schema():
    assert set(schema.PRIMITIVES) > SUPPORTED


def test_an_elu_gradient_that_is_given_the_output_uses_the_input():
    file = File()
    y = file.node("Activation", file.input(X.shape), activation_type="ELU", alpha=0.5)
    graph = ms.read(file.bytes(file.node("ActivationGrad", DY, y, activation_type="ELU"))).graph
    assert_gives(graph, X, [DY * np.where(X > 0, 1, 0.5 * np.exp(X))])


def test_a_pools_gradient_has_the_pads_and_rounding_of_its_pool():
    file, window = File(), {"kernel_size": (2, 2), "strides": (2, 2)}
    x = file.input(NINE.shape)
    y = file.node("AvgPoolFusion", x, **window, round_mode="CEIL")
    graph = ms.read(file.bytes(file.node("AvgPoolGrad", x, y, ONES[:, :2, :2], **window))).graph
    assert_gives(graph, NINE.astype("f"), [np.outer([0.5, 0.5, 1], [0.5, 0.5, 1]).reshape(NINE.shape).astype("f")])


def lstm_by_hand(x, h, c, w, biases):
    """Both directions, from a flat weight with the gates in the order i, f, g, o."""
    numpy, (features, hidden) = jax.numpy, (x.shape[2], h.shape[2])
    cut, end = 4 * hidden * features, 8 * hidden * (features + hidden)
    if biases == 2:
        inputs, recurrent = numpy.split(w[:end].reshape(2, -1), [cut], 1)
    else:
        inputs, recurrent = w[: 2 * cut].reshape(2, -1), w[2 * cut : end].reshape(2, -1)
    sides = []
    for side, bias in enumerate(w[end:].reshape(2, biases, 4 * hidden).sum(1)):
        state, cell, outputs = h[side], c[side], {}
        for step in range(len(x))[:: -1 if side else 1]:
            gates = (
                x[step] @ inputs[side].reshape(-1, features).T + state @ recurrent[side].reshape(-1, hidden).T + bias
            )
            i, f, g, o = numpy.split(gates, 4, 1)
            cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * numpy.tanh(g)
            outputs[step] = state = jax.nn.sigmoid(o) * numpy.tanh(cell)
        sides.append((numpy.stack([outputs[step] for step in range(len(x))]), state, cell))
    y, states, cells = zip(*sides)
    return numpy.concatenate(y, 2), numpy.stack(states), numpy.stack(cells)


def test_lstm_gradients_include_those_of_the_last_states():
    assert_lstm_gradients(biases=2, in_two_nodes=True)


def assert_lstm_gradients(biases, in_two_nodes):
    x, h, c, w = normal(3, 2, 5), normal(2, 2, 4), normal(2, 2, 4, seed=1), 0.3 * normal(32 * (9 + biases))
    incoming = normal(3, 2, 8), normal(2, 2, 4, seed=2), normal(2, 2, 4, seed=3)
    file, fields = File(), {"bidirectional": True, "input_size": 5, "hidden_size": 4, "has_bias": bool(biases)}
    inputs = [file.input(x.shape), *map(file.constant, (h, c, w))]
    y, hn, cn, saved, state = file.node("LSTM", *inputs, count=5, **fields)
    if in_two_nodes:
        gradients = file.node("LSTMGradData", y, *incoming, inputs[3], *inputs[1:3], saved, state, count=3, **fields)
        gradients.append(file.node("LSTMGradWeight", *inputs[:2], y, saved, state, **fields))
    else:
        gradients = file.node("LSTMGrad", *inputs, y, hn, cn, *incoming, saved, count=4, **fields)
    graph = ms.read(file.bytes(y, hn, cn, *gradients)).graph

    def by_hand(x):
        outputs, pull_back = jax.vjp(lambda *arrays: lstm_by_hand(*arrays, biases), x, h, c, w)
        return *outputs, *pull_back(incoming)

    for found, expected in zip(*jax.jit(lambda x: (evaluate(graph, [x]), by_hand(x)))(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
