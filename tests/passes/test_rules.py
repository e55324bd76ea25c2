"""Patterns, and the sweep that applies rules."""

import numpy as np
import pytest

from mstrain.graph import Builder, TensorSpec, TensorType
from mstrain.passes.patterns import Apply, Capture, Matcher, Number, reshaped
from mstrain.passes.rules import RuleBuilder, new_node, rewrite, rule
from mstrain.passes.specialize import specialize
from tests.helpers import op_types

X, Y = Capture("x"), Capture("y")
INPUTS = [TensorSpec(name, (2, 3), np.dtype(np.float32)) for name in "ab"]


def one_node(op, *operands):
    builder = Builder("ab")
    names = (each if isinstance(each, str) else builder.constant(np.float32(each)) for each in operands)
    return specialize(builder.graph(INPUTS, [builder.add(op, *names, output="result")]), [(2, 3), (2, 3)])


@pytest.mark.parametrize(
    ("pattern", "node", "expected"),
    [
        (X - Y, ("Sub", "a", "b"), {"x": "a", "y": "b"}),
        (X - X, ("Sub", "a", "b"), None),
        (X * 2, ("Mul", 2, "a"), {"x": "a"}),
        (X / 2, ("Div", 2, "a"), None),
        (X * 2, ("Mul", "a", 3), None),
        (X * Number("n"), ("Mul", "a", [[3]]), {"x": "a", "n": 3}),
        (X * Number("n"), ("Mul", "a", [[[3]]]), None),
        (X * Number("n"), ("Mul", "a", [3, 3, 3]), None),
        (X + Y | Apply("Neg", X), ("Neg", "b"), {"x": "b"}),
        (Apply("Softmax", X, axis=-1), ("Softmax", "a"), {"x": "a"}),
        (Apply("Softmax", X, axis=0), ("Softmax", "a"), None),
    ],
)
def test_what_matches(pattern, node, expected):
    assert Matcher(one_node(*node)).match(pattern, "result") == expected


def test_a_variable_is_no_number():
    graph = one_node("Mul", "a", 2)
    assert Matcher(graph.replace(variables=frozenset(graph.tensors))).match(X * 2, "result") is None


def chain(*ops):
    builder, name = Builder("ab"), "a"
    for op in ops:
        name = builder.add(op, name)
    return builder.graph(INPUTS, [name])


def test_reshapes_are_collected_in_running_order():
    graph = chain("Exp", "Flatten", "Squeeze")
    match = Matcher(graph).match(reshaped(Apply("Exp", X)), graph.outputs[0])
    assert match == {"x": "a", "reshapes": graph.nodes[1:]}


@rule(Apply("Neg", Apply("Neg", X)))
def double_negation(builder, match):
    return match["x"]


@rule(Apply("Abs", X))
def root_of_square(builder, match):
    return new_node("Sqrt", builder.emit(new_node("Square", match["x"])))


def test_a_rule_sees_earlier_replacements_and_outputs_keep_their_names():
    before = chain("Exp", "Neg", "Neg", "Neg", "Neg")
    after = rewrite(before, [double_negation])
    assert (op_types(after), after.outputs) == (["Exp", "Identity"], before.outputs)
    assert rewrite(after, [double_negation]) is after


def test_new_values_of_a_typed_graph_get_types():
    after = rewrite(one_node("Abs", "a"), [root_of_square])
    assert [after.types[name].shape for name in after.producers] == [(2, 3), (2, 3)]


def test_a_new_value_does_not_inherit_the_type_of_one_that_is_gone():
    graph = one_node("Abs", "a")
    after = rewrite(graph.replace(types={**graph.types, "Square": TensorType((7,), np.dtype(bool))}), [root_of_square])
    assert after.types[after.nodes[0].output(0)] == graph.types["a"]


def test_a_value_that_replaces_a_shared_one_is_shared():
    @rule(Apply("Abs", Apply("Exp").named("y")))
    def absorbed(builder, match):
        return builder.producers[match["y"]] if builder.has_one_reader(match["y"]) else None

    builder = Builder.extending(graph := chain("Exp", "Neg", "Neg"))
    outputs = [builder.add(op, graph.outputs[0]) for op in ("Abs", "Sin")]
    assert op_types(rewrite(builder.graph(INPUTS, outputs), [double_negation, absorbed])) == ["Exp", "Abs", "Sin"]


def test_the_work_for_a_node_does_not_grow_with_the_graph(monkeypatch):
    asked = []
    monkeypatch.setattr(RuleBuilder, "number", lambda self, name: asked.append(name))
    scaled = rule(Apply("Neg", reshaped(Number("n"))))(lambda builder, match: None)
    rewrite(chain(*["Neg", "Exp"] * 1000), [scaled])
    assert len(asked) == 1000
