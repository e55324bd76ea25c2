import numpy as np
import pytest

from mstrain.graph import Builder, TensorSpec
from mstrain.passes.analysis.sizes import Sizes
from mstrain.passes.recognize import recognize
from mstrain.passes.specialize import specialize
from tests.formats.onnx.files import assert_near, normal
from tests.helpers import op_types, run_graph

X = 3 * normal(2, 3, 4)


def graph_of(expression, *more_outputs):
    """An expression is "x", a constant, or an op with its operands and perhaps attributes."""
    builder, made = Builder(["x"]), {}

    def value(term):
        if not isinstance(term, tuple):
            return term if isinstance(term, str) else builder.constant(np.float32(term))
        op, *operands = term
        attrs = operands.pop() if isinstance(operands[-1], dict) else {}
        if id(term) not in made:
            made[id(term)] = builder.add(op, *map(value, operands), **attrs)
        return made[id(term)]

    return builder.graph([TensorSpec("x", X.shape, X.dtype)], [value(term) for term in (expression, *more_outputs)])


def gate(kind, x="x", **attrs):
    return "Activation", x, {"kind": kind, **attrs}


def reduced(kind, x, *axes):
    return "Reduce", x, {"kind": kind, "axes": axes or (-1,), "keepdims": True}


def standardized(variance, mean=None):
    return "Mul", ("Sub", "x", mean or reduced("mean", "x")), ("Rsqrt", ("Add", variance, 1e-3))


def unsqueezed(kind, x, axis, shape):
    return "Reshape", ("Reduce", x, {"kind": kind, "axes": (axis,)}), {"shape": shape}


def one_pass_variance(axis=-1):
    return "Sub", reduced("mean", ("Square", "x")), ("Square", reduced("mean", "x", axis))


def normalized(*axes):
    centred = "Sub", "x", reduced("mean", "x", *axes)
    return "Div", centred, ("Sqrt", ("Add", reduced("mean", ("Pow", centred, 2), *axes), 1e-3))


ERF = "Add", ("Erf", ("Div", "x", 1.4142135)), 1
TANH = "Add", 1, gate("tanh", ("Mul", 0.7978845608, ("Add", "x", ("Mul", 0.044715, ("Pow", "x", 3)))))
SHIFTED = "Sub", "x", reduced("max", "x", 1)
POWERS = "Exp", SHIFTED
EXP = "Exp", "x"
SPELLINGS = [
    ("gelu", ("Mul", ("Mul", "x", ERF), 0.5)),
    ("gelu", ("Mul", "x", ("Mul", 0.5, ERF))),
    ("gelu", ("Mul", ("Div", "x", 2), ("Sub", 1, ("Erf", ("Mul", ("Neg", "x"), 0.70710678))))),
    ("gelu_tanh", ("Mul", ("Mul", 0.5, "x"), TANH)),
    ("swish", ("Mul", gate("sigmoid"), "x")),
    ("hard_swish", ("Mul", "x", gate("hard_sigmoid", alpha=0.16666667, beta=0.5))),
    ("hard_swish", ("Div", ("Mul", "x", gate("relu6", ("Add", "x", 3))), 6)),
    ("sigmoid", ("Div", 1, ("Add", 1, ("Exp", ("Neg", "x"))))),
    ("sigmoid", ("Div", EXP, ("Add", EXP, 1))),
    ("sigmoid", ("Mul", 0.5, ("Add", 1, gate("tanh", ("Div", "x", 2))))),
    ("swish", ("Div", "x", ("Add", 1, ("Exp", ("Neg", "x"))))),
    ("tanh", ("Sub", ("Mul", gate("sigmoid", ("Add", "x", "x")), 2), 1)),
    ("softsign", ("Div", "x", ("Add", ("Abs", "x"), 1))),
    ("hard_sigmoid", ("Minimum", ("Maximum", ("Add", ("Div", "x", 6), 0.5), 0), 1)),
    ("mean", ("Div", reduced("sum", "x"), 4)),
    ("LayerNorm", standardized(("Maximum", one_pass_variance(), 0))),
    ("LayerNorm", standardized(one_pass_variance(), unsqueezed("mean", "x", 2, (2, 3, 1)))),
    ("LayerNorm", standardized(("Mul", reduced("sum", ("Square", ("Sub", "x", reduced("mean", "x")))), 0.25))),
    ("Softmax", ("Div", EXP, unsqueezed("sum", EXP, 1, (2, 1, 4)))),
    ("LayerNorm", ("Add", ("Mul", normalized(), normal(4)), normal(4))),
    ("LayerNorm", normalized(1, 2)),
    ("Softmax", ("Div", POWERS, reduced("sum", POWERS, 1))),
    ("LogSoftmax", ("Sub", SHIFTED, ("Log", reduced("sum", POWERS, 1)))),
]


@pytest.mark.parametrize(("whole", "expression"), SPELLINGS)
def test_arithmetic_becomes_one_op_with_the_same_result(whole, expression):
    before = specialize(graph_of(expression), [X.shape])
    after = recognize(before)
    assert [node.attrs.get("kind", node.op) for node in after.nodes] == [whole]
    assert (after.inputs, after.outputs) == (before.inputs, before.outputs)
    assert_near(run_graph(after, X)[0], run_graph(before, X)[0], 1e-5)
    assert recognize(after) is after


@pytest.mark.parametrize(
    "expression",
    [
        ("Mul", ("Mul", "x", ERF), 0.51),
        ("Mul", "x", gate("sigmoid", ("Mul", "x", 1.702))),
        ("Mul", "x", gate("hard_sigmoid", alpha=0.2, beta=0.5)),
        ("Mul", ("Abs", "x"), gate("sigmoid")),
        ("Mul", ("Mul", "x", ERF), np.full((1, 1, 1, 1), 0.5)),
        normalized(1),
        standardized(one_pass_variance(axis=1)),
        standardized(one_pass_variance(), reduced("mean", ("Abs", "x"))),
        standardized(("Sub", reduced("mean", ("Square", "x")), ("Square", reduced("max", "x")))),
        ("Div", reduced("sum", "x"), 3),
        # These differ from an activation only between two numbers, or at one.
        ("Where", ("Less", ("Abs", ("Sub", "x", 1.234)), 1e-3), 0, gate("tanh")),
        ("Where", ("Equal", "x", 3), 0, gate("tanh")),
        # A ReLU has another gradient at 0.
        ("Maximum", "x", 0),
        # These numbers may be weights that have not trained yet.
        gate("sigmoid", ("Add", "x", [0])),
        ("Mul", gate("tanh"), [1]),
        ("Div", POWERS, reduced("sum", POWERS, 2)),
    ],
)
def test_a_near_miss_stays(expression):
    graph = specialize(graph_of(expression), [X.shape])
    assert recognize(graph) is graph


@pytest.mark.parametrize("shape", [(3, 1), (1, 3)])
def test_a_sum_must_meet_its_own_row(shape):
    square = "Exp", ("Reshape", ("Slice", "x", {"starts": (0, 0), "ends": (1, 3), "axes": (0, 2)}), {"shape": (3, 3)})
    before = specialize(graph_of(("Div", square, unsqueezed("sum", square, 1, shape))), [X.shape])
    assert ("Softmax" in op_types(recognize(before))) == (shape == (3, 1))
    assert_near(run_graph(recognize(before), X)[0], run_graph(before, X)[0], 1e-5)


def test_a_bias_of_zero_stays_before_an_activation():
    biased = "Add", "x", [0]
    assert op_types(recognize(graph_of(("Mul", biased, gate("sigmoid", biased))))) == ["Add", "Activation"]


@pytest.mark.parametrize(("whole", "expression"), [SPELLINGS[0], ("LayerNorm", normalized())])
def test_the_usual_spellings_need_no_shapes(whole, expression):
    after = recognize(graph_of(expression), Sizes())
    assert [node.attrs.get("kind", node.op) for node in after.nodes] == [whole]


@pytest.mark.parametrize("axis", [7, -7])
def test_a_sum_that_cannot_run_is_left_for_the_analysis_to_report(axis):
    graph = graph_of(("Div", reduced("sum", "x", axis), 4))
    assert recognize(graph) is graph


def test_a_count_that_may_vary_is_not_a_number():
    graph = graph_of(("Div", reduced("sum", "x"), 4))
    graph = graph.replace(inputs=(TensorSpec("x", (2, 3, "length"), X.dtype),))
    assert recognize(graph) is graph


def test_a_variable_is_no_coefficient():
    graph = graph_of(SPELLINGS[0][1])
    graph = graph.replace(variables=frozenset(graph.tensors))
    assert recognize(graph) is graph


def test_an_inner_value_that_is_wanted_stays():
    after = recognize(graph_of(("Mul", plain := normalized(), normal(4)), plain))
    assert op_types(after) == ["LayerNorm", "Mul"]


@pytest.mark.parametrize(("outputs", "axis", "fires"), [(1, -1, True), (1, 2, True), (1, 1, False), (2, -1, False)])
def test_the_two_probabilities_of_one_logit(outputs, axis, fires):
    positive = gate("sigmoid", ("Add", ("MatMul", "x", normal(4, outputs)), normal(1, outputs)))
    before = specialize(graph_of(("Concat", ("Sub", 1, positive), positive, {"axis": axis})), [X.shape])
    after = recognize(before)
    assert op_types(after) == (["MatMul", "Add", "Pad", "Softmax"] if fires else op_types(before))
    assert_near(run_graph(after, X)[0], run_graph(before, X)[0], 1e-5)
