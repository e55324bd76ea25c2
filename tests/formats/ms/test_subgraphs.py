"""Forms of control flow that the `control_flow` fixture lacks."""

import numpy as np
import pytest

import mstrain
from mstrain.formats import ms
from tests.formats.ms.files import File
from tests.helpers import op_types, run_graph

X = np.array([[1.0, -2.0]], np.float32)


class Program(File):
    def __init__(self):
        super().__init__()
        self.blocks, self.start = [], 0

    def parameter(self):
        return self.tensor(nodeType=2)

    def partial(self, block, *arguments):
        return self.node("PartialFusion", *arguments, sub_graph_index=block)

    def end_block(self, inputs, output):
        self.blocks.append(self.subgraph(inputs, [output], range(self.start, len(self.nodes))))
        self.start = len(self.nodes)
        return output

    def unary_block(self, op):
        return self.end_block([x := self.parameter()], self.node(op, x))

    def data(self, output):
        return self.bytes(output, subGraph=self.blocks)


def test_switch_layer_in_a_call_that_returns():
    p = Program()
    x, index = p.input(X.shape), p.input((1,), np.int32)
    chosen = p.node("SwitchLayer", index, *(p.partial(block, x) for block in (1, 2, 3)))
    y = p.end_block([x, index], p.node("AddFusion", p.node("Call", chosen, is_tail_call=False), x))
    for op in ("Neg", "Abs", "Square"):
        p.unary_block(op)
    graph = ms.read(p.data(y)).graph
    for number, branch in enumerate((-X, np.abs(X), X * X)):
        np.testing.assert_array_equal(run_graph(graph, X, np.array([number], np.int32))[0], branch + X)


def test_branches_in_a_row_share_what_follows_them():
    """Each continuation is read once, not once for every path to it."""
    p, count = Program(), 24
    x = p.input(X.shape)
    for step in range(count):
        x = x if not step else p.parameter()
        negative = p.node("Less", p.node("ReduceFusion", x, [0, 1]), [0.0], dtype=bool)
        p.end_block(
            [x], p.node("Call", p.node("Switch", negative, p.partial(3 * step + 1, x), p.partial(3 * step + 2, x)))
        )
        for term in (2.0, -1.0):
            x = p.parameter()
            p.end_block([x], p.node("Call", p.partial(3 * step + 3, p.node("AddFusion", x, [term]))))
    graph, expected = ms.read(p.data(p.unary_block("Neg"))).graph, X
    assert op_types(graph).count("If") == count
    for _ in range(count):
        expected = expected + (2 if expected.sum() < 0 else -1)
    np.testing.assert_array_equal(run_graph(graph, X)[0], -expected)


def counted_loop(rounds):
    p = Program()
    p.end_block([x := p.input(X.shape)], p.node("Call", p.partial(1, [0.0], x)))
    done, x = p.parameter(), p.parameter()
    finished = p.node("GreaterEqual", done, [float(rounds)], dtype=bool)
    p.end_block([done, x], p.node("Call", p.node("Switch", finished, p.partial(3, x), p.partial(2, done, x))))
    done, x = p.parameter(), p.parameter()
    product = p.node("MatMulFusion", x, p.constant([[0.0, 1], [1, 0]], "swap"))
    p.end_block([done, x], p.node("Call", p.partial(1, p.node("AddFusion", done, [1.0]), product)))
    return mstrain.Model.load(p.data(p.unary_block("Neg")))


def test_a_short_counted_loop_trains():
    model = counted_loop(3)
    np.testing.assert_array_equal(model(X), -X[:, ::-1])
    model.compile("sgd", "mse")
    assert model.gradients(X, X)["swap"].any()


def test_a_long_one_stays_a_loop():
    model = counted_loop(1001)
    np.testing.assert_array_equal(model(X), -X[:, ::-1])
    with pytest.raises(mstrain.ModelError, match=r"\(While\)"):
        model.compile("sgd", "mse")
