import numpy as np
import pytest

from mstrain.errors import ModelError
from mstrain.graph import Builder, Graph, Node, Ref, TensorSpec, limits
from mstrain.passes.specialize import example_shapes, specialize
from tests.helpers import op_types
from tests.passes.random_graphs import FLOAT

X = TensorSpec("x", ("batch", None, 3), FLOAT)


def specialised(builder, *outputs, **fields):
    graph = builder.graph([X], outputs, **fields)
    after = specialize(graph, example_shapes(graph, 2, 5))
    assert op_types(specialize(after, [(2, 5, 3)])) == op_types(after)
    return after


def test_a_branch_on_a_shape_becomes_its_nodes():
    def only(op):
        return Graph((Node(op, ("a",), ("b",)),), (X._replace(name="a"),), ("b",))

    builder = Builder(["x"])
    tokens = builder.add("Gather", builder.add("Shape", "x"), builder.constant(1))
    is_long = builder.add("Greater", tokens, builder.constant(4))
    y = builder.add("Neg", builder.add("If", is_long, "x", then_branch=only("Exp"), else_branch=only("Log")))
    after = specialised(builder, y)
    assert (op_types(after), after.types[y].shape) == (["Exp", "Neg"], (2, 5, 3))


def test_variables_dropout_and_large_results_are_not_folded():
    builder = Builder(["x"])
    w, constant = builder.constant(np.ones(3)), builder.constant(np.ones(1))
    large = builder.add("Expand", constant, shape=(limits.FOLDED_ELEMENTS + 1,))
    outputs = large, builder.add("Neg", w), builder.add("Dropout", constant, rate=0.5), builder.add("Exp", constant)
    assert op_types(specialised(builder, *outputs, variables=frozenset([w]))) == ["Expand", "Neg", "Dropout"]


def test_every_node_that_cannot_run_is_named_but_none_that_follows_one():
    builder = Builder(["x"])
    wrong = builder.add("Reshape", "x", shape=(7,), name="seven")
    on_data = builder.add("Reshape", "x", shape=Ref("x"), name="data")
    with pytest.raises(ModelError, match=r"(?s)'seven'.*'data'.*depends on the data") as error:
        specialised(builder, builder.add("Neg", wrong, name="follower"), on_data)
    assert "follower" not in str(error.value)
